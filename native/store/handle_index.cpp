#include "store/handle_index.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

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
  peak_ = std::max(peak_, in_use() + 1);
  if (returned_.empty()) return fresh_++;
  const uint32_t index = returned_.back();
  returned_.pop_back();
  return index;
}

void IndexPool::rebuild(uint32_t size, const std::function<bool(uint32_t)>& is_in_use) {
  fresh_ = size;
  returned_ = std::vector<uint32_t>();
  for (uint32_t index = size; index-- > 0;) {
    if (!is_in_use(index)) returned_.push_back(index);
  }
}

HandleIndex::HandleIndex(TableAdmin& admin, Allocator& allocator, double orphan_ttl_s)
    : admin_(admin),
      table_(admin.table()),
      allocator_(allocator),
      orphan_ttl_s_(orphan_ttl_s),
      slot_pool_(table_.geometry().entries, "handles"),
      block_pool_(table_.geometry().entries, "blocks"),
      area_pool_(table_.geometry().areas, "attached clients") {}

// Clients

uint32_t HandleIndex::open_area() {
  const uint32_t area = area_pool_.take();
  admin_.open_area(area);
  return area;
}

void HandleIndex::close_area(uint32_t area, double now) {
  std::vector<Id> lent;
  for (const uint32_t index : lent_.list()) {
    if (slots_[index].area == area) lent.push_back(admin_.slot_at(index));
  }
  for (const SlotId slot : lent) reconcile(slot, now);
  for (const SlotId slot : lent) revoke_slot(slot);
  reconcile(table_.area(area).closing.load(), now);
  if (table_.area(area).signals.load() & ClientArea::kUnreportedClose ||
      EventRing(table_, area).used())
    unchecked_ = static_cast<uint32_t>(slots_.size());
  for (const uint32_t index : without_handle_.list()) {
    const uint64_t state = table_.block(make_id(index, 0)).state.load();
    if (state == make_state(state, Status::kLent, area)) revoke_block(make_id(index, state));
  }
  for (const BlockId block : admin_.pinned_by(area)) {
    // Its streams may still be running, so the block must go through the worker's grace period.
    if (segment_of(blocks_[index_of(block)].extent.first)) table_.block(block).forbid_renewal();
  }
  admin_.close_area(area);
  area_pool_.give(area);
  check_slots(now);
  scan_all_later();
}

bool HandleIndex::has_producer(uint64_t producer) const {
  const auto found = produced_.find(producer);
  return found != produced_.end() && !found->second.has_left;
}

bool HandleIndex::disconnect_producer(uint64_t producer) {
  if (!has_producer(producer)) return false;
  Producer& entry = produced_.at(producer);
  entry.has_left = true;
  return entry.transient;
}

bool HandleIndex::leaves_orphans(uint64_t producer) const {
  const auto found = produced_.find(producer);
  return found != produced_.end() && found->second.first != kNone;
}

void HandleIndex::remove_producer(uint64_t producer, double now) {
  const auto found = produced_.find(producer);
  if (found == produced_.end() || std::exchange(found->second.is_removed, true)) return;
  found->second.has_left = true;
  departed_.emplace_back(producer, now + orphan_ttl_s_);
  make_orphans();
}

void HandleIndex::make_orphans() {
  for (size_t count = 0; count < kSlotsAtOnce && !departed_.empty(); ++count) {
    const auto [id, due] = departed_.front();
    Producer& producer = produced_.at(id);
    if (const uint32_t index = producer.first; index != kNone && slots_[index].listed) {
      unlist(index, producer);
      set_deadline(admin_.slot_at(index), due, true);
    } else {
      produced_.erase(id);
      departed_.pop_front();
    }
  }
}

void HandleIndex::unlist(uint32_t index, Producer& producer) {
  SlotEntry& entry = slots_[index];
  if (entry.previous != kNone) slots_[entry.previous].next = entry.next;
  if (entry.next != kNone) slots_[entry.next].previous = entry.previous;
  if (producer.first == index) producer.first = entry.next;
  entry.listed = false;
}

// Lending

void HandleIndex::set_use(uint32_t index, Use use) {
  slots_[index].use = use;
  lent_.set(index, use == Use::kLent);
}

void HandleIndex::record_lent(uint32_t index, uint32_t area) {
  slots_[index] = {};
  slots_[index].area = static_cast<uint16_t>(area);
  set_use(index, Use::kLent);
}

std::vector<Id> HandleIndex::lend_slots(uint32_t area, uint64_t count) {
  slot_pool_.require(count);
  std::vector<Id> lent;
  while (lent.size() < count) {
    const uint32_t index = slot_pool_.take();
    if (index >= slots_.size()) slots_.resize(index + 1);
    record_lent(index, area);
    lent.push_back(admin_.lend_slot(index, area));
  }
  return lent;
}

