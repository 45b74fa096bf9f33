// What each cache holds, and which of its entries was used longest ago. Use it from one thread.
#pragma once

#include <limits>
#include <map>

#include "table/cache_index.hpp"

namespace bridge {

class CacheUsage {
 public:
  struct Totals {
    uint64_t entries = 0, used_bytes = 0;
    uint64_t versions = 0;  // those of the `entries` that are not version zero
  };

  explicit CacheUsage(const Table& table) : table_(table) {}

  void add(uint32_t cache, HandleId handle, uint64_t bytes);
  void remove(uint32_t cache, HandleId handle, uint64_t bytes);

  void set_limit(uint32_t cache, uint64_t max_bytes);
  void set_ttl(uint32_t cache, double ttl_s) { caches_[cache].ttl_s = ttl_s; }
  double ttl_s(uint32_t cache) const { return caches_.at(cache).ttl_s; }
  uint64_t entries() const { return entries_; }
  uint64_t used_bytes() const { return used_bytes_; }
  Totals totals(uint32_t cache) const;
  bool is_over_limit() const { return is_over_limit_; }

  // These two give a slice of the entries that the caller must now close. It may be empty while the
  // order is brought up to date.
  std::vector<HandleId> pop_over_limit();
  // The oldest of all, to that many bytes and entries, of those last used before that time.
  std::vector<HandleId> pop_unused(uint64_t bytes, uint64_t count, uint64_t before_ns);
  uint64_t oldest_use() const;  // no entry was last used before this

 private:
  struct Use {
    uint64_t time;
    HandleId handle;
    bool operator<(const Use& other) const { return time > other.time; }
  };
  struct Cache : Totals {
    uint64_t max_bytes = UINT64_MAX;
    double ttl_s = std::numeric_limits<double>::infinity();
    std::vector<Use> uses;  // a heap, with stale entries and with times that are out of date
  };

  bool is_open(HandleId handle) const { return is_live(table_.slot(handle).state.load(), handle); }
  bool is_version(HandleId handle) const { return version_of(table_.slot(handle).place.load()); }
  uint64_t pop_oldest(Cache& cache, std::vector<HandleId>& victims);

  const Table& table_;
  std::map<uint32_t, Cache> caches_;
  uint64_t entries_ = 0, used_bytes_ = 0;
  bool is_over_limit_ = false;
};

// What a handle counts for in its cache.
uint64_t cached_bytes(const SlotContent& content);

}  // namespace bridge
