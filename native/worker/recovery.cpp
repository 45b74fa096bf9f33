// How a new worker rebuilds its indexes from the segment, while clients go on using that.
#include <algorithm>
#include <cstring>

#include "queues.hpp"

namespace bridge {

void IndexPool::restore(uint32_t size, const std::function<bool(uint32_t)>& is_in_use) {
  fresh_ = size;
  returned_.clear();
  for (uint32_t index = size; index-- > 0;) {
    if (!is_in_use(index)) returned_.push_back(index);
  }
}

void Keeper::recover(const std::vector<uint32_t>& boards) {
  boards_ = boards;
  for (uint32_t index = 0; index < blocks_used(); index += 64) control_.pins(boards[0], index) = 0;
  for (const uint32_t index : boards) {
    Board& board = control_.board(checked_board(index));
    if (board.left.load()) board.signals |= Board::kLeft;
    for (Word& bytes : board.shelf_bytes) bytes.store(0);
    for (Shelf& shelf : board.blocks) {
      while (shelf.take().first) {
      }
    }
  }
  want_room(false);
  want_marks(false);
}

void Ledger::recover(const std::vector<uint32_t>& boards, double now) {
  keeper_.recover(boards);
  std::vector<bool> is_open(control_.geometry().boards);
  for (const uint32_t board : boards) is_open.at(board) = true;
  for (uint32_t board = 0; board < control_.boards_used().load(); ++board) {
    if (!is_open[board]) keeper_.close_board(board);
  }
  board_pool_.restore(static_cast<uint32_t>(control_.boards_used().load()),
                      [&](uint32_t board) { return is_open[board]; });

  // GPU memory went with the last worker. Clients may still name it, so its numbers are not reused.
  for (uint32_t segment = 1; segment < kSegments; ++segment)
    lost_[segment] = keeper_.is_mapped(segment);
  blocks_.resize(keeper_.blocks_used());
  for (uint32_t index = 0; index < blocks_.size(); ++index) {
    Block& block = control_.block(make_ticket(index, 0));
    keeper_.revoke_block(make_ticket(index, block.word.load()));  // its client asks again
    if (state_of(block.word.load()) != State::kOpen) continue;
    const Extent extent{block.offset.load(), block.size.load()};
    const uint64_t segment = extent.first >> kSegmentBits;
    if (segment ? segment >= kSegments : !allocator_.is_free(extent)) {
      block.word.store(make_word(block.word.load(), State::kFree));  // its handles are set aside
      continue;
    }
    blocks_[index] = {extent, 0, true, false, false};
    without_handle_.set(index, true);
    if (allocator_.holds(extent)) {
      allocator_.take(extent);
    } else {
      lost_[segment_of(extent.first)] = true;
      block.forbid_renewal();
    }
  }
  for (uint32_t segment = 1; segment < kSegments; ++segment)
    keeper_.want_back(segment, lost_[segment]);
  block_pool_.restore(keeper_.blocks_used(), [&](uint32_t index) { return blocks_[index].live; });
  for (const Extent& pages : ranges_with_pages(keeper_.arena_fd()))
    allocator_.trim_later(pages, now);

  slots_.resize(keeper_.slots_used());
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const uint64_t word = control_.slot(make_ticket(index, 0)).word.load();
    if (state_of(word) != State::kFree)
      note_lent(index, static_cast<uint16_t>(word >> kGenerationBits));
  }
  slot_pool_.restore(keeper_.slots_used(),
                     [&](uint32_t index) { return slots_[index].use != Use::kFree; });
  for (uint32_t index = 0; index < slots_.size(); ++index) reconcile(keeper_.slot_at(index), now);
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const uint32_t board = slots_[index].board;
    const bool has_client = board != boards[0] && board < is_open.size() && is_open[board];
    if (slots_[index].use == Use::kLent && !has_client) free_slot(keeper_.slot_at(index));
  }
  suspect_all();
}

void Queues::recover(const std::map<Ticket, std::vector<uint64_t>>& channels) {
  // The clock keeps these apart from the last worker's.
  last_name_ = last_group_ = now_ns() >> 10;
  const auto count = static_cast<uint32_t>(control_.queues_used().load());
  for (uint32_t index = 0; index < count; ++index) {
    Queue& queue = control_.queue(make_ticket(index, 0));
    const Ticket channel = make_ticket(index, queue.word.load());
    const auto kept = channels.find(channel);
    if (kept == channels.end()) {
      remove(channel);
      continue;
    }
    open_.push_back(channel);
    for (uint64_t group = 0; group < queue.groups_used.load() && group < Queue::kGroups; ++group) {
      const uint64_t id = queue.groups[group].cursor.load() >> 48 << 16 | group;
      const bool is_stray = id > group && !std::count(kept->second.begin(), kept->second.end(), id);
      if (is_stray) remove_group(channel, id);
    }
    if (queue.unshared.load() == ~uint64_t{0}) queue.unshared.store(queue.tail().first);
    wake(queue);
  }
  queue_pool_.restore(count, [&](uint32_t index) {
    return state_of(control_.queue(make_ticket(index, 0)).word.load()) == State::kOpen;
  });

  std::vector<bool> in_use;
  for (const auto& [place, handle] : names()) {
    in_use.resize(std::max<size_t>(in_use.size(), where_of(place) + 1));
    in_use[where_of(place)] = true;
  }
  name_pool_.restore(static_cast<uint32_t>(in_use.size()),
                     [&](uint32_t index) { return in_use[index]; });
}

std::vector<std::pair<uint64_t, Ticket>> Queues::names() const {
  std::vector<std::pair<uint64_t, Ticket>> found;
  for (const Ticket handle : ledger_.transient()) {
    const uint64_t place = control_.slot(handle).place.load();
    if (kind_of(place) == Placed::kNamed && named(place) == handle)
      found.emplace_back(place, handle);
  }
  return found;
}

// What the last worker had done of the step that it was taking

bool Keeper::was_sealed(Ticket slot) const {
  const uint64_t word = control_.slot(checked(slot)).word.load();
  return state_of(word) != State::kLent || make_ticket(index_of(slot), word) != slot;
}

bool Keeper::was_closed_by_worker(Ticket handle) const {
  return control_.slot(checked(handle)).word.load() == closed_word(handle, true);
}

bool Queues::was_sent(Ticket handle) const {
  const uint64_t place = control_.slot(handle).place.load();
  if (kind_of(place) == Placed::kQueued &&
      control_.queued(make_ticket(where_of(place), 0), place & kSerialMask) == handle) {
    return true;
  }
  return !control_.place(handle, unplaced(handle), 0);
}

bool Queues::was_claimed(Ticket channel, uint64_t group, uint64_t cursor) const {
  const Queue::Group& entry = control_.queue(channel).group(group);
  const uint64_t claimed = Queue::next(cursor) | Queue::kByWorker;
  return entry.cursor.load() == claimed || entry.by_worker.load() == Queue::number_of(claimed);
}

bool Queues::has_claimed(uint64_t call, uint64_t session) const {
  return control_.call(call).load() == make_call(call, CallState::kClaimed, session);
}

}  // namespace bridge
