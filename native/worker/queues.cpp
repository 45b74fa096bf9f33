#include "queues.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr size_t kVisitedAtOnce = 16'384, kStraysAtOnce = 512;

}  // namespace

Ticket Queues::create() {
  const uint32_t index = queue_pool_.take();
  Queue& queue = control_.queue(make_ticket(index, 0));
  const Ticket channel = next_ticket(index, queue.word.load());
  if (index >= control_.queues_used().load()) control_.queues_used().store(index + 1);
  queue.head.store(queue.head.load() + 1);  // past the last channel's end
  queue.word.store(make_word(channel, State::kOpen));
  return open_.emplace_back(channel);
}

void Queues::wake(Queue& queue) {
  for (Bell* bell : {&queue.arrivals, &queue.departures}) {
    bell->listen(Bell::kSleeper);
    bell->ring();
  }
}

void Queues::finish(Ticket channel) {
  Queue& queue = control_.queue(channel);
  while (!is_finished(channel)) {
    auto [number, found] = queue.tail();
    queue.under_end.store(found);
    queue.cell(number).compare_exchange_strong(found, Queue::make_cell(number, Queue::kEnd));
  }
  wake(queue);
}

bool Queues::is_finished(Ticket channel) const {
  const auto [number, found] = control_.queue(channel).tail();
  return Queue::is_for(found, number);
}

void Queues::remove(Ticket channel) {
  Queue& queue = control_.queue(channel);
  queue.word.store(make_word(channel, State::kFree));
  queue.each_group([](Queue::Group& group, uint64_t) { group.cursor.store(0); });
  queue.groups_used.store(0);
  finish(channel);
  open_.erase(std::remove(open_.begin(), open_.end(), channel), open_.end());
  queue_pool_.give(index_of(channel));
}

