#include "attachment.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace bridge {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Attachment*> attachments;
};

// Never destroyed: a DLPack deleter may run after static destructors have.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

using Lock = std::lock_guard<std::mutex>;

}  // namespace

Attachment::Attachment(int control_fd, int arena_fd, Seat seat, std::string socket_path)
    : control_(control_fd),
      arena_fd_(UniqueFd::duplicate(arena_fd)),
      readable_(arena_fd, 0, file_size(arena_fd), Access::kRead),
      writable_(arena_fd, 0, file_size(arena_fd), Access::kWrite),
      socket_path_(std::move(socket_path)),
      seat_(std::move(seat)) {}

std::shared_ptr<Attachment> Attachment::create(int control_fd, int arena_fd, Seat seat,
                                               std::string socket_path) {
  static std::once_flag hooks;
  std::call_once(hooks, pthread_atfork, before_fork, after_fork_in_parent, after_fork_in_child);
  std::shared_ptr<Attachment> attachment(
      new Attachment(control_fd, arena_fd, std::move(seat), std::move(socket_path)));
  const Lock lock(registry().mutex);
  registry().attachments.push_back(attachment.get());
  return attachment;
}

std::vector<std::shared_ptr<Attachment>> Attachment::all() {
  std::vector<std::shared_ptr<Attachment>> live;
  const Lock lock(registry().mutex);
  live.reserve(registry().attachments.size());
  for (Attachment* attachment : registry().attachments) {
    if (auto shared = attachment->weak_from_this().lock()) live.push_back(std::move(shared));
  }
  return live;
}

Attachment::~Attachment() {
  const Lock lock(registry().mutex);
  auto& all = registry().attachments;
  all.erase(std::remove(all.begin(), all.end(), this), all.end());
  seat_.socket.reset();  // under the mutex, or a fork just now would keep it open unseen
}

uint64_t Attachment::offset_of(const std::byte* address) const {
  const Mapping& mapping = writable_.contains(address) ? writable_ : readable_;
  if (!mapping.contains(address)) throw std::invalid_argument("not in a kept mapping");
  return static_cast<uint64_t>(address - mapping.data());
}

void Attachment::require_worker() const {
  if (severed_) throw Detached("could not be attached to when this process was forked");
  if (seat_.socket && peer_closed(seat_.socket.get())) throw Detached("has exited");
}

// Pins

bool Attachment::mark(Ticket block) {
  const uint64_t bit = Control::pin_bit(index_of(block));
  const bool fresh = !(control_.pins(seat_.board, index_of(block)).fetch_or(bit) & bit);
  // Pairs with the fence in Keeper::unpinned: either the worker sees this bit, or the caller's
  // next read sees that the handle was closed.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return fresh;
}

void Attachment::unmark(Ticket block) {
  control_.pins(seat_.board, index_of(block)).fetch_and(~Control::pin_bit(index_of(block)));
  // A deleter cannot wait for room, and must leave some for the notes that cannot be dropped.
  if (RingView(control_, seat_.board).used() < kRingBytes / 2) {
    post(NoteType::kReleased, block, 0);
  } else {
    signal(Board::kRescan);
  }
}

void Attachment::hold(Pin& pin, Ticket block) {
  const Block& entry = control_.block(block);
  const uint64_t offset = entry.offset.load();
  ++held_.try_emplace(offset, Held{block, entry.size.load(), 0}).first->second.count;
  pin.block_ = block;
  pin.offset_ = offset;
}

void Attachment::release(uint64_t block_offset) {
  const Lock lock(registry().mutex);
  const auto held = held_.find(block_offset);
  if (--held->second.count > 0) return;
  if (!severed_) unmark(held->second.block);
  held_.erase(held);
}

std::optional<Region> Attachment::claim(Ticket block) {
  if (!control_.in_range(block)) return std::nullopt;
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(registry().mutex);
  if (severed_) return std::nullopt;
  const bool fresh = mark(block);
  Block& entry = control_.block(block);
  uint64_t lent = make_word(block, State::kLent, seat_.board);
  if (!entry.word.compare_exchange_strong(lent, make_word(block, State::kOpen))) {
    if (fresh) unmark(block);
    return std::nullopt;
  }
  hold(*pin, block);
  return Region{writable_.data() + pin->offset_, entry.size.load(), true, pin, nullptr};
}

