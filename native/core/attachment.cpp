#include "attachment.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <system_error>
#include <utility>

namespace bridge {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Attachment*> attachments;
  std::map<const std::byte*, const Attachment*, std::greater<>> by_address;  // of each kept mapping
};

// Never destroyed: a DLPack deleter may run after static destructors have.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

constexpr size_t kMaxTapped = 4096;  // for a thread that never takes them
thread_local Attachment::Tapped tapped;
thread_local uint32_t this_thread_id = 0;

}  // namespace

Attachment::Tapped Attachment::take_tapped() { return std::exchange(tapped, {}); }

std::mutex& Attachment::mutex() { return registry().mutex; }

std::vector<Attachment*>& Attachment::registered() { return registry().attachments; }

void Attachment::forget_thread_id() { this_thread_id = 0; }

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
  const Lock lock(mutex());
  registry().attachments.push_back(attachment.get());
  for (const Mapping* kept : {&attachment->readable_, &attachment->writable_})
    registry().by_address[kept->data()] = attachment.get();
  return attachment;
}

std::vector<std::shared_ptr<Attachment>> Attachment::all() {
  std::vector<std::shared_ptr<Attachment>> live;
  const Lock lock(mutex());
  live.reserve(registry().attachments.size());
  for (Attachment* attachment : registry().attachments) {
    if (auto shared = attachment->weak_from_this().lock()) live.push_back(std::move(shared));
  }
  return live;
}

Attachment::~Attachment() {
  const Lock lock(mutex());
  auto& all = registry().attachments;
  all.erase(std::remove(all.begin(), all.end(), this), all.end());
  for (const Mapping* kept : {&readable_, &writable_}) registry().by_address.erase(kept->data());
  // Under the mutex, or a fork just now would keep them open unseen.
  seat_.socket.reset();
  to_parent_.reset();
}

uint64_t Attachment::offset_of(const std::byte* address) const {
  const Mapping& mapping = writable_.contains(address) ? writable_ : readable_;
  if (!mapping.contains(address)) throw std::invalid_argument("not in a kept mapping");
  return static_cast<uint64_t>(address - mapping.data());
}

void Attachment::require_worker() const {
  if (severed_) throw Detached("could not be attached to when this process was forked");
  const uint32_t pulse = control_.pulse().load();
  if (pulse ? pulse & kPulseStopped : seat_.socket && peer_closed(seat_.socket.get())) {
    throw Detached("has exited");
  }
}

// Pins

bool Attachment::mark(Ticket block) {
  const uint64_t bit = Control::pin_bit(index_of(block));
  const bool fresh = !(control_.pins(seat_.board, index_of(block)).fetch_or(bit) & bit);
  // Pairs with the fences in Keeper::unpinned and `renew`: either they see this bit, or the
  // caller's next read sees that the handle was closed.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return fresh;
}

void Attachment::unmark(Ticket block) {
  control_.pins(seat_.board, index_of(block)).fetch_and(~Control::pin_bit(index_of(block)));
  // A deleter cannot wait for room, and must leave some for the notes that cannot be dropped.
  if (RingView(control_, seat_.board).used() < kRingBytes / 2) {
    post(NoteType::kReleased, block, {}, {});
  } else {
    signal(Board::kRescan);
  }
}

void Attachment::hold(Pin& pin, Ticket block) {
  const Block& entry = control_.block(block);
  pin.offset_ = entry.offset.load();
  pin.size_ = entry.size.load();
  pin.forks_ = forks_;
  ++held_.try_emplace(pin.offset_, Held{block, pin.size_, 0}).first->second.count;
  pin.block_ = block;
}

void Attachment::release(const Pin& pin) {
  const Lock lock(mutex());
  if (segment_of(pin.offset_) && pin.forks_ != forks_) return;  // it stayed with the parent
  const auto held = held_.find(pin.offset_);
  if (--held->second.count == 0) {
    if (!severed_) unmark(held->second.block);
    held_.erase(held);
  }
  if (pin.lingers_ && pin.forks_ == forks_) --control_.board(seat_.board).lingering;
}

bool Attachment::hold_as_in(const Attachment& holder, Pin& pin, uint64_t start, uint64_t size) {
  auto held = holder.held_.upper_bound(start);
  if (severed_ || holder.arena_id() != arena_id() || held == holder.held_.begin()) return false;
  const auto& [offset, block] = *--held;
  if (start >= offset + block.size || size > offset + block.size - start) return false;
  if (&holder != this) control_.block(block.block).forbid_renewal();
  mark(block.block);
  hold(pin, block.block);
  return true;
}

