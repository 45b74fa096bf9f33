#include "store/allocator.hpp"

#include <algorithm>
#include <stdexcept>

#include "table/table.hpp"

namespace bridge {
namespace {

constexpr int kCandidates = 8;  // how many fitting extents are looked at in search of a warm one

uint64_t alignment(uint64_t size) {
  return size >= kPageAlignedFrom ? page_size() : kBlockAlignment;
}

template <typename Visit>
void each_chunk(Extent extent, Visit visit) {
  const uint64_t last = (extent.first + extent.second - 1) >> kChunkBits;
  for (uint64_t chunk = extent.first >> kChunkBits; chunk <= last; ++chunk) visit(chunk);
}

}  // namespace

void require(bool condition, const char* invariant) {
  if (!condition) throw std::logic_error(invariant);
}

Allocator::Allocator(uint64_t capacity, uint64_t range)
    : capacity_bytes(capacity),
      size_bytes(block_bytes(capacity)),
      range_bytes(block_bytes(std::max(capacity, range))) {
  insert(0, range_bytes);
}

uint64_t Allocator::largest_free() const {
  return by_size_.empty() ? 0 : std::min(by_size_.rbegin()->first, size_bytes - used_);
}

uint64_t Allocator::end_of_use() const {
  if (size_at_.empty()) return range_bytes;
  const auto [offset, size] = *size_at_.rbegin();
  return offset + size == range_bytes ? offset : range_bytes;
}

std::optional<Extent> Allocator::find(uint64_t bytes) const {
  if (bytes > size_bytes || used_ + block_bytes(bytes) > size_bytes) return std::nullopt;
  const uint64_t size = block_bytes(bytes);
  std::optional<Extent> best;
  int looked = 0;
  for (auto at = by_size_.lower_bound({size, 0}); at != by_size_.end() && looked < kCandidates;
       ++at) {
    const auto [room, start] = *at;
    const uint64_t offset = round_up(start, alignment(size));
    if (offset + size > start + room) continue;
    if (resident_.count((offset + size / 2) >> kChunkBits)) return Extent{offset, size};
    if (!looked++) best = {offset, size};
  }
  return best;
}

uint64_t Allocator::cold_bytes(Extent block) const {
  uint64_t chunks = 0;
  each_chunk(block, [&](uint64_t chunk) { chunks += !resident_.count(chunk); });
  return std::min(block.second, chunks << kChunkBits);
}

uint64_t Allocator::warm_bytes() const {
  return std::min<uint64_t>(resident_.size() << kChunkBits, size_bytes);
}

bool Allocator::is_free(Extent block) const {
  auto extent = size_at_.upper_bound(block.first);
  if (extent == size_at_.begin() || block.second == 0 || block.second > size_bytes) return false;
  --extent;
  return block.first + block.second <= extent->first + extent->second;
}

void Allocator::take(Extent block) {
  require(is_free(block), "the block is free");
  const auto [offset, size] = block;
  const auto extent = --size_at_.upper_bound(offset);
  const auto [start, room] = *extent;
  remove(extent);
  if (offset > start) insert(start, offset - start);
  if (offset + size < start + room) insert(offset + size, start + room - offset - size);
  each_chunk(block, [&](uint64_t chunk) { resident_.insert(chunk); });
  used_ += size;
}

void Allocator::free(Extent block, double now) {
  auto [offset, size] = block;
  used_ -= size;
  trim_later(block, now);
  if (const auto after = size_at_.find(offset + size); after != size_at_.end()) {
    size += after->second;
    remove(after);
  }
  if (auto before = size_at_.lower_bound(offset);
      before != size_at_.begin() && (--before, before->first + before->second == offset)) {
    offset = before->first;
    size += before->second;
    remove(before);
  }
  insert(offset, size);
}

void Allocator::reserve(uint64_t bytes) {
  if (bytes)
    each_chunk({0, bytes},
               [&](uint64_t chunk) { resident_.insert(chunk), reserved_chunks_ = chunk + 1; });
}

void Allocator::trim_later(Extent range, double now) {
  each_chunk(range, [&](uint64_t chunk) {
    if (chunk >= reserved_chunks_) freed_at_[chunk] = now;
  });
}

void Allocator::forget_warmth(Extent block) {
  each_chunk(block, [&](uint64_t chunk) {
    if (chunk << kChunkBits >= block.first && chunk >= reserved_chunks_) resident_.erase(chunk);
  });
}

std::vector<Extent> Allocator::trim(double idle_before, uint64_t most_bytes) {
  std::vector<Extent> pages;
  uint64_t chunks = std::max<uint64_t>(most_bytes >> kChunkBits, 1);
  for (auto entry = freed_at_.begin(); entry != freed_at_.end() && chunks > 0;) {
    if (entry->second >= idle_before) {
      ++entry;
      continue;
    }
    const uint64_t chunk = entry->first, low = chunk << kChunkBits,
                   high = (chunk + 1) << kChunkBits;
    auto extent = size_at_.upper_bound(low);
    if (extent != size_at_.begin()) --extent;
    const size_t before = pages.size();
    for (; extent != size_at_.end() && extent->first < high; ++extent) {
      const uint64_t start = round_up(std::max(extent->first, low), page_size());
      const uint64_t end =
          std::min(extent->first + extent->second, high) / page_size() * page_size();
      if (end <= start) continue;
      pages.emplace_back(start, end - start);
      resident_.erase(chunk);
    }
    entry = freed_at_.erase(entry);
    chunks -= pages.size() > before;
  }
  return pages;
}

bool Allocator::fits_beside(uint64_t bytes, std::vector<Extent> kept) const {
  if (bytes > size_bytes) return false;
  const uint64_t size = block_bytes(bytes);
  std::sort(kept.begin(), kept.end());
  kept.emplace_back(range_bytes, 0);
  uint64_t start = 0, total = size;
  for (const Extent& extent : kept) total += extent.second;
  if (total > size_bytes) return false;
  for (const auto& [offset, length] : kept) {
    if (round_up(start, alignment(size)) + size <= offset) return true;
    start = offset + length;
  }
  return false;
}

void Allocator::recount(std::vector<Extent> blocks) const {
  uint64_t total = 0, end = 0;
  for (const auto& [offset, size] : blocks) {
    require(offset % alignment(size) == 0, "blocks are aligned");
    total += size;
  }
  require(total == used_ && by_size_.size() == size_at_.size(), "the totals agree");
  for (const auto& [offset, size] : size_at_) {
    require(by_size_.count({size, offset}) && !size_at_.count(offset + size), "extents are joined");
    blocks.emplace_back(offset, size);
  }
  std::sort(blocks.begin(), blocks.end());
  for (const auto& [offset, size] : blocks) {
    require(offset == std::exchange(end, end + size), "blocks and extents tile the arena");
  }
  require(end == range_bytes, "blocks and extents reach the arena's end");
}

void Allocator::insert(uint64_t offset, uint64_t size) {
  size_at_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

void Allocator::remove(std::map<uint64_t, uint64_t>::iterator extent) {
  by_size_.erase({extent->second, extent->first});
  size_at_.erase(extent);
}

}  // namespace bridge