uint64_t Queues::add_group(Ticket channel, uint32_t depth, bool drops_oldest) {
  Queue& queue = control_.queue(channel);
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

void Queues::set_limit(Ticket channel, uint64_t group, uint32_t depth, bool drops_oldest) {
  Queue& queue = control_.queue(channel);
  require(depth > 0 && depth <= Queue::kCells, "the depth fits the ring");
  queue.group(group).limit.store(depth | drops_oldest * Queue::kDropsOldest);
  wake(queue);
}

void Queues::remove_group(Ticket channel, uint64_t group) {
  Queue& queue = control_.queue(channel);
  queue.unshared.store(~uint64_t{0});
  queue.group(group).cursor.store(0);
  queue.unshared.store(queue.tail().first);
  wake(queue);
}

uint64_t Queues::backlog(Ticket channel, uint64_t group) const {
  Queue& queue = control_.queue(channel);
  uint64_t count = 0, number = Queue::number_of(queue.group(group).cursor.load());
  for (const uint64_t end = queue.tail().first; number && number < end; ++number) {
    count += control_.queued(channel, number) != 0;
  }
  for (uint64_t i = 0; i < queue.returns_used.load(); ++i) {
    const Ticket receipt = queue.returns[i].load();
    count += is_open(receipt) && receipt_group(control_.slot(receipt).place.load()) == group;
  }
  return count;
}

uint64_t Queues::listen(Ticket channel) {
  Queue& queue = control_.queue(channel);
  return count_of(queue.arrivals) + count_of(queue.departures);
}

void Queues::after_death(uint64_t session) {
  for (const uint32_t index : keeper_.boards()) {
    Board& board = control_.board(index);
    for (Word& call : board.calls) {
      uint64_t seen = call.load();
      if (seen == make_call(seen, CallState::kClaimed, session))
        call.compare_exchange_strong(seen, make_call(seen, CallState::kDied));
    }
    board.replies.listen(Bell::kSleeper);
    board.replies.ring();
  }
  for (const Ticket channel : open_) wake(control_.queue(channel));
}

bool Queues::is_wanted(Ticket handle) const {
  const Slot& slot = control_.slot(handle);
  const uint64_t place = slot.place.load();
  const bool producer_lives = ledger_.has_producer(ledger_.producer_of(handle));
  switch (kind_of(place)) {
    case Placed::kQueued: {
      const Ticket channel = make_ticket(where_of(place), 0);
      if (control_.queued(channel, place & kSerialMask) != handle) return producer_lives;
      return control_.queue(channel).awaits(place) && (producer_lives || !slot.request_call());
    }
    case Placed::kReply: {
      const uint64_t call = control_.call(place).load();
      const CallState state = call_state(call);
      if ((call ^ place) & kCallSerialMask) return false;
      if (state == CallState::kClaimed) return producer_lives;
      return state == CallState::kReplied || state == CallState::kFailed;
    }
    case Placed::kNamed: return named(place) == handle;
    default: return receipt_state(place) == Receipt::kReturned ? has_group(place) : producer_lives;
  }
}

std::vector<Ticket> Queues::strays() {
  std::vector<Ticket> found;
  if (!sweeps_) return found;
  std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with Post::retire
  const std::vector<Ticket> handles = ledger_.transient(sweep_from_, kVisitedAtOnce);
  for (const Ticket handle : handles) {
    if (!is_wanted(handle)) found.push_back(handle);
    sweep_from_ = index_of(handle) + 1;
    if (found.size() == kStraysAtOnce) return found;
  }
  if (handles.size() < kVisitedAtOnce) --sweeps_, sweep_from_ = 0;
  return found;
}

bool Queues::has_group(uint64_t place) const {
  const uint64_t group = receipt_group(place);
  Queue& queue = control_.queue(make_ticket(receipt_queue(place), 0));
  return Queue::is_current(queue.group(group).cursor.load(), group);
}

bool Queues::give_back(Ticket receipt) {
  if (!control_.in_range(receipt) || !is_open(receipt)) return false;
  const uint64_t place = control_.slot(receipt).place.load();
  if (receipt_state(place) == Receipt::kNone || !has_group(place)) return false;
  if (receipt_state(place) == Receipt::kReturned) return true;
  const uint32_t index = receipt_queue(place);
  Queue& queue = control_.queue(make_ticket(index, 0));
  const uint64_t used = queue.returns_used.load();
  uint64_t at = 0;
  while (at < used && queue.returns[at].load() != receipt && is_open(queue.returns[at].load()))
    ++at;
  if (at == Queue::kReturns) return false;
  queue.returns[at].store(receipt);
  queue.returns_used.store(std::max(used, at + 1));
  // This is the step that returns it, so a worker that dies before it leaves it kept.
  control_.place(receipt, receipt_place(Receipt::kReturned, index, receipt_group(place), place), 0);
  wake(queue);
  return true;
}

void Queues::trim_returns() {
  for (const Ticket channel : open_) {
    Queue& queue = control_.queue(channel);
    for (uint64_t used; (used = queue.returns_used.load()) && !is_open(queue.returns[used - 1]);)
      queue.returns_used.store(used - 1);
  }
}

uint64_t Queues::add_name() { return make_place(Placed::kNamed, name_pool_.take(), ++last_name_); }

void Queues::remove_name(uint64_t place) {
  control_.name(place).store(0);
  name_pool_.give(where_of(place));
}

bool Queues::set_name(uint64_t place, Ticket handle) {
  if (!control_.place(handle, place, 0)) return false;
  control_.name(place).store(handle);
  return true;
}

bool Queues::is_placed(Ticket handle) const {
  return control_.in_range(handle) && kind_of(control_.slot(handle).place.load()) != Placed::kNot;
}

bool Queues::is_open_call(uint64_t call) const {
  const uint64_t word = control_.call(call).load();
  return word && !((word ^ call) & kCallSerialMask);
}

bool Queues::is_unplaced(Ticket handle, uint64_t producer) const {
  if (!control_.in_range(handle)) return false;
  const Slot& slot = control_.slot(handle);
  return is_live(slot.word.load(), handle) && slot.place.load() == unplaced(handle) &&
         ledger_.producer_of(handle) == producer;
}

}  // namespace bridge
