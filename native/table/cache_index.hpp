// Finds the entries of all caches by their keys. Any process may read and change it.
//
// It is a hash table in levels, each four times the size of the one before, so that a few keys
// touch only a few pages. A key has one bucket in each level, and takes the first empty cell of
// those. A cell names a handle, whose slot has the key itself. Each change is one compare-and-swap
// of a cell. Two processes may add one key at once. The first of its cells whose entry does not
// yield is then the one that counts, and each of them removes any other.
#pragma once

#include <string_view>

#include "table/table.hpp"

namespace bridge {

class CacheIndex {
 public:
  explicit CacheIndex(const Table& table) : table_(table) {}

  static uint64_t cells_for(uint64_t entries) { return first_cell(levels_for(entries)); }
  static uint64_t place_for(uint32_t cache, std::string_view key);

  HandleId find(uint64_t place, std::string_view key) const;  // zero if there is none

  // These two give the handles that they have taken out, which the caller must close.
  std::vector<HandleId> insert(HandleId handle, uint64_t place, std::string_view key) const;
  std::vector<HandleId> erase(uint64_t place, std::string_view key, size_t kept = 0) const;

  bool has(HandleId handle, uint64_t place) const { return cell_of(handle, place); }
  void remove(HandleId handle, uint64_t place) const;

 private:
  static constexpr uint64_t kFirstCells = 4096, kBucketCells = 16;
  static constexpr uint64_t first_cell(uint64_t level) {
    return kFirstCells * ((uint64_t{1} << 2 * level) - 1) / 3;
  }
  static uint64_t levels_for(uint64_t entries);

  struct Match {
    Atomic* cell = nullptr;
    HandleId handle = 0;
  };

  // Until `visit` gives true. Gives that cell, or null.
  template <typename Visit>
  Atomic* each_cell(uint64_t place, uint64_t levels, Visit visit) const;
  Atomic* cell_of(HandleId handle, uint64_t place) const;
  HandleId handle_in(uint64_t cell) const;
  Match match(uint64_t place, std::string_view key, size_t skipped = 0) const;
  bool yields(HandleId handle) const { return table_.slot(handle).call.load() & kYields; }
  std::vector<HandleId> remove_duplicates(uint64_t place, std::string_view key) const;
  bool add(HandleId handle, uint64_t place) const;

  const Table& table_;
};

}  // namespace bridge