void HandleIndex::revoke_slot(SlotId slot) {
  const uint32_t index = index_of(slot);
  if (index < slots_.size() && slots_[index].use == Use::kLent && admin_.slot_at(index) == slot)
    free_slot(slot);
}

Id HandleIndex::lend_block(uint32_t area, Extent extent, bool cold) {
  const uint32_t index = block_pool_.take();
  if (index >= blocks_.size()) blocks_.resize(index + 1);
  blocks_[index] = {extent, 0, true, false, cold};
  blocks_[index].since_ns = now_ns();
  without_handle_.set(index, true);
  return admin_.lend_block(index, area, extent.first, extent.second, cold);
}

void HandleIndex::revoke_block(BlockId block) {
  if (index_of(block) >= blocks_.size()) return;
  const BlockEntry& entry = blocks_[index_of(block)];
  if (admin_.revoke_block(block) && entry.cold) allocator_.forget_warmth(entry.extent);
  scan_later(index_of(block));
}

HandleId HandleIndex::seal(const std::vector<BufferEntry>& buffers, const Descriptor& descriptor,
                           double now) {
  const auto slots = lend_slots(admin_.areas().at(0), slots_for(buffers.size(), descriptor.size()));
  const HandleId handle = slots[0];
  table_.write(slots.data(), 0, -1, buffers.data(), buffers.size(), descriptor);
  Slot& slot = table_.slot(handle);
  slot.place.store(unplaced(handle)), slot.call.store(unplaced(handle));
  slot.state.store(make_state(handle, Status::kOpen));
  reconcile(handle, now);
  return handle;
}

void HandleIndex::shrink(BlockId block, double now) {
  if (index_of(block) >= blocks_.size()) return;
  BlockEntry& entry = blocks_[index_of(block)];
  auto& [offset, size] = entry.extent;
  const uint64_t needed = block_bytes(table_.block(block).size.load());
  if (!entry.live || needed >= size) return;
  const Extent tail{offset + needed, size - needed};
  if (entry.cold) allocator_.forget_warmth(tail);
  allocator_.free(tail, now);
  size = needed;
}

// Following the table

void HandleIndex::reconcile(HandleId handle, double now) {
  const uint32_t index = index_of(handle);
  if (index >= slots_.size() || !admin_.is_sealed(handle)) return;
  const Use use = slots_[index].use;
  if (use != Use::kLent && use != Use::kHandle) return;
  const auto sealed = admin_.inspect(handle, false);
  if (!sealed || !is_sound(*sealed)) return set_aside(handle);
  if (use == Use::kLent) adopt(handle, sealed->content, now);
  if (sealed->status == Status::kPending) once_pending_.set(index, true);
  if (sealed->status == Status::kClosed) retire(handle, sealed->content);
}

void HandleIndex::evict_silently(const std::vector<Id>& handles, double now) {
  for (const HandleId handle : handles) {
    uint64_t open = make_state(handle, Status::kOpen);
    const uint64_t closed = closed_state(handle, Ending::kEvicted, true);
    table_.slot(handle).state.compare_exchange_strong(open, closed);
    reconcile(handle, now);
  }
}

void HandleIndex::set_cache_ttl(uint32_t cache, double ttl_s, double now) {
  caches.set_ttl(cache, ttl_s);
  if (!caches.totals(cache).entries) return;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    if (slots_[index].cached_bytes && slots_[index].cache == cache)
      set_deadline(admin_.slot_at(index), now + ttl_s, false);
  }
}

void HandleIndex::touch_held() {
  for (const uint32_t area : admin_.areas()) {
    for (const BlockId block : admin_.pinned_by(area)) {
      const HandleId handle = blocks_.at(index_of(block)).last_handle;
      if (handle && is_settled(table_.slot(handle).call.load())) table_.touch(handle);
    }
  }
}

bool HandleIndex::is_sound(const Sealed& sealed) const {
  const auto is_in_block = [&](const BufferEntry& buffer) {
    const uint32_t index = index_of(buffer.block);
    return index < blocks_.size() && blocks_[index].live &&
           buffer.fits(blocks_[index].extent.second);
  };
  const auto is_spare = [&](SlotId slot) {
    return index_of(slot) < slots_.size() &&
           table_.slot(slot).state.load() ==
               make_state(slot, Status::kLent, slots_[index_of(slot)].area);
  };
  const auto& extensions = sealed.content.extensions;
  const auto& buffers = sealed.content.buffers;
  return sealed.status <= Status::kPending &&
         std::all_of(buffers.begin(), buffers.end(), is_in_block) &&
         std::all_of(extensions.begin(), extensions.end(), is_spare);
}

