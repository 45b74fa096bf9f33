#include <algorithm>
#include <cstring>

#include "session/attachment.hpp"

namespace bridge {
namespace {

Pin* pin_of(const Buffer& buffer) {
  return std::visit([](const auto& bytes) { return bytes.pin.get(); }, buffer);
}

BufferEntry entry_for(const Buffer& buffer, const Attachment& attachment) {
  const Pin* pin = pin_of(buffer);
  if (!pin || pin->attachment.get() != &attachment)
    throw std::invalid_argument("only memory pinned through this attachment can be sealed");
  const auto* region = std::get_if<Region>(&buffer);
  const auto* device = std::get_if<DeviceBlock>(&buffer);
  const uint64_t start = region ? attachment.offset_of(region->data) : device->start;
  // The worker keeps no view. It passes on the holder of an item that it seals a second time.
  const bool is_staged = attachment.table.block(pin->block).flags.load() & Block::kStaging;
  const uint32_t holder = attachment.is_worker() ? pin->holder
                          : is_staged            ? 0
                                                 : attachment.grant().area + 1;
  constexpr uint64_t kInSegment = segment_start(1) - 1;
  return {pin->block, (start - pin->offset) & kInSegment, holder & 0xffff,
          region ? region->size : device->size};
}

}  // namespace

bool Handles::is_open(HandleId handle) const {
  const Table& table = attachment_.table;
  return table.in_range(handle) && is_live(table.slot(handle).state.load(), handle);
}

bool Handles::is_persisted(HandleId handle) const {
  if (!is_open(handle)) return false;
  const uint64_t place = attachment_.table.slot(handle).place.load();
  return kind_of(place) == Placed::kNamed && !is_cached(place) &&
         attachment_.table.name(place).persisted.load() == handle;
}

HandleId Handles::next_handle(uint64_t count) {
  const Lock lock(Attachment::mutex());
  const SlotId* slots = attachment_.loans.next_slots(count);
  if (!slots) throw NoSlots(count);
  return slots[0];
}

HandleId Handles::seal(const std::vector<Buffer>& buffers, const Descriptor& descriptor,
                       const Lifetime& lifetime, const Trace& trace, Status status) {
  attachment_.require_worker();
  const Table& table = attachment_.table;
  const uint64_t count = slots_for(buffers.size(), descriptor.size());

  const Lock lock(Attachment::mutex());
  // The event must be in the ring before the pins go: that is how a worker that has just scanned
  // the pins learns of a handle sealed meanwhile.
  attachment_.events.require_room();
  const SlotId* slots = attachment_.loans.next_slots(count);
  if (!slots) throw NoSlots(count);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t lent = make_state(slots[i], Status::kLent, attachment_.grant().area);
    if (table.in_range(slots[i]) && table.slot(slots[i]).state.load() == lent) continue;
    attachment_.loans.drop_slots();
    throw std::invalid_argument("the slot is not lent to this client");
  }

  BufferEntry only{};  // most handles have one buffer, and need no vector
  std::vector<BufferEntry> several(buffers.size() > 1 ? buffers.size() : 0);
  BufferEntry* const entries = several.empty() ? &only : several.data();
  for (size_t i = 0; i < buffers.size(); ++i) entries[i] = entry_for(buffers[i], attachment_);
  table.write(slots, lifetime.producer ? lifetime.producer : attachment_.grant().session,
              lifetime.ttl_s, entries, buffers.size(), descriptor);

  const HandleId handle = slots[0];
  attachment_.loans.use_slots(count);
  Slot& slot = table.slot(handle);
  uint64_t place = lifetime.transient ? unplaced(handle) : 0, call = place;
  if (!descriptor.key.empty()) {
    place = CacheIndex::place_for(lifetime.cache, descriptor.key);
    call = make_note(now_ns(), false, lifetime.yields);
  }
  slot.place.store(place, std::memory_order_relaxed);
  slot.call.store(call, std::memory_order_relaxed);
  for (const Buffer& buffer : buffers) attachment_.loans.record_seal(*pin_of(buffer), handle);
  slot.state.store(make_state(handle, status));
  attachment_.events.write_transfer(EventType::kExported, handle, trace, descriptor.layout);
  return handle;
}

void Handles::make_ready(HandleId handle) {
  Atomic& state = attachment_.table.slot(handle).state;
  uint64_t pending = make_state(handle, Status::kPending);
  if (state.compare_exchange_strong(pending, make_state(handle, Status::kOpen))) futex_wake(state);
}

