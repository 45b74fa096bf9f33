// The real table and copy under the sanitizers, with a thread for each client and for the worker.
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "check.hpp"
#include "copy.hpp"
#include "post.hpp"
#include "queues.hpp"
#include "stock.hpp"

using namespace bridge;

// ThreadSanitizer knows memory by its address, so it would see no link between two mappings of one
// segment. The linker sends Mapping's calls here, where each segment is mapped once.
extern "C" {
void __real__ZN6bridge7MappingC1EimmNS_6AccessE(void*, int, uint64_t, uint64_t, Access);
void __wrap__ZN6bridge7MappingC1EimmNS_6AccessE(void* self, int fd, uint64_t, uint64_t, Access) {
  static std::map<ino_t, std::array<uint64_t, sizeof(Mapping) / 8>> mappings;
  struct stat status;
  CHECK(fstat(fd, &status) == 0);
  const auto [entry, is_new] = mappings.try_emplace(status.st_ino);
  if (is_new) {
    __real__ZN6bridge7MappingC1EimmNS_6AccessE(&entry->second, fd, 0, file_size(fd),
                                               Access::kWrite);
  }
  std::memcpy(self, &entry->second, sizeof(Mapping));
}
void __wrap__ZN6bridge7MappingD1Ev(void*) {}
}

namespace {

constexpr uint64_t kArenaBytes = 1 << 20;
bool read_after_unpin = false;  // a deliberate fault, which the sanitizer must report

// A worker that also takes its loans back at random, and a client on each of `kThreads` boards.
struct Rig {
  explicit Rig(size_t group_count = 0) : groups(group_count) {
    for (int i = 0; i < kThreads; ++i) {
      int ends[2];
      CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      sockets.emplace_back(ends[0]);
      const uint32_t board = ledger.open_board();
      ledger.add_producer(board + 1);
      stock.supply_slots(board);
      stock.supply_blocks(board, 0, 4096, 4);
      clients.push_back(Attachment::create(keeper.control_fd(), keeper.arena_fd(),
                                           {UniqueFd(ends[1]), board, board + 1, ""}, ""));
    }
    for (uint64_t& group : groups) group = queues.add_group(channel, 3, false);
    worker = std::thread([this] {
      for (std::minstd_rand random; !stopping; std::this_thread::yield()) {
        settle();
        random() % 8 ? stock.refill(kArenaBytes, 0) : stock.recall(0);
      }
    });
  }

  ~Rig() {
    stopping = true;
    worker.join();
    stock.recall(0);
    for (int i = 0; i < 2; ++i) settle();
    ledger.recount();
    CHECK(ledger.handles() == 0 && allocator.used_bytes() == 0);
  }

  void settle() {
    ledger.drain(0, true);
    if (!ledger.scan()) return;
    ledger.drain(0, true);
    // Stands for the next tenant, without the process-wide mutex that would hide a race.
    for (const auto& [offset, size] : ledger.reclaim(0))
      std::memset(arena.data() + offset, 0, size);
  }

  Segments segments{{1, 1 << 14, kThreads}, kArenaBytes};
  Keeper keeper{segments};
  Mapping arena{keeper.arena_fd(), 0, kArenaBytes, Access::kWrite};
  Allocator allocator{kArenaBytes};
  Ledger ledger{keeper, allocator, kNever};
  Stock stock{keeper, ledger, allocator};
  Queues queues{keeper, ledger};
  Ticket channel = queues.create();
  std::vector<uint64_t> groups;
  std::vector<UniqueFd> sockets;
  std::vector<std::shared_ptr<Attachment>> clients;
  std::atomic<bool> stopping{false};
  std::thread worker;
};

// Repeats a step that needs the worker to catch up.
template <typename Step>
auto patiently(Step step) {
  for (;; std::this_thread::yield()) {
    try {
      return step();
    } catch (const RingFull&) {
    } catch (const NoSlots&) {
    }
  }
}

Region borrow(Attachment& client, uint64_t size) {
  for (;; std::this_thread::yield()) {
    if (auto block = client.borrow(size, true)) return *block;
  }
}

// The handle's layout is the byte that fills its block.
Ticket seal(Attachment& client, const Region& region, bool transient = false) {
  const std::string layout(1, static_cast<char>(region.data[0])), details(region.size % 400, 'x');
  return patiently([&] { return client.seal(region, {layout, details, -1, 0, {}, transient}); });
}

bool is_filled(const std::byte* data, uint64_t size, char value) {
  return std::all_of(data, data + size, [&](std::byte b) { return b == std::byte(value); });
}

}  // namespace

