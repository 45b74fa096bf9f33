#include "store/cache_usage.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr size_t kUsesAtOnce = 8192, kVictimsAtOnce = 2048;

}  // namespace

uint64_t cached_bytes(const SlotContent& content) {
  uint64_t total = 0;
  for (const BufferEntry& buffer : content.buffers) total += block_bytes(buffer.size);
  return total;
}

void CacheUsage::add(uint32_t index, HandleId handle, uint64_t bytes) {
  Cache& cache = find_or_add(index);
  ++entries_, ++cache.entries;
  cache.versions += is_version(handle);
  used_bytes_ += bytes, cache.used_bytes += bytes;
  is_over_limit_ |= cache.used_bytes > cache.max_bytes;
  push_use(cache, handle, 0);
  cache.epochs.note_added(handle, cache.entries);
}

void CacheUsage::remove(uint32_t index, HandleId handle, uint64_t bytes) {
  CacheIndex(table_).remove(handle, table_.slot(handle).place.load());
  Cache& cache = find_or_add(index);
  --entries_, --cache.entries;
  cache.versions -= is_version(handle);
  used_bytes_ -= bytes, cache.used_bytes -= bytes;
  std::vector<Use>& uses = cache.uses;
  if (uses.size() <= 2 * cache.entries + 64) return;
  const auto is_stale = [&](const Use& use) { return !is_open(use.handle); };
  uses.erase(std::remove_if(uses.begin(), uses.end(), is_stale), uses.end());
  uses.shrink_to_fit();
  std::make_heap(uses.begin(), uses.end());
}

void CacheUsage::set_limit(uint32_t index, uint64_t max_bytes) {
  find_or_add(index).max_bytes = max_bytes;
  is_over_limit_ = true;
}

CacheUsage::Totals CacheUsage::totals(uint32_t index) const {
  const auto found = caches_.find(index);
  return found == caches_.end() ? Totals() : static_cast<const Totals&>(found->second);
}

bool CacheUsage::Slice::take_step() {
  ++steps;
  return steps < kUsesAtOnce && victims.size() < kVictimsAtOnce;
}

bool CacheUsage::is_held(HandleId handle) const {
  const auto content = table_.read(handle, false);
  const auto is_imported = [&](const BufferEntry& buffer) {
    return table_.in_range(buffer.block) && table_.is_imported(index_of(buffer.block), UINT32_MAX);
  };
  return content && std::any_of(content->buffers.begin(), content->buffers.end(), is_imported);
}

void CacheUsage::push_use(Cache& cache, HandleId handle, uint64_t hits) {
  cache.uses.push_back({table_.last_use(handle) & kTimeMask, hits % kHitCounts, handle});
  std::push_heap(cache.uses.begin(), cache.uses.end());
}

CacheUsage::Cache* CacheUsage::cache_with_oldest() {
  Cache* oldest = nullptr;
  for (auto& [index, cache] : caches_) {
    if (cache.uses.empty()) continue;
    if (!oldest || oldest->uses.front() < cache.uses.front()) oldest = &cache;
  }
  return oldest;
}

// Whether the top of the heap is the entry that was used longest ago. If not, it corrects that one.
bool CacheUsage::check_oldest(Cache& cache, const Slice& slice) {
  const Use top = cache.uses.front();
  const bool is_entry = is_open(top.handle) && !slice.chosen.count(top.handle);
  if (is_entry && table_.last_use(top.handle) <= top.time) return true;
  std::pop_heap(cache.uses.begin(), cache.uses.end());
  cache.uses.pop_back();
  if (!is_entry) return false;
  const uint64_t hits = table_.hits(top.handle);
  const uint64_t new_hits = (hits - top.hits) % kHitCounts;
  if (new_hits >= 2) cache.epochs.note_lap(top.time, cache.entries);
  push_use(cache, top.handle, hits);
  return false;
}

bool CacheUsage::choose_returned(Cache& cache, uint64_t rival_ns, bool spares_held, Slice& slice) {
  const auto must_stay = [&](HandleId handle) {
    return slice.chosen.count(handle) || (spares_held && is_held(handle));
  };
  const auto returned = cache.epochs.pop_returned(rival_ns, must_stay);
  if (!returned) return false;
  cache.epochs.note_evicted(returned->handle, returned->earlier_use_ns, cache.entries);
  choose(returned->handle, slice);
  return true;
}

void CacheUsage::choose_oldest(Cache& cache, Slice& slice) {
  const HandleId handle = cache.uses.front().handle;
  cache.epochs.note_evicted(handle, 0, cache.entries);
  choose(handle, slice);
}

// It stays in its heap, as a stale entry.
void CacheUsage::choose(HandleId handle, Slice& slice) {
  slice.victims.push_back(handle);
  slice.chosen.insert(handle);
  table_.cache(cache_of(table_.slot(handle).place.load())).evictions.fetch_add(1);
  if (const auto content = table_.read(handle, false)) slice.bytes += cached_bytes(*content);
}

std::vector<HandleId> CacheUsage::pop_over_limit() {
  Slice slice;
  is_over_limit_ = false;
  for (auto& [index, cache] : caches_) {
    if (cache.used_bytes <= cache.max_bytes) continue;
    const uint64_t enough_bytes = slice.bytes + cache.used_bytes - cache.max_bytes;
    while (slice.bytes < enough_bytes && !cache.uses.empty()) {
      is_over_limit_ = !slice.take_step();
      if (is_over_limit_) return slice.victims;
      if (!check_oldest(cache, slice)) continue;
      if (!choose_returned(cache, cache.uses.front().time, false, slice))
        choose_oldest(cache, slice);
    }
  }
  return slice.victims;
}

std::vector<HandleId> CacheUsage::pop_unused(uint64_t before_ns) {
  Slice slice;
  while (slice.take_step() && oldest_use() < before_ns) {
    Cache& oldest = *cache_with_oldest();
    if (check_oldest(oldest, slice)) choose(oldest.uses.front().handle, slice);
  }
  return slice.victims;
}

std::vector<HandleId> CacheUsage::pop_for_room(uint64_t bytes, uint64_t count, uint64_t before_ns) {
  Slice slice;
  while ((slice.bytes < bytes || slice.victims.size() < count) && slice.take_step()) {
    Cache* const oldest = cache_with_oldest();
    if (!oldest) break;
    if (!check_oldest(*oldest, slice)) continue;
    const uint64_t oldest_ns = oldest->uses.front().time;
    const auto gives_way = [&](auto& numbered) {
      return choose_returned(numbered.second, std::min(oldest_ns, before_ns), true, slice);
    };
    if (std::any_of(caches_.begin(), caches_.end(), gives_way)) continue;
    if (oldest_ns >= before_ns) break;
    choose_oldest(*oldest, slice);
  }
  return slice.victims;
}

uint64_t CacheUsage::oldest_use() const {
  uint64_t oldest = UINT64_MAX;
  for (const auto& [index, cache] : caches_) {
    if (!cache.uses.empty()) oldest = std::min<uint64_t>(oldest, cache.uses.front().time);
  }
  return oldest;
}

}  // namespace bridge
