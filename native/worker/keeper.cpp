#include "keeper.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

namespace bridge {
namespace {

uint32_t checked_segment(uint32_t segment) {
  if (segment >= kSegments) throw std::out_of_range("no such segment");
  return segment;
}

}  // namespace

uint32_t Keeper::checked_board(uint32_t board) const {
  if (board >= control_.geometry().boards) throw std::out_of_range("no such board");
  return board;
}

Ticket Keeper::checked(Ticket ticket) const {
  if (!control_.in_range(ticket)) throw std::out_of_range("no such table entry");
  return ticket;
}

void Keeper::open_board(uint32_t board) {
  boards_.push_back(checked_board(board));
  if (board >= control_.boards_used().load()) control_.boards_used().store(board + 1);
}

void Keeper::close_board(uint32_t board) {
  boards_.erase(std::remove(boards_.begin(), boards_.end(), checked_board(board)), boards_.end());
  if (!release_pages(control_fd(), control_.board_offset(board), control_.board_bytes())) {
    std::memset(static_cast<void*>(&control_.board(board)), 0, control_.board_bytes());
  }
}

uint64_t Keeper::board_pid(uint32_t board) const {
  return control_.board(checked_board(board)).pid.load();
}

int32_t Keeper::board_rank(uint32_t board) const {
  return static_cast<int32_t>(control_.board(checked_board(board)).rank.load() - 1);
}

Ticket Keeper::lend_slot(uint32_t index, uint32_t board) {
  Word& word = control_.slot(checked(make_ticket(index, 0))).word;
  const Ticket ticket = next_ticket(index, word.load());
  if (index >= slots_used()) control_.slots_used().store(index + 1);
  control_.slot(ticket).due.store(0, std::memory_order_relaxed);
  word.store(make_word(ticket, State::kLent, board));
  return ticket;
}

void Keeper::free_slot(Ticket slot) {
  control_.slot(checked(slot)).word.store(make_word(slot, State::kFree));
}

Ticket Keeper::slot_at(uint32_t index) const {
  return make_ticket(index, control_.slot(checked(make_ticket(index, 0))).word.load());
}

bool Keeper::is_sealed(Ticket slot) const {
  if (!control_.in_range(slot)) return false;
  const uint64_t word = control_.slot(slot).word.load();
  return make_ticket(index_of(slot), word) == slot && state_of(word) != State::kFree &&
         state_of(word) != State::kLent;
}

std::optional<Sealed> Keeper::inspect(Ticket slot, bool with_text) const {
  if (!is_sealed(slot)) return std::nullopt;
  const State state = state_of(control_.slot(slot).word.load());
  auto content = control_.read(slot, with_text);  // stable: only this thread frees slots
  if (!content) return std::nullopt;
  return Sealed{state, std::move(*content)};
}

Ticket Keeper::lend_block(uint32_t index, uint32_t board, uint64_t offset, uint64_t size,
                          bool cold) {
  Block& block = control_.block(checked(make_ticket(index, 0)));
  const Ticket ticket = next_ticket(index, block.word.load());
  block.offset.store(offset, std::memory_order_relaxed);
  block.size.store(size, std::memory_order_relaxed);
  block.flags.store(cold ? uint64_t{Block::kCold} : 0, std::memory_order_relaxed);
  block.importers.store(0, std::memory_order_relaxed);
  if (index >= blocks_used()) control_.blocks_used().store(index + 1);
  block.word.store(make_word(ticket, State::kLent, board));
  return ticket;
}

bool Keeper::revoke_block(Ticket block) {
  Word& word = control_.block(checked(block)).word;
  uint64_t seen = word.load();
  return state_of(seen) == State::kLent && make_ticket(index_of(block), seen) == block &&
         word.compare_exchange_strong(seen, make_word(block, State::kFree));
}

void Keeper::hand_over(Ticket block, uint32_t board) {
  control_.block(checked(block)).word.store(make_word(block, State::kLent, checked_board(board)));
}

std::vector<Keeper::Unpinned> Keeper::unpinned(std::vector<uint32_t> indexes) const {
  // A hold only ever moves forward in this order: from the loan to its client's board, and from a
  // parent's board to its forked child's. Reading in the same order cannot miss it.
  std::sort(indexes.begin(), indexes.end());
  std::vector<Unpinned> found;
  std::map<uint32_t, uint64_t> pinned;  // by each run of 64 blocks, which is one word of a board
  for (const uint32_t index : indexes) {
    const uint64_t word = control_.block(checked(make_ticket(index, 0))).word.load();
    if (state_of(word) == State::kLent) continue;
    found.emplace_back(index, word);
    pinned.try_emplace(pinned.end(), index / 64);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with Attachment::mark
  for (auto& [run, bits] : pinned) {
    for (const uint32_t board : boards_) bits |= control_.pins(board, 64 * run).load();
  }
  const auto is_pinned = [&](const Unpinned& block) {
    return pinned[block.first / 64] & Control::pin_bit(block.first);
  };
  found.erase(std::remove_if(found.begin(), found.end(), is_pinned), found.end());
  return found;
}

bool Keeper::free_block(uint32_t index, uint64_t word) {
  const Ticket block = checked(make_ticket(index, word));
  return control_.block(block).word.compare_exchange_strong(word, make_word(block, State::kFree));
}

std::vector<Ticket> Keeper::pinned_by(uint32_t board) const {
  checked_board(board);
  std::vector<Ticket> held;
  for (uint32_t first = 0, end = blocks_used(); first < end; first += 64) {
    for (uint64_t bits = control_.pins(board, first).load(); bits; bits &= bits - 1) {
      const uint32_t index = first + static_cast<uint32_t>(__builtin_ctzll(bits));
      const uint64_t word = index < end ? control_.block(make_ticket(index, 0)).word.load() : 0;
      if (state_of(word) == State::kOpen) held.push_back(make_ticket(index, word));
    }
  }
  return held;
}

bool Keeper::is_mapped(uint32_t segment) const {
  return std::any_of(boards_.begin(), boards_.end(), [&](uint32_t board) {
    return control_.board(board).mapped.has(checked_segment(segment));
  });
}

bool Keeper::maps_any(uint32_t board) const {
  const auto& words = control_.board(checked_board(board)).mapped.words;
  return std::any_of(std::begin(words), std::end(words), [](auto& word) { return word.load(); });
}

void Keeper::want_back(uint32_t segment, bool wanted) {
  control_.unwanted().set(checked_segment(segment), wanted);
}

Drained Keeper::drain(bool to_publish) {
  Drained drained;
  for (const uint32_t board : boards_) {
    Word& word = control_.board(board).signals;
    const uint64_t signals = word.load() ? word.exchange(0) : 0;
    if (signals & Board::kRescan) drained.rescan = true;
    if (signals & Board::kUnnoted) drained.unnoted = true;
    if (signals & Board::kLeft) drained.left.push_back(board);
  }
  // A further pass picks up an export that was posted behind us while its import was posted ahead.
  for (int pass = 0; pass < (to_publish ? 3 : 1); ++pass) {
    const size_t before = drained.notes.size();
    for (const uint32_t board : boards_)
      RingView(control_, board).read_all(drained.notes, drained.released, to_publish);
    if (drained.notes.size() == before) break;
  }
  if (!to_publish) return drained;
  std::stable_sort(drained.notes.begin(), drained.notes.end(), [](const Note& a, const Note& b) {
    return a.head.started_ns < b.head.started_ns;
  });
  return drained;
}

bool Keeper::doze() {
  control_.asleep().store(1);
  const bool quiet = std::none_of(boards_.begin(), boards_.end(), [&](uint32_t board) {
    return RingView(control_, board).used() || control_.board(board).signals.load();
  });
  if (!quiet) wake();
  return quiet;
}

}  // namespace bridge
