// A process's steps on caches. Thread-safe, and none of them needs the worker.
#pragma once

#include "table/cache_index.hpp"

namespace bridge {

class Attachment;

class CacheOps {
 public:
  explicit CacheOps(Attachment& attachment);

  // Zero if there is no such entry. A use counts as a hit or a miss, and keeps the entry for
  // longer.
  HandleId find(uint32_t cache, std::string_view key, bool is_use) const;
  // Each version of that key, and its handle. The entry is version zero.
  std::vector<std::pair<uint32_t, HandleId>> versions(uint32_t cache, std::string_view key) const;
  void count_use(uint32_t cache, HandleId handle) const;  // with no handle, as a miss
  // Takes a handle that was sealed for a cache, and does nothing to any other or a second time.
  void insert(HandleId handle);
  // Its other versions go too. False if there was no such entry.
  bool erase(uint32_t cache, std::string_view key);

 private:
  uint32_t most_versions(uint32_t cache) const {
    return table_.cache(cache).has_versions.load() ? kMaxVersions : 1;
  }

  Attachment& attachment_;
  const Table& table_;
  CacheIndex index_;
};

}  // namespace bridge