std::optional<Opened> Handles::open(HandleId handle, bool as_item) {
  attachment_.require_worker();
  const Table& table = attachment_.table;
  auto content = is_open(handle) ? table.read(handle) : std::nullopt;
  if (!content) return std::nullopt;
  const std::vector<BufferEntry>& entries = content->buffers;
  Opened opened{{}, std::move(content->descriptor)};
  opened.buffers.reserve(entries.size());
  for (size_t i = 0; i < entries.size(); ++i)
    opened.buffers.emplace_back(Region{nullptr, 0, false, std::make_shared<Pin>(attachment_), {}});

  {
    const Lock lock(Attachment::mutex());
    const uint64_t importer = uint64_t{1} << attachment_.grant().area % 64;
    const uint64_t place = table.slot(handle).place.load();
    const bool is_alias = !as_item && place;
    if (kind_of(place) == Placed::kNamed && !is_cached(place)) table.touch(handle);
    for (const BufferEntry& entry : entries) {
      Block& block = table.block(entry.block);
      if (!(block.importers.load() & importer)) block.importers |= importer;
      if (is_alias) block.forbid_renewal_of(entry.block);
      attachment_.pins.set(entry.block);
    }
    Pins::fence();
    const bool is_away = std::any_of(entries.begin(), entries.end(), [&](const BufferEntry& entry) {
      const uint64_t state = table.block(entry.block).state.load();
      return state & Block::kAway && Block::is_open_as(state, entry.block);
    });
    if (is_away || !is_open(handle)) {
      for (const BufferEntry& entry : entries) attachment_.pins.unset(entry.block);
      if (is_open(handle)) throw Spilled(handle);
      return std::nullopt;
    }
    for (size_t i = 0; i < entries.size(); ++i) {
      attachment_.pins.hold(*pin_of(opened.buffers[i]), entries[i].block);
      Atomic& flags = table.block(entries[i].block).flags;
      if (!(flags.load(std::memory_order_relaxed) & Block::kUsed)) flags |= Block::kUsed;
    }
  }

  for (size_t i = 0; i < entries.size(); ++i) {
    const BufferEntry& entry = entries[i];
    std::shared_ptr<Pin> pin = std::move(std::get<Region>(opened.buffers[i]).pin);
    const uint64_t start = pin->offset + entry.offset, arena_bytes = attachment_.arena_bytes();
    const uint32_t segment = segment_of(start);
    const bool is_in_arena = start < arena_bytes && entry.size <= arena_bytes - start;
    if (!entry.fits(pin->size) || (segment ? segment >= kSegments : !is_in_arena))
      return std::nullopt;  // the slot or the block is corrupt
    pin->holder = entry.holder;
    if (segment) {
      opened.buffers[i] = DeviceBlock{std::move(pin), start, entry.size};
    } else {
      opened.buffers[i] = attachment_.region_at(start, entry.size, false, std::move(pin));
    }
  }
  return opened;
}

bool Handles::take_over(const Opened& item) {
  const Table& table = attachment_.table;
  const Lock lock(Attachment::mutex());
  Pins::fence();
  // The holder's pin is read before the block's state, since a hold may pass from it to an alias.
  const auto is_own = [&](const Buffer& buffer) {
    const Pin& pin = *pin_of(buffer);
    const uint32_t index = index_of(pin.block);
    const bool is_kept =
        pin.holder == attachment_.grant().area + 1
            ? attachment_.pins.held(pin).count > 1
            : pin.holder && pin.holder <= table.geometry().areas &&
                  table.pins(pin.holder - 1u, index).load() & Table::pin_bit(index);
    return std::holds_alternative<Region>(buffer) && !is_kept &&
           !(table.block(pin.block).state.load() & Block::kAliased);
  };
  const bool owns_all = std::all_of(item.buffers.begin(), item.buffers.end(), is_own);
  for (const Buffer& buffer : item.buffers) attachment_.pins.held(*pin_of(buffer)).owned = owns_all;
  return owns_all;
}

Status Handles::await_ready(HandleId handle, uint64_t timeout_ns) const {
  if (!attachment_.table.in_range(handle)) return Status::kClosed;
  const Atomic& state = attachment_.table.slot(handle).state;
  const uint64_t pending = make_state(handle, Status::kPending);
  if (timeout_ns && state.load() == pending) futex_wait(state, pending, timeout_ns);
  const uint64_t seen = state.load();
  return is_live(seen, handle) ? status_of(seen) : Status::kClosed;
}

