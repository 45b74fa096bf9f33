#include "ledger.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>

namespace bridge {
namespace {

// Each of these slices takes a millisecond or two, with what the caller then does.
constexpr size_t kSlotsAtOnce = 16'384, kBlocksAtOnce = 8192, kDueAtOnce = 256;

}  // namespace

void IndexPool::require(uint64_t count) const {
  if (count <= left()) return;
  throw TableFull("the table holds at most " + std::to_string(size_) + " " + what_ + ": " +
                  std::to_string(in_use()) + " are in use, and " + std::to_string(count) +
                  " more were asked for");
}

uint32_t IndexPool::take() {
  require(1);
  if (returned_.empty()) return fresh_++;
  const uint32_t index = returned_.back();
  returned_.pop_back();
  return index;
}

Ledger::Ledger(Keeper& keeper, Allocator& allocator, double orphan_ttl_s)
    : keeper_(keeper),
      control_(keeper.control()),
      allocator_(allocator),
      orphan_ttl_s_(orphan_ttl_s),
      slot_pool_(control_.geometry().entries, "handles"),
      block_pool_(control_.geometry().entries, "blocks"),
      board_pool_(control_.geometry().boards, "attached clients") {}

template <typename Visit>
void Ledger::each_handle(Visit visit, uint32_t first) const {
  for (uint32_t index = first; index < slots_.size(); ++index) {
    if (slots_[index].use == Use::kHandle && !visit(keeper_.slot_at(index))) return;
  }
}

// Clients

uint32_t Ledger::open_board() {
  const uint32_t board = board_pool_.take();
  keeper_.open_board(board);
  return board;
}

void Ledger::close_board(uint32_t board, double now) {
  std::vector<Ticket> lent;
  for (const uint32_t index : lent_.list()) {
    if (slots_[index].board == board) lent.push_back(keeper_.slot_at(index));
  }
  for (const Ticket slot : lent) reconcile(slot, now);
  for (const Ticket slot : lent) revoke_slot(slot);
  reconcile(control_.board(board).closing.load(), now);
  if (control_.board(board).signals.load() & Board::kUnnoted || RingView(control_, board).used())
    unchecked_ = static_cast<uint32_t>(slots_.size());
  for (const uint32_t index : without_handle_.list()) {
    const uint64_t word = control_.block(make_ticket(index, 0)).word.load();
    if (word == make_word(word, State::kLent, board)) revoke_block(make_ticket(index, word));
  }
  for (const Ticket block : keeper_.pinned_by(board)) {
    // Its streams may still be running, so the block must go through the worker's grace period.
    if (segment_of(blocks_[index_of(block)].extent.first)) control_.block(block).forbid_renewal();
  }
  keeper_.close_board(board);
  board_pool_.give(board);
  check_slots(now);
  suspect_all();
}

bool Ledger::has_producer(uint64_t producer) const {
  const auto found = produced_.find(producer);
  return found != produced_.end() && !found->second.has_left;
}

bool Ledger::remove_producer(uint64_t producer, double now) {
  if (!has_producer(producer)) return false;
  Producer& entry = produced_.at(producer);
  const bool left_transient = entry.transient;
  entry.has_left = true;
  departed_.emplace_back(producer, now + orphan_ttl_s_);
  make_orphans();
  return left_transient;
}

void Ledger::make_orphans() {
  for (size_t count = 0; count < kSlotsAtOnce && !departed_.empty(); ++count) {
    const auto [id, due] = departed_.front();
    Producer& producer = produced_.at(id);
    if (const uint32_t index = producer.first; index != kNone && slots_[index].listed) {
      unlist(index, producer);
      set_deadline(keeper_.slot_at(index), due, true);
    } else {
      produced_.erase(id);
      departed_.pop_front();
    }
  }
}

void Ledger::unlist(uint32_t index, Producer& producer) {
  SlotEntry& entry = slots_[index];
  if (entry.previous != kNone) slots_[entry.previous].next = entry.next;
  if (entry.next != kNone) slots_[entry.next].previous = entry.previous;
  if (producer.first == index) producer.first = entry.next;
  entry.listed = false;
}

// Lending

void Ledger::set_use(uint32_t index, Use use) {
  slots_[index].use = use;
  lent_.set(index, use == Use::kLent);
}

void Ledger::note_lent(uint32_t index, uint32_t board) {
  slots_[index] = {};
  slots_[index].board = static_cast<uint16_t>(board);
  set_use(index, Use::kLent);
}

std::vector<Ticket> Ledger::lend_slots(uint32_t board, uint64_t count) {
  slot_pool_.require(count);
  std::vector<Ticket> lent;
  while (lent.size() < count) {
    const uint32_t index = slot_pool_.take();
    if (index >= slots_.size()) slots_.resize(index + 1);
    note_lent(index, board);
    lent.push_back(keeper_.lend_slot(index, board));
  }
  return lent;
}

void Ledger::revoke_slot(Ticket slot) {
  const uint32_t index = index_of(slot);
  if (slots_.at(index).use == Use::kLent && keeper_.slot_at(index) == slot) free_slot(slot);
}

Ticket Ledger::lend_block(uint32_t board, Extent extent, bool cold) {
  const uint32_t index = block_pool_.take();
  if (index >= blocks_.size()) blocks_.resize(index + 1);
  blocks_[index] = {extent, 0, true, false, cold};
  without_handle_.set(index, true);
  return keeper_.lend_block(index, board, extent.first, extent.second, cold);
}

void Ledger::revoke_block(Ticket block) {
  const BlockEntry& entry = blocks_.at(index_of(block));
  if (keeper_.revoke_block(block) && entry.cold) allocator_.forget_warmth(entry.extent);
  suspect(index_of(block));
}

void Ledger::shrink(Ticket block, double now) {
  BlockEntry& entry = blocks_.at(index_of(block));
  auto& [offset, size] = entry.extent;
  const uint64_t needed = block_bytes(control_.block(block).size.load());
  if (!entry.live || needed >= size) return;
  const Extent tail{offset + needed, size - needed};
  if (entry.cold) allocator_.forget_warmth(tail);
  allocator_.free(tail, now);
  size = needed;
}

// Following the table

void Ledger::reconcile(Ticket handle, double now) {
  const uint32_t index = index_of(handle);
  if (index >= slots_.size() || !keeper_.is_sealed(handle)) return;
  const Use use = slots_[index].use;
  if (use != Use::kLent && use != Use::kHandle) return;
  const auto sealed = keeper_.inspect(handle, false);
  if (!sealed || !is_sound(*sealed)) return set_aside(handle);
  if (use == Use::kLent) adopt(handle, sealed->content, now);
  if (sealed->state == State::kPending) once_pending_.set(index, true);
  if (sealed->state == State::kClosed) retire(handle, sealed->content);
}

bool Ledger::is_sound(const Sealed& sealed) const {
  const SlotBody& head = sealed.content.head;
  if (sealed.state > State::kPending || index_of(head.block) >= blocks_.size()) return false;
  const BlockEntry& block = blocks_[index_of(head.block)];
  const auto [offset, size] = block.extent;
  const auto is_spare = [&](Ticket slot) {
    return index_of(slot) < slots_.size() &&
           control_.slot(slot).word.load() ==
               make_word(slot, State::kLent, slots_[index_of(slot)].board);
  };
  const auto& extensions = sealed.content.extensions;
  return block.live && head.start - offset <= size && head.span <= size - (head.start - offset) &&
         std::all_of(extensions.begin(), extensions.end(), is_spare);
}

void Ledger::set_aside(Ticket handle) {
  if (slots_.at(index_of(handle)).use == Use::kSetAside) return;
  control_.slot(handle).word.store(closed_word(handle, true));
  if (slots_.at(index_of(handle)).use == Use::kHandle) forget(handle);
  slots_[index_of(handle)] = {};
  set_use(index_of(handle), Use::kSetAside);
  set_aside_.push_back(handle);
}

void Ledger::adopt(Ticket handle, const SlotContent& content, double now) {
  const SlotBody& head = content.head;
  const uint32_t index = index_of(handle);
  SlotEntry& entry = slots_[index];
  entry.block = index_of(head.block);
  ++blocks_[entry.block].handles;
  without_handle_.set(entry.block, false);
  for (const Ticket slot : content.extensions) set_use(index_of(slot), Use::kExtension);
  set_use(index, Use::kHandle);
  entry.transient = control_.slot(handle).place.load() != 0;
  transient_.set(index, entry.transient);
  ++handles_;
  if (const uint64_t bits = control_.slot(handle).due.load()) {
    double due;
    std::memcpy(&due, &bits, sizeof due);
    set_deadline(handle, std::abs(due), due < 0);
  }
  if (lost_[segment_of(head.start) % kSegments]) set_deadline(handle, now, false);
  if (head.ttl_s >= 0) set_deadline(handle, now + head.ttl_s, false);
  if (!has_producer(head.producer)) return set_deadline(handle, now + orphan_ttl_s_, true);
  Producer& producer = produced_.at(head.producer);
  if (entry.transient) return void(++producer.transient);
  entry.listed = true;
  entry.next = std::exchange(producer.first, index);
  if (entry.next != kNone) slots_[entry.next].previous = index;
}

void Ledger::retire(Ticket handle, const SlotContent& content) {
  forget(handle);
  free_slot(handle);
  for (const Ticket slot : content.extensions) free_slot(slot);
}

// Takes a handle out of every index.
void Ledger::forget(Ticket handle) {
  const uint32_t index = index_of(handle);
  const SlotEntry entry = slots_[index];
  Producer gone;
  const auto found = produced_.find(producer_of(handle));
  Producer& producer = found == produced_.end() ? gone : found->second;
  if (entry.listed) unlist(index, producer);
  producer.transient -= entry.transient;
  transient_.set(index, false);
  once_pending_.set(index, false);
  --handles_;
  without_handle_.set(entry.block, --blocks_[entry.block].handles == 0);
  suspect(entry.block);
  slots_[index].due = kNever;
  if (entry.due != kNever && deadlines_.size() > 2 * --with_deadline_ + 64) {
    const auto stale = [&](const auto& deadline) { return !is_current(deadline); };
    deadlines_.erase(std::remove_if(deadlines_.begin(), deadlines_.end(), stale), deadlines_.end());
    std::make_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
  }
}

void Ledger::free_slot(Ticket slot) {
  keeper_.free_slot(slot);
  slots_[index_of(slot)] = {};
  set_use(index_of(slot), Use::kFree);
  slot_pool_.give(index_of(slot));
}

// By index alone: an import that lost a race pins and releases a block under an old ticket.
void Ledger::suspect(uint32_t index) {
  if (index >= blocks_.size()) return;
  BlockEntry& entry = blocks_[index];
  if (entry.live && !entry.handles && !std::exchange(entry.suspect, true))
    suspects_.push_back(index);
}

void Ledger::suspect_all() {
  for (const uint32_t index : without_handle_.list()) suspect(index);
}

void Ledger::rescan(double now) {
  for (const uint32_t board : keeper_.boards())
    reconcile(control_.board(board).closing.load(), now);
  if (suspects_.empty()) suspect_all();  // or else the last round is still under way
}

void Ledger::check_slots(double now) {
  for (size_t count = 0; count < kSlotsAtOnce && unchecked_; ++count) {
    const Ticket slot = keeper_.slot_at(--unchecked_);
    if (state_of(control_.slot(slot).word.load()) == State::kClosed) reconcile(slot, now);
  }
}

Drained Ledger::drain(double now, bool to_publish) {
  Drained drained = keeper_.drain(to_publish);
  for (const Note& note : drained.notes) {
    if (note.head.type != NoteType::kImported) reconcile(note.head.ticket, now);
  }
  for (const Ticket block : drained.released) suspect(index_of(block));
  if (drained.rescan) suspect_all();
  if (drained.unnoted) unchecked_ = static_cast<uint32_t>(slots_.size());
  check_slots(now);
  make_orphans();
  return drained;
}

bool Ledger::scan() {
  std::vector<uint32_t> unheld;
  for (size_t count = 0; count < kBlocksAtOnce && !suspects_.empty(); ++count) {
    const uint32_t index = suspects_.front();
    suspects_.pop_front();
    BlockEntry& entry = blocks_[index];
    entry.suspect = false;
    if (entry.live && !entry.handles) unheld.push_back(index);
  }
  candidates_ = keeper_.unpinned(std::move(unheld));
  return !candidates_.empty();
}

std::vector<Extent> Ledger::reclaim(double now) {
  std::vector<Extent> freed;
  for (const auto& [index, word] : std::exchange(candidates_, {})) {
    BlockEntry& entry = blocks_[index];
    if (entry.handles || entry.suspect) continue;
    if (!keeper_.free_block(index, word)) continue;  // renewed, so a release will be noted
    if (allocator_.holds(entry.extent)) allocator_.free(entry.extent, now);
    freed.push_back(entry.extent);
    entry = {};
    without_handle_.set(index, false);
    block_pool_.give(index);
  }
  return freed;
}

// Deadlines

void Ledger::set_deadline(Ticket handle, double when, bool orphaned) {
  SlotEntry& entry = slots_[index_of(handle)];
  if (!(when < entry.due) || (orphaned && entry.transient)) return;  // a corrupt one may be NaN
  with_deadline_ += entry.due == kNever;
  entry.due = when;
  entry.orphaned = orphaned;
  const double due = orphaned ? -when : when;
  uint64_t bits;
  std::memcpy(&bits, &due, sizeof bits);
  control_.slot(handle).due.store(bits, std::memory_order_relaxed);
  deadlines_.emplace_back(when, handle);
  std::push_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
}

bool Ledger::is_current(const std::pair<double, Ticket>& deadline) const {
  const uint32_t index = index_of(deadline.second);
  return slots_[index].due == deadline.first && keeper_.slot_at(index) == deadline.second;
}

std::vector<std::pair<Ticket, std::string>> Ledger::pop_due(double now) {
  std::vector<std::pair<Ticket, std::string>> due;
  for (size_t count = 0; count < kDueAtOnce && next_due() <= now; ++count) {
    std::pop_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
    const Ticket handle = deadlines_.back().second;
    if (is_current(deadlines_.back())) {
      const SlotEntry& entry = slots_[index_of(handle)];
      const bool lost = lost_[segment_of(blocks_[entry.block].extent.first)];
      due.emplace_back(handle, lost ? "lost" : entry.orphaned ? "orphaned" : "expired");
    }
    deadlines_.pop_back();
  }
  return due;
}

// Reports

uint64_t Ledger::producer_of(Ticket handle) const { return control_.slot(handle).load().producer; }

std::vector<Ticket> Ledger::handles_after(Ticket after, uint64_t limit) const {
  std::vector<Ticket> found;
  const auto add = [&](Ticket handle) {
    if (handle > after) found.push_back(handle);
    return found.size() < limit;
  };
  each_handle(add, index_of(after));
  return found;
}

std::vector<Ticket> Ledger::transient(uint32_t first, size_t most) const {
  std::vector<Ticket> found;
  for (const uint32_t index : transient_.list(first, most)) found.push_back(keeper_.slot_at(index));
  return found;
}

std::vector<Ticket> Ledger::pending_from(uint64_t producer) const {
  std::vector<Ticket> found;
  for (const uint32_t index : once_pending_.list()) {
    const Ticket handle = keeper_.slot_at(index);
    const bool is_pending = state_of(control_.slot(handle).word.load()) == State::kPending;
    if (is_pending && producer_of(handle) == producer) found.push_back(handle);
  }
  return found;
}

std::vector<Extent> Ledger::pinned_by(uint32_t board) const {
  std::vector<Extent> extents;
  for (const Ticket block : keeper_.pinned_by(board)) {
    const Block& entry = control_.block(block);
    if (state_of(entry.word.load()) == State::kOpen && !(entry.flags.load() & Block::kStaging) &&
        !control_.board(board).lingering.load() &&
        control_.pins(board, index_of(block)).load() & Control::pin_bit(index_of(block))) {
      extents.push_back(blocks_[index_of(block)].extent);
    }
  }
  return extents;
}

std::map<uint64_t, uint64_t> Ledger::handles_by_producer() const {
  std::map<uint64_t, uint64_t> counts;
  each_handle([&](Ticket handle) {
    ++counts[producer_of(handle)];
    return true;
  });
  return counts;
}

std::vector<std::tuple<uint64_t, uint32_t, uint64_t>> Ledger::bytes_by_producer() const {
  std::vector<std::pair<uint64_t, uint32_t>> uses;
  each_handle([&](Ticket handle) {
    uses.emplace_back(producer_of(handle), slots_[index_of(handle)].block);
    return true;
  });
  std::sort(uses.begin(), uses.end());
  uses.erase(std::unique(uses.begin(), uses.end()), uses.end());
  std::map<std::pair<uint64_t, uint32_t>, uint64_t> totals;
  for (const auto& [producer, block] : uses) {
    const auto [offset, size] = blocks_[block].extent;
    totals[{producer, segment_of(offset)}] += size;
  }
  std::vector<std::tuple<uint64_t, uint32_t, uint64_t>> rows;
  for (const auto& [key, bytes] : totals) rows.emplace_back(key.first, key.second, bytes);
  return rows;
}

void Ledger::recount() const {
  std::vector<uint32_t> counts(blocks_.size());
  std::unordered_map<uint64_t, uint64_t> produced;
  uint64_t slots = 0, handles = 0, timed = 0, blocks = 0;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const SlotEntry& entry = slots_[index];
    const Slot& slot = control_.slot(make_ticket(index, 0));
    const State state = state_of(slot.word.load());
    slots += entry.use != Use::kFree;
    if (entry.use == Use::kSetAside) continue;
    if (entry.use != Use::kHandle) {
      require(state == (entry.use == Use::kFree ? State::kFree : State::kLent), "slots agree");
      continue;
    }
    require(state == State::kOpen || state == State::kPending, "handles are open");
    require(index_of(slot.load().block) == entry.block, "handles name their blocks");
    ++counts[entry.block], ++produced[slot.load().producer], ++handles;
    timed += entry.due != kNever;
  }
  require(slots == slot_pool_.in_use() && handles == handles_, "slots are counted");
  require(timed == with_deadline_ && deadlines_.size() <= 2 * timed + 65,
          "deadlines do not pile up");
  for (const auto& [id, producer] : produced_) {
    uint64_t count = producer.transient;
    for (uint32_t index = producer.first; index != kNone; index = slots_[index].next) ++count;
    require(producer.has_left || produced[id] == count, "producers agree");
  }
  std::vector<Extent> on_host;
  for (uint32_t index = 0; index < blocks_.size(); ++index) {
    const BlockEntry& entry = blocks_[index];
    require(counts[index] == entry.handles && (entry.live || !entry.handles), "blocks agree");
    if (!entry.live) continue;
    require(entry.handles || entry.suspect || keeper_.unpinned({index}).empty(),
            "no block is forgotten");
    ++blocks;
    if (allocator_.holds(entry.extent)) on_host.push_back(entry.extent);
  }
  require(blocks == block_pool_.in_use(), "blocks are counted");
  for (const uint32_t index : without_handle_.list())
    require(blocks_[index].live && !blocks_[index].handles, "blocks with no handle are listed");
  allocator_.recount(on_host);
}

}  // namespace bridge