std::optional<Region> Attachment::locate(const std::byte* data, uint64_t size) {
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  const auto below = registry().by_address.lower_bound(data);
  if (below == registry().by_address.end()) return std::nullopt;
  const Attachment& holder = *below->second;
  const bool writable = holder.writable_.contains(data);
  if (!writable && !holder.readable_.contains(data)) return std::nullopt;
  const uint64_t start = holder.offset_of(data);
  if (!hold_as_in(holder, *pin, start, size)) return std::nullopt;
  return Region{(writable ? writable_ : readable_).data() + start, size, writable, pin, nullptr};
}

std::optional<DeviceBlock> Attachment::locate_on_device(uint64_t start, uint64_t size) {
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  for (const Attachment* holder : registry().attachments) {
    if (hold_as_in(*holder, *pin, start, size)) return DeviceBlock{pin, start, size};
  }
  return std::nullopt;
}

Region Attachment::writable(const Region& region) {
  if (!region.pin) throw std::invalid_argument("not arena memory");
  const Attachment& self = *region.pin->attachment_;
  return {self.writable_.data() + self.offset_of(region.data), region.size, true, region.pin,
          nullptr};
}

Region Attachment::remap(const Region& region, Access access) {
  if (!region.pin) throw std::invalid_argument("not arena memory");
  const Attachment& self = *region.pin->attachment_;
  // The rest of the process needs mappings too, and crashes rather than fails without them.
  static std::atomic<uint64_t> count{0};
  if (count.load() >= max_mappings() / 4 * 3)
    throw std::system_error(ENOMEM, std::generic_category(), "mmap");
  const uint64_t start = self.offset_of(region.data), lead = start % page_size();
  auto* const made = new Mapping(self.arena_fd_.get(), start - lead,
                                 std::max<uint64_t>(lead + region.size, 1), access);
  ++count;
  const std::shared_ptr<Mapping> mapping(made, [](Mapping* unused) { delete unused, --count; });
  return {mapping->data() + lead, region.size, access != Access::kRead, region.pin, mapping};
}

void Attachment::count_mapping(uint32_t segment, bool opened) {
  const Lock lock(mutex());
  uint32_t& count = mappings_[segment];
  opened ? ++count : --count;
  control_.board(seat_.board).mapped.set(segment, count > 0);
}

bool Attachment::wants_mapping(uint32_t segment) const {
  const Lock lock(mutex());
  return !left_ && !control_.unwanted().has(segment);
}

// Handles

Ticket Attachment::seal(const Region& region, const Sealing& sealing) {
  return seal(region.pin.get(), offset_of(region.data), region.size, sealing, State::kOpen);
}

Ticket Attachment::seal(const DeviceBlock& block, const Sealing& sealing, State state) {
  return seal(block.pin.get(), block.start, block.size, sealing, state);
}

Ticket Attachment::seal(const Pin* pin, uint64_t start, uint64_t span, const Sealing& sealing,
                        State state) {
  const auto& [layout, details, ttl_s, producer, trace, transient] = sealing;
  if (layout.size() > kMaxLayoutBytes) throw std::invalid_argument("the layout is too long");
  if (!pin || pin->attachment_.get() != this) {
    throw std::invalid_argument("only memory pinned through this attachment can be sealed");
  }
  require_worker();
  const std::string text = std::string(layout).append(details);
  const uint64_t count = slots_for(text.size());
  const Lock lock(mutex());
  // The note must be in the ring before the pin goes: that is how a worker that has just scanned
  // the boards learns of a handle sealed meanwhile.
  if (!has_room()) throw RingFull();
  if (!gather_slots(count)) throw NoSlots();
  const Ticket* slots = &slots_[slots_.size() - count];
  const Ticket handle = slots[0];
  const bool lets_go = !seat_.socket || control_.block(pin->block_).flags.load() & Block::kStaging;
  SlotBody body{pin->block_,
                0,
                start,
                span,
                producer ? producer : seat_.session,
                ttl_s,
                static_cast<uint16_t>(lets_go ? 0 : seat_.board + 1),
                static_cast<uint16_t>(layout.size()),
                static_cast<uint32_t>(details.size()),
                {}};
  for (size_t i = 0; i < count; ++i) {
    if (!control_.in_range(slots[i]) ||
        control_.slot(slots[i]).word.load() != make_word(slots[i], State::kLent, seat_.board)) {
      slots_.clear();
      throw std::invalid_argument("the slot is not lent to this client");
    }
    body.next = i + 1 < count ? slots[i + 1] : 0;
    text.copy(body.text, sizeof body.text, i * sizeof body.text);
    control_.slot(slots[i]).store(body);
  }
  slots_.resize(slots_.size() - count);
  for (Word* word : {&control_.slot(handle).place, &control_.slot(handle).call})
    word->store(transient ? unplaced(handle) : 0, std::memory_order_relaxed);
  note_sealed(*pin, handle);
  control_.slot(handle).word.store(make_word(handle, state));
  post(NoteType::kExported, handle, trace, layout);
  return handle;
}

