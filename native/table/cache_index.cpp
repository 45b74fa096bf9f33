#include "table/cache_index.hpp"

#include <algorithm>

namespace bridge {
namespace {

// A cell is a slot's index (24 bits), the low bits of its generation (20) and a tag from the hash
// (20). The other 20 bits of the hash choose the buckets.
constexpr uint64_t kTagMask = (uint64_t{1} << 20) - 1;

constexpr uint64_t tag_of(uint64_t place) { return (place >> 20 & kTagMask) | 1; }

constexpr uint64_t cache_cell(HandleId handle, uint64_t place) {
  return make_id(index_of(handle), handle << 20) | tag_of(place);
}

}  // namespace

uint64_t CacheIndex::levels_for(uint64_t entries) {
  uint64_t levels = 1;
  while (first_cell(levels) < 2 * entries) ++levels;
  return levels;
}

// FNV-1a, since every build must agree, and then a mix that spreads its low bits.
uint64_t CacheIndex::place_for(uint32_t cache, std::string_view key) {
  uint64_t hash = 0xcbf29ce484222325 + (uint64_t{cache} << 32);
  for (const char byte : key) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return cached_place(cache, (hash ^ hash >> 32) * 0x9e3779b97f4a7c15 >> 24);
}

template <typename Visit>
Atomic* CacheIndex::each_cell(uint64_t place, uint64_t levels, Visit visit) const {
  levels = std::min(levels, levels_for(table_.geometry().entries));
  for (uint64_t level = 0; level < levels; ++level) {
    const uint64_t start = (place & kTagMask) * kBucketCells % (kFirstCells << 2 * level);
    Atomic* const bucket = table_.cache_cells() + first_cell(level) + start;
    for (Atomic* cell = bucket; cell != bucket + kBucketCells; ++cell) {
      if (visit(*cell, level)) return cell;
    }
  }
  return nullptr;
}

Atomic* CacheIndex::cell_of(HandleId handle, uint64_t place) const {
  return each_cell(place, table_.levels_used().load(), [&](Atomic& cell, uint64_t) {
    return cell.load() == cache_cell(handle, place);
  });
}

HandleId CacheIndex::handle_in(uint64_t cell) const {
  if (!table_.in_range(cell)) return 0;
  const uint64_t state = table_.slot(cell).state.load();
  const HandleId handle = make_id(index_of(cell), state);
  return is_live(state, handle) && (cache_cell(handle, 0) ^ cell) <= kTagMask ? handle : 0;
}

CacheIndex::Match CacheIndex::match(uint64_t place, std::string_view key, size_t skipped) const {
  HandleId handle = 0;
  const auto has_key = [&](uint64_t cell) {
    if (!(handle = handle_in(cell)) || table_.slot(handle).place.load() != place) return false;
    const auto content = table_.read(handle);
    std::atomic_thread_fence(std::memory_order_acquire);
    return content && content->descriptor.key == key && handle_in(cell) == handle;
  };
  Atomic* const found = each_cell(place, table_.levels_used().load(), [&](Atomic& cell, uint64_t) {
    // If its handle has just closed, the cell may have that key's next one.
    for (uint64_t tried = 0, seen;
         ((seen = cell.load()) & kTagMask) == tag_of(place) && seen != tried; tried = seen) {
      if (has_key(seen)) return skipped-- == 0;
    }
    return false;
  });
  return {found, found ? handle : 0};
}

HandleId CacheIndex::find(uint64_t place, std::string_view key) const {
  return match(place, key).handle;
}

bool CacheIndex::add(HandleId handle, uint64_t place) const {
  return each_cell(place, UINT64_MAX, [&](Atomic& cell, uint64_t level) {
    uint64_t empty = 0;
    if (cell.load()) return false;
    for (uint64_t used = table_.levels_used().load(); used <= level;)
      if (table_.levels_used().compare_exchange_weak(used, level + 1)) break;
    return cell.compare_exchange_strong(empty, cache_cell(handle, place));
  });
}

std::vector<HandleId> CacheIndex::insert(HandleId handle, uint64_t place,
                                         std::string_view key) const {
  HandleId displaced = 0;
  while (true) {
    const auto [cell, old] = match(place, key);
    if (old == handle || (!cell && add(handle, place))) break;
    if (cell && yields(handle)) return {handle};
    if (!cell) {  // all of its buckets are full, which hardly ever happens
      Atomic& first = *each_cell(place, 1, [](Atomic&, uint64_t) { return true; });
      displaced = handle_in(first.exchange(cache_cell(handle, place)));
      break;
    }
    uint64_t expected = cache_cell(old, place);
    if (!cell->compare_exchange_strong(expected, cache_cell(handle, place))) continue;
    displaced = old;
    break;
  }
  table_.touch(handle);
  // The worker clears the cell of a handle that closes, but may have looked too early.
  if (!handle_in(cache_cell(handle, place))) remove(handle, place);
  std::vector<HandleId> removed = remove_duplicates(place, key);
  if (displaced) removed.push_back(displaced);
  return removed;
}

std::vector<HandleId> CacheIndex::remove_duplicates(uint64_t place, std::string_view key) const {
  std::vector<HandleId> removed;
  for (Match later; (later = match(place, key, 1)).cell;) {
    const Match first = match(place, key);
    if (!first.cell || first.cell >= later.cell) continue;  // the cells have changed meanwhile
    const Match& loser = yields(first.handle) && !yields(later.handle) ? first : later;
    uint64_t expected = cache_cell(loser.handle, place);
    if (loser.cell->compare_exchange_strong(expected, 0)) removed.push_back(loser.handle);
  }
  return removed;
}

std::vector<HandleId> CacheIndex::erase(uint64_t place, std::string_view key, size_t kept) const {
  std::vector<HandleId> removed;
  for (Match found; (found = match(place, key, kept)).cell;) {
    uint64_t expected = cache_cell(found.handle, place);
    if (found.cell->compare_exchange_strong(expected, 0)) removed.push_back(found.handle);
  }
  return removed;
}

void CacheIndex::remove(HandleId handle, uint64_t place) const {
  uint64_t expected = cache_cell(handle, place);
  if (Atomic* const cell = cell_of(handle, place)) cell->compare_exchange_strong(expected, 0);
}

}  // namespace bridge
