// What `HandleIndex` tells about the table. Nothing here changes it.
#include <algorithm>
#include <map>
#include <queue>

#include "store/handle_index.hpp"

namespace bridge {
namespace {

constexpr size_t kListedAtOnce = 2048;  // which takes a millisecond or two

// Keeps the largest few of the handles that it is given.
class Largest {
 public:
  explicit Largest(uint64_t limit) : limit_(limit) {}

  bool takes(uint64_t size) const { return kept_.size() < limit_ || size > kept_.top().first; }
  void add(uint64_t size, HandleId handle) {
    kept_.emplace(size, handle);
    if (kept_.size() > limit_) kept_.pop();
  }
  std::vector<Id> pop_all() {
    std::vector<Id> found(kept_.size());
    for (size_t at = found.size(); at--; kept_.pop()) found[at] = kept_.top().second;
    return found;
  }

 private:
  using Sized = std::pair<uint64_t, HandleId>;
  uint64_t limit_;
  std::priority_queue<Sized, std::vector<Sized>, std::greater<>> kept_;
};

}  // namespace

uint64_t HandleIndex::producer_of(HandleId handle) const {
  return table_.slot(handle).load().producer;
}

std::vector<Id> HandleIndex::handles_after(HandleId after, uint64_t limit) const {
  std::vector<Id> found;
  const auto add = [&](HandleId handle) {
    if (handle > after) found.push_back(handle);
    return found.size() < limit;
  };
  each_handle(add, index_of(after));
  return found;
}

std::pair<std::vector<Id>, uint32_t> HandleIndex::cached(uint32_t cache, uint32_t first,
                                                         bool with_versions) const {
  std::vector<Id> found;
  for (uint32_t index = first; index < slots_.size(); ++index) {
    if (found.size() == kListedAtOnce) return {found, index};
    if (!slots_[index].cached_bytes || slots_[index].cache != cache) continue;
    const HandleId handle = admin_.slot_at(index);
    if (with_versions || !version_of(table_.slot(handle).place.load())) found.push_back(handle);
  }
  return {found, 0};
}

std::vector<Id> HandleIndex::largest_cached(uint64_t limit) const {
  Largest largest(limit);
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const uint64_t size = slots_[index].cached_bytes;
    if (size && largest.takes(size)) largest.add(size, admin_.slot_at(index));
  }
  return largest.pop_all();
}

std::vector<Id> HandleIndex::cached_on_gpus() const {
  std::vector<Id> found;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const SlotEntry& entry = slots_[index];
    if (entry.cached_bytes && segment_of(blocks_[entry.block].extent.first))
      found.push_back(admin_.slot_at(index));
  }
  return found;
}

std::vector<Id> HandleIndex::transient(uint32_t first, size_t most) const {
  std::vector<Id> found;
  for (const uint32_t index : transient_.list(first, most)) found.push_back(admin_.slot_at(index));
  return found;
}

std::vector<Id> HandleIndex::pending_from(uint64_t producer) const {
  std::vector<Id> found;
  for (const uint32_t index : once_pending_.list()) {
    const HandleId handle = admin_.slot_at(index);
    const bool is_pending = status_of(table_.slot(handle).state.load()) == Status::kPending;
    if (is_pending && producer_of(handle) == producer) found.push_back(handle);
  }
  return found;
}

std::vector<Extent> HandleIndex::pinned_by(uint32_t area) const {
  std::vector<Extent> extents;
  for (const BlockId block : admin_.pinned_by(area)) {
    const Block& entry = table_.block(block);
    if (status_of(entry.state.load()) == Status::kOpen && !(entry.flags.load() & Block::kStaging) &&
        !blocks_[index_of(block)].spilled && !table_.area(area).lingering.load() &&
        table_.pins(area, index_of(block)).load() & Table::pin_bit(index_of(block))) {
      extents.push_back(blocks_[index_of(block)].extent);
    }
  }
  return extents;
}

