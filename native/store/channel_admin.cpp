#include "store/channel_admin.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr size_t kVisitedAtOnce = 16'384, kUnreachableAtOnce = 512;

}  // namespace

Id ChannelAdmin::create() {
  const uint32_t index = queue_pool_.take();
  Queue& queue = table_.queue(make_id(index, 0));
  const ChannelId channel = next_id(index, queue.state.load());
  if (index >= table_.queues_used().load()) table_.queues_used().store(index + 1);
  queue.head.store(queue.head.load() + 1);  // past the last channel's end
  queue.state.store(make_state(channel, Status::kOpen));
  return open_.emplace_back(channel);
}

void ChannelAdmin::wake(Queue& queue) {
  for (EventCount* count : {&queue.arrivals, &queue.departures}) {
    count->listen(EventCount::kSleeper);
    count->notify();
  }
}

void ChannelAdmin::finish(ChannelId channel) {
  Queue& queue = table_.queue(channel);
  while (!is_finished(channel)) {
    auto [number, found] = queue.tail();
    queue.under_end.store(found);
    queue.cell(number).compare_exchange_strong(found, Queue::make_cell(number, Queue::kEnd));
  }
  wake(queue);
}

bool ChannelAdmin::is_finished(ChannelId channel) const {
  const auto [number, found] = table_.queue(channel).tail();
  return Queue::is_for(found, number);
}

void ChannelAdmin::remove(ChannelId channel) {
  Queue& queue = table_.queue(channel);
  queue.state.store(make_state(channel, Status::kFree));
  queue.each_group([](Queue::Group& group, uint64_t) { group.cursor.store(0); });
  queue.groups_used.store(0);
  finish(channel);
  open_.erase(std::remove(open_.begin(), open_.end(), channel), open_.end());
  queue_pool_.give(index_of(channel));
}

uint64_t ChannelAdmin::add_group(ChannelId channel, uint32_t depth, bool drops_oldest) {
  Queue& queue = table_.queue(channel);
  uint64_t index = 0;
  while (index < Queue::kGroups && queue.groups[index].cursor.load()) ++index;
  if (index == Queue::kGroups) {
    throw TableFull("a channel has at most " + std::to_string(Queue::kGroups) + " groups");
  }
  last_group_ = last_group_ % 0xffff + 1;
  set_limit(channel, index, depth, drops_oldest);
  queue.groups_used.store(std::max(queue.groups_used.load(), index + 1));
  queue.groups[index].cursor.store(last_group_ << 48 | queue.tail().first);
  return last_group_ << 16 | index;
}

void ChannelAdmin::set_limit(ChannelId channel, uint64_t group, uint32_t depth, bool drops_oldest) {
  Queue& queue = table_.queue(channel);
  require(depth > 0 && depth <= Queue::kCells, "the depth fits the ring");
  queue.group(group).limit.store(depth | drops_oldest * Queue::kDropsOldest);
  wake(queue);
}

void ChannelAdmin::remove_group(ChannelId channel, uint64_t group) {
  Queue& queue = table_.queue(channel);
  queue.unshared.store(~uint64_t{0});
  queue.group(group).cursor.store(0);
  queue.unshared.store(queue.tail().first);
  wake(queue);
}

uint64_t ChannelAdmin::count_queued(ChannelId channel, uint64_t group) const {
  Queue& queue = table_.queue(channel);
  uint64_t count = 0, number = Queue::number_of(queue.group(group).cursor.load());
  for (const uint64_t end = queue.tail().first; number && number < end; ++number) {
    count += table_.queued(channel, number) != 0;
  }
  for (uint64_t i = 0; i < queue.returns_used.load(); ++i) {
    const HandleId receipt = queue.returns[i].load();
    count += is_open(receipt) && receipt_group(table_.slot(receipt).place.load()) == group;
  }
  return count;
}

uint64_t ChannelAdmin::listen(ChannelId channel) {
  Queue& queue = table_.queue(channel);
  return count_of(queue.arrivals) + count_of(queue.departures);
}

void ChannelAdmin::after_death(uint64_t session) {
  for (const uint32_t index : admin_.areas()) {
    ClientArea& area = table_.area(index);
    for (Atomic& call : area.calls) {
      uint64_t seen = call.load();
      if (seen == make_call(seen, CallState::kClaimed, session))
        call.compare_exchange_strong(seen, make_call(seen, CallState::kDied));
    }
    area.replies.listen(EventCount::kSleeper);
    area.replies.notify();
  }
  for (const ChannelId channel : open_) wake(table_.queue(channel));
}