void test_views_hold_their_bytes_while_everyone_seals_takes_and_closes() {
  Rig rig;

  std::atomic<Ticket> posted[8] = {};  // relaxed, so that only the table orders anything
  std::atomic<int> sealed{0}, ended{0}, reads{0};
  const auto close = [&](Attachment& client, Ticket handle) {
    ended += patiently([&] { return client.close(handle, 0); });
  };
  in_threads([&](int thread) {
    Attachment& client = *rig.clients[static_cast<size_t>(thread)];
    std::minstd_rand random(static_cast<unsigned>(thread) + 1);
    const auto post = [&](const Region& region) {
      ++sealed;
      close(client, posted[random() % 8].exchange(seal(client, region), std::memory_order_relaxed));
    };
    for (int round = 0; round < 4000; ++round) {
      {
        const Region block = borrow(client, random() % 2 ? 4096 : 2100 + random() % 1900);
        std::memset(block.data, 1 + round % 100, block.size);
        post(block);
      }
      const Ticket handle = posted[random() % 8].load(std::memory_order_relaxed);
      auto opened = client.open(handle);
      if (!opened) continue;
      const std::string layout = opened->descriptor.layout;
      const bool take = random() % 2;
      ended += patiently([&] { return client.finish_import(handle, layout, take, {}); }) && take;
      const Region& view = std::get<Region>(opened->bytes);
      if (random() % 4 == 0) post(view);
      const auto [data, size] = std::pair(view.data, view.size);
      if (read_after_unpin) opened.reset();
      CHECK(is_filled(data, size, layout[0]) || read_after_unpin);
      ++reads;
    }
  });
  for (auto& handle : posted) close(*rig.clients[0], handle);
  CHECK(sealed == ended && reads > 1000);
}

void test_each_group_gets_each_item_once_and_only_its_owner_writes_to_it() {
  for (const size_t group_count : {1u, 2u}) {
    constexpr int kEach = 1500;
    Rig rig(group_count);
    std::atomic<int> received[2] = {}, owned{0};
    in_threads([&](int thread) {
      const auto& client = rig.clients[static_cast<size_t>(thread)];
      Post post(client);
      for (int round = 0; thread < 2 && round < kEach; ++round) {
        std::optional<Region> block = borrow(*client, 4096);
        std::memset(block->data, 1 + round % 100, block->size);
        const Ticket handle = seal(*client, *block, true);
        block.reset();
        while (!patiently([&] { return post.send(rig.channel, handle, 0); }))
          post.await_room(rig.channel, 1'000'000);
      }
      const size_t group = static_cast<size_t>(thread) % group_count;
      const Port port{rig.channel, rig.groups[group]};
      while (thread >= 2 && received[group].load(std::memory_order_relaxed) < 2 * kEach) {
        auto item = patiently([&] { return post.peek(port); });
        if (!item) post.await_item(port, 1'000'000);
        const Claim claim =
            item ? patiently([&] { return post.claim(*item, false, 0, nullptr); }) : Claim::kLost;
        if (claim == Claim::kLost) continue;
        const Region& view = std::get<Region>(item->opened.bytes);
        CHECK(is_filled(view.data, view.size, item->opened.descriptor.layout[0]));
        if (claim == Claim::kOwn) std::memset(view.data, 0, view.size), ++owned;
        received[group].fetch_add(1, std::memory_order_relaxed);
      }
    });
    CHECK(received[group_count - 1] == 2 * kEach && owned == (group_count == 1) * 2 * kEach);
  }
}

void test_an_import_that_is_too_late_marks_no_later_loan() {
  const Ticket loan = make_ticket(3, 7), later = make_ticket(3, 8);
  Block block{};
  for (const uint64_t word : {make_word(later, State::kLent, 4), make_word(later, State::kOpen),
                              make_word(loan, State::kFree)}) {
    block.word = word;
    block.forbid_renewal_of(loan);
    CHECK(block.word == word);
  }
  block.word = make_word(loan, State::kOpen);
  block.forbid_renewal_of(loan);
  CHECK(block.word == (make_word(loan, State::kOpen) | Block::kUnrenewable | Block::kAliased));
}

void test_threads_share_the_copys_helpers() {
  in_threads([](int thread) {
    const std::vector source(3 << 20, std::byte(thread + 1));
    for (unsigned round = 0; round < 12; ++round) {
      std::vector<std::byte> target(source.size());
      StridedView(source.data(), source.size())
          .copy_to(target.data(), 0, target.size(), false, {1 + round % 4, round % 3 == 0});
      CHECK(target == source);
    }
  });
}

int main(int count, char**) {
  read_after_unpin = count > 1;
  RUN(test_views_hold_their_bytes_while_everyone_seals_takes_and_closes);
  RUN(test_each_group_gets_each_item_once_and_only_its_owner_writes_to_it);
  RUN(test_an_import_that_is_too_late_marks_no_later_loan);
  RUN(test_threads_share_the_copys_helpers);
}