std::optional<Region> Attachment::locate(const std::byte* data, uint64_t size) {
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(registry().mutex);
  if (severed_) return std::nullopt;
  for (const Attachment* holder : registry().attachments) {
    const bool writable = holder->writable_.contains(data);
    if (holder->arena_id() != arena_id() || !(writable || holder->readable_.contains(data)))
      continue;
    const uint64_t start = holder->offset_of(data);
    auto held = holder->held_.upper_bound(start);
    if (held == holder->held_.begin()) break;
    const auto& [offset, block] = *--held;
    if (start + size > offset + block.size) break;
    mark(block.block);
    hold(*pin, block.block);
    return Region{(writable ? writable_ : readable_).data() + start, size, writable, pin, nullptr};
  }
  return std::nullopt;
}

Region Attachment::writable(const Region& region) {
  if (!region.pin) throw std::invalid_argument("not arena memory");
  const Attachment& self = *region.pin->attachment_;
  return {self.writable_.data() + self.offset_of(region.data), region.size, true, region.pin,
          nullptr};
}

Region Attachment::copy_on_write(const Region& region) {
  if (!region.pin) throw std::invalid_argument("not arena memory");
  const Attachment& self = *region.pin->attachment_;
  const uint64_t start = self.offset_of(region.data), lead = start % page_size();
  auto mapping =
      std::make_shared<Mapping>(self.arena_fd_.get(), start - lead,
                                std::max<uint64_t>(lead + region.size, 1), Access::kCopyOnWrite);
  return {mapping->data() + lead, region.size, true, region.pin, mapping};
}

// Handles

void Attachment::seal(const std::vector<Ticket>& slots, const Region& region,
                      const Descriptor& descriptor, double ttl_s, uint64_t producer,
                      uint64_t started_ns) {
  const std::string text = descriptor.layout + descriptor.details;
  if (descriptor.layout.size() > kMaxLayoutBytes || slots.size() != slots_for(text.size())) {
    throw std::invalid_argument("the descriptor does not match its slots");
  }
  if (!region.pin || region.pin->attachment_.get() != this) {
    throw std::invalid_argument("only memory pinned through this attachment can be sealed");
  }
  require_worker();
  SlotBody body{region.pin->block_,
                0,
                offset_of(region.data),
                region.size,
                producer,
                ttl_s,
                static_cast<uint32_t>(descriptor.layout.size()),
                static_cast<uint32_t>(descriptor.details.size()),
                {}};
  const Lock lock(registry().mutex);
  // The note must be in the ring before the pin goes: that is how a worker that has just scanned
  // the boards learns of a handle sealed meanwhile.
  if (!has_room()) throw RingFull();
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!control_.in_range(slots[i]) ||
        control_.slot(slots[i]).word.load() != make_word(slots[i], State::kLent, seat_.board)) {
      throw std::invalid_argument("the slot is not lent to this client");
    }
    body.next = i + 1 < slots.size() ? slots[i + 1] : 0;
    text.copy(body.text, sizeof body.text, i * sizeof body.text);
    control_.slot(slots[i]).store(body);
  }
  control_.slot(slots[0]).word.store(make_word(slots[0], State::kOpen));
  post(NoteType::kExported, slots[0], started_ns, descriptor.layout);
}

std::optional<Opened> Attachment::open(Ticket handle) {
  require_worker();
  const uint64_t is_open = make_word(handle, State::kOpen);
  if (!control_.in_range(handle) || control_.slot(handle).word.load() != is_open)
    return std::nullopt;
  auto content = control_.read(handle);
  if (!content) return std::nullopt;
  const SlotBody& head = content->head;
  if (head.start >= readable_.size() || head.span > readable_.size() - head.start)
    return std::nullopt;

  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(registry().mutex);
  const bool fresh = mark(head.block);
  if (control_.slot(handle).word.load() != is_open) {
    if (fresh) unmark(head.block);
    return std::nullopt;
  }
  hold(*pin, head.block);
  return Opened{{readable_.data() + head.start, head.span, false, pin, nullptr},
                std::move(content->descriptor)};
}