bool ChannelAdmin::is_wanted(HandleId handle) const {
  const Slot& slot = table_.slot(handle);
  const uint64_t place = slot.place.load();
  const bool producer_lives = index_.has_producer(index_.producer_of(handle));
  switch (kind_of(place)) {
    case Placed::kQueued: {
      const ChannelId channel = make_id(where_of(place), 0);
      if (table_.queued(channel, place & kSerialMask) != handle) return producer_lives;
      return table_.queue(channel).awaits(place) && (producer_lives || !slot.request_call());
    }
    case Placed::kReply: {
      const uint64_t call = table_.call(place).load();
      const CallState status = call_state(call);
      if ((call ^ place) & kCallSerialMask) return false;
      if (status == CallState::kClaimed) return producer_lives;
      return status == CallState::kReplied || status == CallState::kFailed;
    }
    case Placed::kNamed:
      if (!is_cached(place)) return named(place) == handle;
      return (producer_lives && !is_settled(slot.call.load())) ||
             CacheIndex(table_).has(handle, place);
    default: return receipt_state(place) == Receipt::kReturned ? has_group(place) : producer_lives;
  }
}

std::vector<Id> ChannelAdmin::unreachable() {
  std::vector<Id> found;
  if (!sweeps_) return found;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with ChannelOps::retire
  const std::vector<Id> handles = index_.transient(sweep_from_, kVisitedAtOnce);
  for (const HandleId handle : handles) {
    if (!is_wanted(handle)) found.push_back(handle);
    sweep_from_ = index_of(handle) + 1;
    if (found.size() == kUnreachableAtOnce) return found;
  }
  if (handles.size() < kVisitedAtOnce) --sweeps_, sweep_from_ = 0;
  return found;
}

bool ChannelAdmin::has_group(uint64_t place) const {
  const uint64_t group = receipt_group(place);
  Queue& queue = table_.queue(make_id(receipt_queue(place), 0));
  return Queue::is_current(queue.group(group).cursor.load(), group);
}

bool ChannelAdmin::give_back(HandleId receipt) {
  if (!table_.in_range(receipt) || !is_open(receipt)) return false;
  const uint64_t place = table_.slot(receipt).place.load();
  if (receipt_state(place) == Receipt::kNone || !has_group(place)) return false;
  if (receipt_state(place) == Receipt::kReturned) return true;
  const uint32_t index = receipt_queue(place);
  Queue& queue = table_.queue(make_id(index, 0));
  const uint64_t used = queue.returns_used.load();
  uint64_t at = 0;
  while (at < used && queue.returns[at].load() != receipt && is_open(queue.returns[at].load()))
    ++at;
  if (at == Queue::kReturns) return false;
  queue.returns[at].store(receipt);
  queue.returns_used.store(std::max(used, at + 1));
  // This is the step that returns it, so a worker that dies before it leaves it kept.
  table_.place(receipt, receipt_place(Receipt::kReturned, index, receipt_group(place), place), 0);
  wake(queue);
  return true;
}

void ChannelAdmin::trim_returns() {
  for (const ChannelId channel : open_) {
    Queue& queue = table_.queue(channel);
    for (uint64_t used; (used = queue.returns_used.load()) && !is_open(queue.returns[used - 1]);)
      queue.returns_used.store(used - 1);
  }
}

uint64_t ChannelAdmin::add_name() {
  return make_place(Placed::kNamed, name_pool_.take(), ++last_name_);
}

void ChannelAdmin::remove_name(uint64_t place) {
  table_.name(place).store(0);
  name_pool_.give(where_of(place));
}

uint64_t ChannelAdmin::persisted_in(HandleId handle) const {
  return table_.in_range(handle) && is_open(handle) ? table_.slot(handle).persisted_in() : 0;
}

bool ChannelAdmin::set_name(uint64_t place, HandleId handle, uint64_t file) {
  if (!table_.place(handle, place, file ? make_note(file, true) : 0)) return false;
  table_.name(place).store(handle);
  return true;
}

bool ChannelAdmin::is_placed(HandleId handle) const {
  return table_.in_range(handle) && kind_of(table_.slot(handle).place.load()) != Placed::kNot;
}

bool ChannelAdmin::is_open_call(uint64_t call) const {
  const uint64_t state = table_.call(call).load();
  return state && !((state ^ call) & kCallSerialMask);
}

bool ChannelAdmin::is_unplaced(HandleId handle, uint64_t producer) const {
  if (!table_.in_range(handle)) return false;
  const Slot& slot = table_.slot(handle);
  return is_live(slot.state.load(), handle) && slot.place.load() == unplaced(handle) &&
         index_.producer_of(handle) == producer;
}

}  // namespace bridge