void HandleIndex::set_aside(HandleId handle) {
  if (slots_.at(index_of(handle)).use == Use::kSetAside) return;
  table_.slot(handle).state.store(closed_state(handle, Ending::kDamaged, true));
  if (slots_.at(index_of(handle)).use == Use::kHandle) forget(handle);
  slots_[index_of(handle)] = {};
  set_use(index_of(handle), Use::kSetAside);
  set_aside_.push_back(handle);
}

void HandleIndex::adopt(HandleId handle, const SlotContent& content, double now) {
  const uint32_t index = index_of(handle);
  SlotEntry& entry = slots_[index];
  entry.block = index_of(content.buffers[0].block);
  for (size_t i = 1; i < content.buffers.size(); ++i)
    further_blocks_[index].push_back(index_of(content.buffers[i].block));
  bool is_lost = false;
  each_block(index, [&](uint32_t block) {
    ++blocks_[block].handles;
    blocks_[block].last_handle = handle;
    without_handle_.set(block, false);
    is_lost = is_lost || lost_[segment_of(blocks_[block].extent.first) % kSegments];
  });
  for (const SlotId slot : content.extensions) set_use(index_of(slot), Use::kExtension);
  set_use(index, Use::kHandle);
  entry.transient = table_.slot(handle).place.load() != 0;
  transient_.set(index, entry.transient);
  ++handles_;
  if (const uint64_t place = table_.slot(handle).place.load(); is_cached(place)) {
    entry.cache = cache_of(place) & 0xffff;
    entry.cached_bytes = cached_bytes(content) & 0xffffffffffff;
    caches.add(entry.cache, handle, entry.cached_bytes);
  }
  if (const uint64_t bits = table_.slot(handle).due.load()) {
    double due;
    std::memcpy(&due, &bits, sizeof due);
    set_deadline(handle, std::abs(due), due < 0);
  }
  if (is_lost) set_deadline(handle, now, false);
  if (content.ttl_s >= 0) set_deadline(handle, now + content.ttl_s, false);
  if (entry.cached_bytes) set_deadline(handle, now + caches.ttl_s(entry.cache), false);
  entry.has_ttl = content.ttl_s >= 0;
  const auto found = produced_.find(content.producer);
  if (found == produced_.end() || found->second.is_removed)
    return set_deadline(handle, now + orphan_ttl_s_, true);
  Producer& producer = found->second;
  if (entry.transient) return void(++producer.transient);
  entry.listed = true;
  entry.next = std::exchange(producer.first, index);
  if (entry.next != kNone) slots_[entry.next].previous = index;
}

void HandleIndex::retire(HandleId handle, const SlotContent& content) {
  table_.endings().record(handle, ending_in(table_.slot(handle).state.load()));
  remember_in_blocks(handle);
  forget(handle);
  free_slot(handle);
  for (const SlotId slot : content.extensions) free_slot(slot);
}

void HandleIndex::remember_in_blocks(HandleId handle) {
  const bool is_named = kind_of(table_.slot(handle).place.load()) == Placed::kNamed;
  const auto named = is_named ? table_.read(handle) : std::nullopt;
  const uint64_t now = now_ns();
  each_block(index_of(handle), [&](uint32_t index) {
    BlockEntry& block = blocks_[index];
    if (block.handles > 1) return;
    block.since_ns = now, block.last_handle = handle, block.channel = admin_.channel_of(handle);
    if (named) named_layouts_[index] = named->descriptor.layout;
  });
}

// Takes a handle out of every index.
void HandleIndex::forget(HandleId handle) {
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
  if (entry.cached_bytes) caches.remove(entry.cache, handle, entry.cached_bytes);
  each_block(index, [&](uint32_t block) {
    without_handle_.set(block, --blocks_[block].handles == 0);
    scan_later(block);
  });
  further_blocks_.erase(index);
  slots_[index].due = kNever;
  if (entry.due != kNever && deadlines_.size() > 2 * --with_deadline_ + 64) {
    const auto stale = [&](const auto& deadline) { return !is_current(deadline); };
    deadlines_.erase(std::remove_if(deadlines_.begin(), deadlines_.end(), stale), deadlines_.end());
    std::make_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
  }
}

void HandleIndex::free_slot(SlotId slot) {
  admin_.free_slot(slot);
  slots_[index_of(slot)] = {};
  set_use(index_of(slot), Use::kFree);
  slot_pool_.give(index_of(slot));
}

// By index alone: an import that lost a race pins and releases a block under an old id.
void HandleIndex::scan_later(uint32_t index) {
  if (index >= blocks_.size()) return;
  BlockEntry& entry = blocks_[index];
  if (entry.live && !entry.handles && !std::exchange(entry.awaits_scan, true))
    to_scan_.push_back(index);
}

