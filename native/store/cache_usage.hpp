// What each cache holds, and which of its entries should go first. Use it from one thread.
#pragma once

#include <limits>
#include <map>
#include <unordered_set>

#include "store/epochs.hpp"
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
  void set_ttl(uint32_t cache, double ttl_s) { find_or_add(cache).ttl_s = ttl_s; }
  double ttl_s(uint32_t cache) const { return caches_.at(cache).ttl_s; }
  uint64_t entries() const { return entries_; }
  uint64_t used_bytes() const { return used_bytes_; }
  Totals totals(uint32_t cache) const;
  bool is_over_limit() const { return is_over_limit_; }

  // These three give a slice of the entries that the caller must now close. It may be empty while
  // the order is brought up to date.
  std::vector<HandleId> pop_over_limit();
  // Those that were last used before that time.
  std::vector<HandleId> pop_unused(uint64_t before_ns);
  // Of all the caches, to that many bytes and entries. What has been used since `before_ns` stays,
  // unless its cache is read in epochs and no process holds it.
  std::vector<HandleId> pop_for_room(uint64_t bytes, uint64_t count, uint64_t before_ns);
  uint64_t oldest_use() const;  // no entry was last used before this

 private:
  struct Use {
    uint64_t time : 61;
    uint64_t hits : 3;
    HandleId handle;
    bool operator<(const Use& other) const { return time > other.time; }
  };
  struct Cache : Totals {
    explicit Cache(const Table& table) : epochs(table) {}

    uint64_t max_bytes = UINT64_MAX;
    double ttl_s = std::numeric_limits<double>::infinity();
    std::vector<Use> uses;  // a heap, with stale entries and with times that are out of date
    Epochs epochs;
  };
  struct Slice {
    std::vector<HandleId> victims;
    std::unordered_set<HandleId> chosen;  // the same ones
    uint64_t bytes = 0;
    size_t steps = 0;

    bool take_step();  // false once it is long enough
  };

  Cache& find_or_add(uint32_t cache) { return caches_.try_emplace(cache, table_).first->second; }
  bool is_open(HandleId handle) const { return is_live(table_.slot(handle).state.load(), handle); }
  bool is_version(HandleId handle) const { return version_of(table_.slot(handle).place.load()); }
  bool is_held(HandleId handle) const;
  void push_use(Cache& cache, HandleId handle, uint64_t hits);
  Cache* cache_with_oldest();
  bool check_oldest(Cache& cache, const Slice& slice);
  bool choose_returned(Cache& cache, uint64_t rival_ns, bool spares_held, Slice& slice);
  void choose_oldest(Cache& cache, Slice& slice);
  void choose(HandleId handle, Slice& slice);

  const Table& table_;
  std::map<uint32_t, Cache> caches_;
  uint64_t entries_ = 0, used_bytes_ = 0;
  bool is_over_limit_ = false;
};

// What a handle counts for in its cache.
uint64_t cached_bytes(const SlotContent& content);

}  // namespace bridge