void Attachment::make_ready(Ticket handle) {
  Word& word = control_.slot(handle).word;
  uint64_t pending = make_word(handle, State::kPending);
  if (word.compare_exchange_strong(pending, make_word(handle, State::kOpen))) wake_watchers(word);
}

bool Attachment::abandon(Ticket handle) {
  try {
    close(handle, Trace{now_ns(), 0, "abandoned"});
  } catch (const RingFull&) {
    return false;
  } catch (const Detached&) {  // its table is gone, and so is every importer's wait
  }
  return true;
}

std::optional<Opened> Attachment::open(Ticket handle, bool as_item) {
  require_worker();
  if (!control_.in_range(handle) || !is_live(control_.slot(handle).word.load(), handle)) {
    return std::nullopt;
  }
  auto content = control_.read(handle);
  if (!content) return std::nullopt;
  const SlotBody& head = content->head;
  const uint32_t segment = segment_of(head.start);
  if (segment ? segment >= kSegments
              : head.start >= readable_.size() || head.span > readable_.size() - head.start) {
    return std::nullopt;
  }

  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  Word& importers = control_.block(head.block).importers;
  if (const uint64_t bit = uint64_t{1} << seat_.board % 64; !(importers.load() & bit))
    importers |= bit;
  if (!as_item && control_.slot(handle).place.load())
    control_.block(head.block).forbid_renewal_of(head.block);
  const bool fresh = mark(head.block);
  if (!is_live(control_.slot(handle).word.load(), handle)) {
    if (fresh) unmark(head.block);
    return std::nullopt;
  }
  hold(*pin, head.block);
  if (segment)
    return Opened{DeviceBlock{pin, head.start, head.span}, std::move(content->descriptor), 0};
  return Opened{Region{readable_.data() + head.start, head.span, false, pin, nullptr},
                std::move(content->descriptor), head.holder};
}

bool Attachment::take_over(const Opened& item) {
  const auto* region = std::get_if<Region>(&item.bytes);
  if (!region) return false;
  const Lock lock(mutex());
  Held& held = held_.at(region->pin->offset_);
  const uint32_t index = index_of(held.block);
  // Pairs with the fence in `mark`. The pin is read first, since a hold may pass from it to an
  // alias.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const bool kept =
      item.holder == seat_.board + 1
          ? held.count > 1
          : item.holder && item.holder <= control_.geometry().boards &&
                control_.pins(item.holder - 1, index).load() & Control::pin_bit(index);
  return held.owned = !kept && !(control_.block(held.block).word.load() & Block::kAliased);
}

State Attachment::await_ready(Ticket handle, uint64_t timeout_ns) const {
  if (!control_.in_range(handle)) return State::kClosed;
  const Word& word = control_.slot(handle).word;
  const uint64_t pending = make_word(handle, State::kPending);
  if (timeout_ns && word.load() == pending) {
    require_worker();
    watch_word(word, pending, timeout_ns);
  }
  const uint64_t seen = word.load();
  return is_live(seen, handle) ? state_of(seen) : State::kClosed;
}

bool Attachment::swap_to_closed(Ticket handle) {
  Slot& slot = control_.slot(handle);
  const uint64_t place = slot.place.load(), call = slot.request_call();  // while they are its own
  control_.board(seat_.board).closing.store(handle, std::memory_order_relaxed);
  uint64_t seen = slot.word.load();
  do {
    if (!is_live(seen, handle)) return false;
  } while (!slot.word.compare_exchange_strong(seen, closed_word(handle, !seat_.socket)));
  if (state_of(seen) == State::kPending) wake_watchers(slot.word);
  if (kind_of(place) == Placed::kQueued) {
    // An item that ends in its channel makes room, and a request that does gets no reply.
    Queue& queue = control_.queue(make_ticket(where_of(place), 0));
    if (queue.awaits(place)) ring(queue.departures);
    if (call && control_.call(call).load() == make_call(call, CallState::kWaiting))
      ring(control_.replies(call));
  }
  return true;
}

