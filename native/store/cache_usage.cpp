#include "store/cache_usage.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr size_t kUsesAtOnce = 8192, kVictimsAtOnce = 2048;

bool is_in_slice(size_t steps, const std::vector<HandleId>& victims) {
  return steps < kUsesAtOnce && victims.size() < kVictimsAtOnce;
}

}  // namespace

uint64_t cached_bytes(const SlotContent& content) {
  uint64_t total = 0;
  for (const BufferEntry& buffer : content.buffers) total += block_bytes(buffer.size);
  return total;
}

void CacheUsage::add(uint32_t index, HandleId handle, uint64_t bytes) {
  Cache& cache = caches_[index];
  ++entries_, ++cache.entries;
  cache.versions += is_version(handle);
  used_bytes_ += bytes, cache.used_bytes += bytes;
  is_over_limit_ |= cache.used_bytes > cache.max_bytes;
  cache.uses.push_back({table_.last_use(handle), handle});
  std::push_heap(cache.uses.begin(), cache.uses.end());
}

void CacheUsage::remove(uint32_t index, HandleId handle, uint64_t bytes) {
  CacheIndex(table_).remove(handle, table_.slot(handle).place.load());
  Cache& cache = caches_[index];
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
  caches_[index].max_bytes = max_bytes;
  is_over_limit_ = true;
}

CacheUsage::Totals CacheUsage::totals(uint32_t index) const {
  const auto found = caches_.find(index);
  return found == caches_.end() ? Totals() : static_cast<const Totals&>(found->second);
}

// Gives the bytes of the victim that it has added, or zero.
uint64_t CacheUsage::pop_oldest(Cache& cache, std::vector<HandleId>& victims) {
  std::vector<Use>& uses = cache.uses;
  std::pop_heap(uses.begin(), uses.end());
  const auto [time, handle] = uses.back();
  if (is_open(handle) && (uses.back().time = table_.last_use(handle)) > time)
    return std::push_heap(uses.begin(), uses.end()), 0;
  uses.pop_back();
  if (!is_open(handle)) return 0;
  victims.push_back(handle);
  table_.cache(cache_of(table_.slot(handle).place.load())).evictions.fetch_add(1);
  const auto content = table_.read(handle, false);
  return content ? cached_bytes(*content) : 0;
}

std::vector<HandleId> CacheUsage::pop_over_limit() {
  std::vector<HandleId> victims;
  size_t steps = 0;
  is_over_limit_ = false;
  for (auto& [index, cache] : caches_) {
    for (uint64_t used = cache.used_bytes; used > cache.max_bytes && !cache.uses.empty();) {
      is_over_limit_ = !is_in_slice(++steps, victims);
      if (is_over_limit_) return victims;
      used -= std::min(used, pop_oldest(cache, victims));
    }
  }
  return victims;
}

std::vector<HandleId> CacheUsage::pop_unused(uint64_t bytes, uint64_t count, uint64_t before_ns) {
  std::vector<HandleId> victims;
  size_t steps = 0;
  uint64_t freed = 0;
  while ((freed < bytes || victims.size() < count) && is_in_slice(++steps, victims)) {
    Cache* oldest = nullptr;
    for (auto& [index, cache] : caches_) {
      if (!cache.uses.empty() && (!oldest || oldest->uses.front() < cache.uses.front()))
        oldest = &cache;
    }
    if (!oldest || oldest->uses.front().time >= before_ns) break;
    freed += pop_oldest(*oldest, victims);
  }
  return victims;
}

uint64_t CacheUsage::oldest_use() const {
  uint64_t oldest = UINT64_MAX;
  for (const auto& [index, cache] : caches_) {
    if (!cache.uses.empty()) oldest = std::min(oldest, cache.uses.front().time);
  }
  return oldest;
}

}  // namespace bridge