std::vector<Extent> HandleIndex::all_pinned_by(uint32_t area) const {
  std::vector<Extent> extents;
  for (const BlockId block : admin_.pinned_by(area)) {
    const BlockEntry& entry = blocks_.at(index_of(block));
    if (entry.live && !entry.spilled) extents.push_back(entry.extent);
  }
  return extents;
}

std::vector<PinnedBlock> HandleIndex::pinned_blocks() const {
  std::map<uint32_t, std::vector<uint32_t>> holders;
  for (const uint32_t area : admin_.areas()) {
    for (const BlockId block : admin_.pinned_by(area)) {
      const BlockEntry& entry = blocks_.at(index_of(block));
      if (entry.live && !entry.handles && !entry.spilled) holders[index_of(block)].push_back(area);
    }
  }
  std::vector<PinnedBlock> found;
  for (auto& [index, areas] : holders) {
    const BlockEntry& entry = blocks_[index];
    const auto named = named_layouts_.find(index);
    found.push_back({entry.extent, std::move(areas), entry.since_ns, entry.last_handle,
                     named == named_layouts_.end() ? "" : named->second, entry.channel});
  }
  std::sort(found.begin(), found.end(),
            [](const auto& a, const auto& b) { return a.extent.second > b.extent.second; });
  return found;
}

std::vector<Id> HandleIndex::largest_handles(uint64_t limit) const {
  Largest largest(limit);
  each_handle([&](HandleId handle) {
    uint64_t size = 0;
    each_block(index_of(handle), [&](uint32_t block) { size += blocks_[block].extent.second; });
    if (largest.takes(size)) largest.add(size, handle);
    return true;
  });
  return largest.pop_all();
}

std::map<uint64_t, uint64_t> HandleIndex::handles_by_producer() const {
  std::map<uint64_t, uint64_t> counts;
  each_handle([&](HandleId handle) {
    ++counts[producer_of(handle)];
    return true;
  });
  return counts;
}

std::vector<std::tuple<uint64_t, uint32_t, uint64_t>> HandleIndex::bytes_by_producer() const {
  std::vector<std::pair<uint64_t, uint32_t>> uses;
  each_handle([&](HandleId handle) {
    const uint64_t producer = producer_of(handle);
    each_block(index_of(handle), [&](uint32_t block) {
      if (!blocks_[block].spilled) uses.emplace_back(producer, block);
    });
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

void HandleIndex::recount() const {
  std::vector<uint32_t> counts(blocks_.size());
  std::unordered_map<uint64_t, uint64_t> produced;
  uint64_t slots = 0, handles = 0, timed = 0, blocks = 0;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    const SlotEntry& entry = slots_[index];
    const Slot& slot = table_.slot(make_id(index, 0));
    const Status status = status_of(slot.state.load());
    slots += entry.use != Use::kFree;
    if (entry.use == Use::kSetAside) continue;
    if (entry.use != Use::kHandle) {
      require(status == (entry.use == Use::kFree ? Status::kFree : Status::kLent), "slots agree");
      continue;
    }
    require(status == Status::kOpen || status == Status::kPending, "handles are open");
    const auto buffers = table_.read(admin_.slot_at(index), false).value().buffers;
    size_t listed = 0;
    each_block(index, [&](uint32_t block) {
      require(index_of(buffers.at(listed++).block) == block, "handles name their blocks");
      ++counts[block];
    });
    require(listed == buffers.size(), "all of a handle's blocks are counted");
    ++produced[slot.load().producer], ++handles;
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
    require(entry.handles || entry.awaits_scan || admin_.unpinned({index}).empty(),
            "no block is forgotten");
    ++blocks;
    if (allocator_.holds(entry.extent) && !entry.spilled) on_host.push_back(entry.extent);
  }
  require(blocks == block_pool_.in_use(), "blocks are counted");
  for (const uint32_t index : without_handle_.list())
    require(blocks_[index].live && !blocks_[index].handles, "blocks with no handle are listed");
  allocator_.recount(on_host);
}

}  // namespace bridge