// An item that is closed while it is queued is lost to each group that has yet to pass it.
void Handles::count_drops(HandleId handle, uint64_t place, Ending ending, std::string_view layout) {
  const ChannelId channel = make_id(where_of(place), 0);
  Queue& queue = attachment_.table.queue(channel);
  if (queue.cell(place).load() != Queue::make_cell(place & kSerialMask, index_of(handle))) return;
  queue.each_group([&](Queue::Group& group, uint64_t cursor) {
    if (!Queue::is_before(cursor, place)) return;
    ++group.dropped;
    ++queue.dropped;
    if (!attachment_.events.has_room()) return;
    const Trace trace{now_ns(), group_key(channel, queue.id_of(group, cursor)),
                      text_of(ending).name};
    attachment_.events.write(EventType::kDropped, handle, trace, layout);
  });
}

bool Handles::set_closed(HandleId handle, Ending ending, std::string_view layout) {
  const Table& table = attachment_.table;
  Slot& slot = table.slot(handle);
  const uint64_t place = slot.place.load(), call = slot.request_call();  // while they are its own
  attachment_.area().closing.store(handle, std::memory_order_relaxed);
  uint64_t seen = slot.state.load();
  const uint64_t closed = closed_state(handle, ending, attachment_.is_worker());
  do {
    if (!is_live(seen, handle)) return false;
  } while (!slot.state.compare_exchange_strong(seen, closed));
  if (status_of(seen) == Status::kPending) futex_wake(slot.state);
  if (kind_of(place) == Placed::kQueued) {
    // An item that ends in its channel makes room, and a request that does gets no reply.
    Queue& queue = table.queue(make_id(where_of(place), 0));
    if (queue.awaits(place)) {
      if (!call) count_drops(handle, place, ending, layout);
      attachment_.events.notify(queue.departures);
    }
    if (call && table.call(call).load() == make_call(call, CallState::kWaiting))
      attachment_.events.notify(table.replies(call));
  }
  return true;
}

bool Handles::finish_import(HandleId handle, std::string_view layout, bool take,
                            const Trace& trace) {
  EventWriter& events = attachment_.events;
  const Lock lock(Attachment::mutex());
  if (attachment_.is_severed() || !attachment_.table.in_range(handle)) return false;
  if (!take && !events.has_room()) {  // a hit never waits for the worker
    if (trace.is_hit || is_cached(attachment_.table.slot(handle).place.load())) return true;
  }
  events.require_room();
  if (take && !set_closed(handle, Ending::kTaken, layout)) return false;
  events.write_transfer(EventType::kImported, handle, trace, layout);
  if (take) events.write_transfer(EventType::kClosed, handle, {now_ns(), 0, "taken"}, layout);
  return true;
}

void Handles::report_import(HandleId handle, std::string_view layout, const Trace& trace) {
  const Lock lock(Attachment::mutex());
  if (!attachment_.is_severed() && attachment_.events.has_room())
    attachment_.events.write_transfer(EventType::kImported, handle, trace, layout);
}

void Handles::report_drop(HandleId handle, uint64_t group_key, const char* reason) {
  const auto content = attachment_.table.read(handle);
  const Lock lock(Attachment::mutex());
  if (!content || !is_open(handle) || attachment_.is_severed() || !attachment_.events.has_room())
    return;
  attachment_.events.write(EventType::kDropped, handle, {now_ns(), group_key, reason},
                           content->descriptor.layout);
}

bool Handles::close(HandleId handle, Ending ending) {
  const uint64_t started_ns = now_ns();
  attachment_.require_worker();
  // It is read now, since the slot may be reused once it is closed.
  const auto content = is_open(handle) ? attachment_.table.read(handle) : std::nullopt;
  if (!content) return false;
  const std::string& layout = content->descriptor.layout;
  const Lock lock(Attachment::mutex());
  attachment_.events.require_room();
  if (!set_closed(handle, ending, layout)) return false;
  attachment_.events.write_transfer(EventType::kClosed, handle,
                                    {started_ns, 0, text_of(ending).name}, layout);
  return true;
}

bool Handles::close_regardless(HandleId handle, Ending ending) {
  const auto content = is_open(handle) ? attachment_.table.read(handle) : std::nullopt;
  if (!content) return false;
  const std::string& layout = content->descriptor.layout;
  EventWriter& events = attachment_.events;
  const Lock lock(Attachment::mutex());
  if (attachment_.is_severed() || !set_closed(handle, ending, layout)) return false;
  if (events.has_room()) {
    events.write(EventType::kClosed, handle, {now_ns(), 0, text_of(ending).name}, layout);
  } else {
    events.signal(ClientArea::kUnreportedClose);
  }
  return true;
}

}  // namespace bridge