bool Attachment::finish_import(Ticket handle, std::string_view layout, bool take,
                               const Trace& trace) {
  const Lock lock(mutex());
  if (severed_ || !control_.in_range(handle)) return false;
  if (!has_room()) throw RingFull();
  if (take && !swap_to_closed(handle)) return false;
  post(NoteType::kImported, handle, trace, layout);
  if (take) post(NoteType::kClosed, handle, {now_ns(), 0, "taken"}, layout);
  return true;
}

void Attachment::report_import(Ticket handle, std::string_view layout, const Trace& trace) {
  const Lock lock(mutex());
  if (!severed_ && has_room()) post(NoteType::kImported, handle, trace, layout);
}

bool Attachment::close(Ticket handle, uint64_t started_ns) {
  return close(handle, Trace{started_ns, 0, "closed"});
}

bool Attachment::close(Ticket handle, const Trace& trace) {
  require_worker();
  if (!control_.in_range(handle) || !is_live(control_.slot(handle).word.load(), handle)) {
    return false;
  }
  const auto content = control_.read(handle);  // now, since the slot may be reused once closed
  const Lock lock(mutex());
  if (!has_room()) throw RingFull();
  if (!content || !swap_to_closed(handle)) return false;
  post(NoteType::kClosed, handle, trace, content->descriptor.layout);
  return true;
}

bool Attachment::close_regardless(Ticket handle, const char* reason) {
  if (!control_.in_range(handle) || !is_live(control_.slot(handle).word.load(), handle))
    return false;
  const auto content = control_.read(handle);
  const Lock lock(mutex());
  if (severed_ || !content || !swap_to_closed(handle)) return false;
  if (has_room()) {
    write_note(NoteType::kClosed, handle, {now_ns(), 0, reason}, content->descriptor.layout);
  } else {
    signal(Board::kUnnoted);
  }
  return true;
}

// Notes

bool Attachment::has_room() const {
  return RingView(control_, seat_.board).used() + 2 * kMaxNoteBytes <= kRingBytes;
}

void Attachment::post(NoteType type, Ticket ticket, const Trace& trace, std::string_view layout) {
  if (seat_.socket || type == NoteType::kReleased) write_note(type, ticket, trace, layout);
}

void Attachment::write_note(NoteType type, Ticket ticket, const Trace& trace,
                            std::string_view layout) {
  const bool timed = type != NoteType::kReleased;
  const uint64_t duration_ns = timed ? now_ns() - trace.started_ns : 0;
  if (!this_thread_id) this_thread_id = thread_id();
  const NoteHead head{ticket, trace.started_ns, duration_ns, trace.correlation, 0, 0,
                      type,   this_thread_id};
  if (timed && !std::exchange(ranked_, true))
    control_.board(seat_.board).rank.store(static_cast<uint64_t>(int64_t{process_rank()} + 1));
  if (timed && tap.load(std::memory_order_relaxed) && tapped.size() < kMaxTapped)
    tapped.emplace_back(arena_id(), Note{head, seat_.board, std::string(layout), trace.reason});
  RingView ring(control_, seat_.board);
  const bool roomy = ring.used() < kRingBytes / 4;
  ring.write(head, layout, trace.reason);
  if (roomy && ring.used() >= kRingBytes / 4) return ring_bell();
  wake_worker();
}

void Attachment::signal(Board::Signal signal) {
  control_.board(seat_.board).signals.fetch_or(signal);
  wake_worker();
}

void Attachment::signal_left() {
  control_.board(seat_.board).left.store(1);
  signal(Board::kLeft);
}

void Attachment::wake_worker() {
  Word& asleep = control_.asleep();
  if (seat_.socket && asleep.load() && asleep.exchange(0)) send_byte(seat_.socket.get());
}

void Attachment::ring_bell() {
  if (seat_.socket) send_byte(seat_.socket.get());
}

void Attachment::ring(Bell& bell) {
  if (bell.ring()) ring_bell();
}

void Attachment::leave() {
  const Lock lock(mutex());
  left_ = true;
  if (!severed_) signal_left();
}

}  // namespace bridge
