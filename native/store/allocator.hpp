// Which bytes of an arena are free, and which of those still have pages. Use it from one thread.
//
// Best fit over coalesced free extents, preferring warm ones: filling pages that are already
// resident is many times faster than faulting in new ones. Warmth is tracked by chunk.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>
#include <vector>

namespace bridge {

using Extent = std::pair<uint64_t, uint64_t>;  // offset and size

constexpr int kChunkBits = 21;

class Allocator {
 public:
  // A sparse file has room for a `range` of offsets that is wider than its capacity. The free bytes
  // can then be used however they are scattered.
  explicit Allocator(uint64_t capacity, uint64_t range = 0);

  const uint64_t capacity_bytes;
  const uint64_t size_bytes;  // that blocks may take in all
  const uint64_t range_bytes;

  uint64_t used_bytes() const { return used_; }
  uint64_t largest_free() const;
  uint64_t end_of_use() const;  // of the last block
  uint64_t warm_bytes() const;  // that are taken to have pages, whether in use or free
  bool holds(Extent extent) const { return extent.first < range_bytes; }
  bool is_free(Extent block) const;

  // Where a block of that many bytes would go. Changes nothing.
  std::optional<Extent> find(uint64_t bytes) const;

  // Roughly how much new memory filling this block takes.
  uint64_t cold_bytes(Extent block) const;

  void take(Extent block);  // all of it must be free
  void free(Extent block, double now);
  void forget_warmth(Extent block);  // of one that was cold, and was never written

  // Says that the arena's first bytes have pages, and are to keep them. Whole chunks do.
  void reserve(uint64_t bytes);

  void trim_later(Extent range, double now);  // as if its free parts had just been freed

  // Forgets the warmth of chunks that have been idle, and gives their whole free pages.
  std::vector<Extent> trim(double idle_before, uint64_t most_bytes);

  // Whether a block would fit if everything but `kept` were freed.
  bool fits_beside(uint64_t bytes, std::vector<Extent> kept) const;

  // Throws std::logic_error unless these blocks and the free extents tile the arena exactly.
  void recount(std::vector<Extent> blocks) const;

 private:
  void insert(uint64_t offset, uint64_t size);
  void remove(std::map<uint64_t, uint64_t>::iterator extent);

  uint64_t used_ = 0, reserved_chunks_ = 0;
  std::map<uint64_t, uint64_t> size_at_;             // the free extents
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // the same, as size and offset
  std::unordered_set<uint64_t> resident_;            // chunks handed out since their last trim
  std::map<uint64_t, double> freed_at_;              // chunks with free bytes that may have pages
};

void require(bool condition, const char* invariant);  // throws std::logic_error

}  // namespace bridge