bool Attachment::swap_to_closed(Ticket handle) {
  uint64_t is_open = make_word(handle, State::kOpen);
  return control_.slot(handle).word.compare_exchange_strong(is_open,
                                                            make_word(handle, State::kClosed));
}

bool Attachment::finish_import(Ticket handle, std::string_view layout, bool take,
                               uint64_t started_ns) {
  const Lock lock(registry().mutex);
  if (severed_ || !control_.in_range(handle)) return false;
  if (!has_room()) throw RingFull();
  if (take && !swap_to_closed(handle)) return false;
  post(NoteType::kImported, handle, started_ns, layout);
  if (take) post(NoteType::kClosed, handle, now_ns(), layout, "taken");
  return true;
}

void Attachment::report_copy(Ticket handle, std::string_view layout, std::string_view reason,
                             uint64_t started_ns) {
  const Lock lock(registry().mutex);
  if (!severed_ && has_room()) post(NoteType::kCopied, handle, started_ns, layout, reason);
}

bool Attachment::close(Ticket handle, uint64_t started_ns) {
  require_worker();
  if (!control_.in_range(handle) ||
      control_.slot(handle).word.load() != make_word(handle, State::kOpen)) {
    return false;
  }
  const auto content = control_.read(handle);  // now, since the slot may be reused once closed
  const Lock lock(registry().mutex);
  if (!has_room()) throw RingFull();
  if (!content || !swap_to_closed(handle)) return false;
  post(NoteType::kClosed, handle, started_ns, content->descriptor.layout, "closed");
  return true;
}

// Notes

bool Attachment::has_room() const {
  return RingView(control_, seat_.board).used() + 2 * kMaxNoteBytes <= kRingBytes;
}

void Attachment::post(NoteType type, Ticket ticket, uint64_t started_ns, std::string_view layout,
                      std::string_view reason) {
  const bool timed = type != NoteType::kReleased;
  if (timed && !seat_.socket) return;
  const NoteHead head{ticket, started_ns, timed ? now_ns() - started_ns : 0, 0, 0, type};
  RingView(control_, seat_.board).write(head, layout, reason);
  wake_worker();
}

void Attachment::signal(Board::Signal signal) {
  control_.board(seat_.board).signals.fetch_or(signal);
  wake_worker();
}

void Attachment::wake_worker() {
  Word& asleep = control_.asleep();
  if (seat_.socket && asleep.load() && asleep.exchange(0)) send_byte(seat_.socket.get());
}

void Attachment::leave() {
  const Lock lock(registry().mutex);
  left_ = true;
  if (!severed_) signal(Board::kLeft);
}

// Fork. The mutex is held from before the fork until after it, so the child's board is exactly the
// set of pins that its memory shows, whatever other threads were doing.

void Attachment::prepare_fork(std::optional<Seat> seat) {
  const Lock lock(registry().mutex);
  heirs_[std::this_thread::get_id()] = std::move(seat);
}

void Attachment::before_fork() {
  registry().mutex.lock();
  for (Attachment* self : registry().attachments) {
    const auto heir = self->heirs_.find(std::this_thread::get_id());
    if (heir == self->heirs_.end()) continue;
    for (auto& [offset, held] : self->held_) {
      const uint32_t index = index_of(held.block);
      if (heir->second) {
        self->control_.pins(heir->second->board, index).fetch_or(Control::pin_bit(index));
      } else {
        ++held.count;
      }
    }
  }
}

void Attachment::after_fork_in_parent() {
  for (Attachment* self : registry().attachments) self->heirs_.erase(std::this_thread::get_id());
  registry().mutex.unlock();
}

void Attachment::after_fork_in_child() {
  for (Attachment* self : registry().attachments) {
    const auto heir = self->heirs_.find(std::this_thread::get_id());
    const bool prepared = heir != self->heirs_.end();
    self->severed_ = !prepared || !heir->second;
    if (!prepared) {
      self->seat_.socket.reset();  // a fork on its way to exec must not hide the parent's death
    } else if (heir->second) {
      self->seat_ = std::move(*heir->second);
      self->control_.board(self->seat_.board).pid.store(static_cast<uint64_t>(getpid()));
      if (self->left_) self->signal(Board::kLeft);
    }
    self->heirs_.clear();
  }
  registry().mutex.unlock();
}

}  // namespace bridge