void HandleIndex::scan_all_later() {
  for (const uint32_t index : without_handle_.list()) scan_later(index);
}

void HandleIndex::rescan(double now) {
  for (const uint32_t area : admin_.areas()) reconcile(table_.area(area).closing.load(), now);
  if (to_scan_.empty()) scan_all_later();  // or else the last round is still under way
}

void HandleIndex::check_slots(double now) {
  for (size_t count = 0; count < kSlotsAtOnce && unchecked_; ++count) {
    if (slots_[--unchecked_].use == Use::kFree) continue;  // its page may have been given back
    const SlotId slot = admin_.slot_at(unchecked_);
    if (status_of(table_.slot(slot).state.load()) == Status::kClosed) reconcile(slot, now);
  }
}

Drained HandleIndex::drain(double now, bool to_publish) {
  Drained drained = admin_.drain(to_publish);
  for (const ClientEvent& event : drained.events) {
    if (event.head.type != EventType::kImported) reconcile(event.head.id, now);
  }
  for (const BlockId block : drained.released) scan_later(index_of(block));
  if (drained.rescan) scan_all_later();
  if (drained.unreported_close) unchecked_ = static_cast<uint32_t>(slots_.size());
  check_slots(now);
  make_orphans();
  return drained;
}

bool HandleIndex::scan() {
  std::vector<uint32_t> unheld;
  for (size_t count = 0; count < kBlocksAtOnce && !to_scan_.empty(); ++count) {
    const uint32_t index = to_scan_.front();
    to_scan_.pop_front();
    BlockEntry& entry = blocks_[index];
    entry.awaits_scan = false;
    if (entry.live && !entry.handles) unheld.push_back(index);
  }
  candidates_ = admin_.unpinned(std::move(unheld));
  return !candidates_.empty();
}

std::vector<Extent> HandleIndex::reclaim(double now) {
  std::vector<Extent> freed;
  for (const auto& [index, state] : std::exchange(candidates_, {})) {
    BlockEntry& entry = blocks_[index];
    if (entry.handles || entry.awaits_scan) continue;
    if (!admin_.free_block(index, state)) continue;  // renewed, so a release will be reported
    drop_copy(index);
    if (entry.spilled) {
      spilled_bytes_ -= entry.extent.second;
    } else if (allocator_.holds(entry.extent)) {
      allocator_.free(entry.extent, now);
    }
    freed.push_back(entry.extent);
    entry = {};
    if (!named_layouts_.empty()) named_layouts_.erase(index);
    without_handle_.set(index, false);
    block_pool_.give(index);
  }
  return freed;
}

void HandleIndex::drop_copy(uint32_t index) {
  Block& block = table_.block(make_id(index, 0));
  if (!block.file.load()) return;
  const Extent extent{block.position.load(), blocks_[index].extent.second};
  dropped_copies_.emplace_back(block.file.exchange(0), extent);
}

// Deadlines

void HandleIndex::set_deadline(HandleId handle, double when, bool orphaned) {
  SlotEntry& entry = slots_[index_of(handle)];
  // A corrupt deadline may be NaN.
  if (!(when < entry.due) || (orphaned && (entry.transient || entry.has_ttl))) return;
  with_deadline_ += entry.due == kNever;
  entry.due = when;
  entry.orphaned = orphaned;
  const double due = orphaned ? -when : when;
  uint64_t bits;
  std::memcpy(&bits, &due, sizeof bits);
  table_.slot(handle).due.store(bits, std::memory_order_relaxed);
  deadlines_.emplace_back(when, handle);
  std::push_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
}

bool HandleIndex::is_current(const std::pair<double, Id>& deadline) const {
  const uint32_t index = index_of(deadline.second);
  return index < slots_.size() && slots_[index].due == deadline.first &&
         admin_.slot_at(index) == deadline.second;
}

std::vector<std::pair<Id, std::string>> HandleIndex::pop_due(double now) {
  std::vector<std::pair<Id, std::string>> due;
  for (size_t count = 0; count < kDueAtOnce && next_due() <= now; ++count) {
    std::pop_heap(deadlines_.begin(), deadlines_.end(), std::greater<>());
    const HandleId handle = deadlines_.back().second;
    if (is_current(deadlines_.back())) {
      const SlotEntry& entry = slots_[index_of(handle)];
      const bool lost = lost_[segment_of(blocks_[entry.block].extent.first)];
      due.emplace_back(handle, lost ? "lost" : entry.orphaned ? "orphaned" : "expired");
    }
    deadlines_.pop_back();
  }
  return due;
}

}  // namespace bridge
