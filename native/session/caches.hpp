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
  // Takes a handle that was sealed for a cache, and does nothing to any other or a second time.
  void insert(HandleId handle);
  bool erase(uint32_t cache, std::string_view key);  // false if there was no such entry

 private:
  Attachment& attachment_;
  const Table& table_;
  CacheIndex index_;
};

}  // namespace bridge
