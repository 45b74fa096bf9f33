#include "session/placement.hpp"

#include <algorithm>
#include <stdexcept>

#include "table/table.hpp"

namespace bridge {
namespace {

// Below this, pinning a block of its own would cost a reader about as much as reading the leaf.
constexpr uint64_t kLargeLeafBytes = 256 << 10;
constexpr uint64_t kSharedBufferLeaves =
    32;  // a shared buffer is as large as this many large leaves

Placement place(const std::vector<uint64_t>& sizes, uint64_t large_bytes) {
  Placement placement{std::vector<uint64_t>(sizes.size()), {}};
  uint64_t start = 0, used = 0;  // of the buffer that is being filled
  const auto add = [&](size_t leaf, bool needs_new_buffer) {
    if (used && needs_new_buffer) {
      start += placement.buffer_sizes.emplace_back(round_up(used, page_size()));
      used = 0;
    }
    if (start >> 62 || sizes[leaf] >> 60) throw std::overflow_error("the arrays are too large");
    placement.offsets[leaf] = start + used;
    used += round_up(sizes[leaf], kTreeAlignment);
  };
  for (size_t leaf = 0; leaf < sizes.size(); ++leaf) {
    if (sizes[leaf] >= large_bytes) add(leaf, true);
  }
  bool is_first = true;
  for (size_t leaf = 0; leaf < sizes.size(); ++leaf) {
    if (sizes[leaf] >= large_bytes) continue;
    add(leaf,
        std::exchange(is_first, false) || (used + sizes[leaf]) / kSharedBufferLeaves > large_bytes);
  }
  placement.buffer_sizes.push_back(start ? std::max(used, kPageAlignedFrom) : used);
  return placement;
}

}  // namespace

Placement place_leaves(const std::vector<uint64_t>& sizes, uint64_t most_buffers) {
  for (uint64_t large_bytes = kLargeLeafBytes;; large_bytes *= 2) {
    Placement placement = place(sizes, large_bytes);
    if (placement.buffer_sizes.size() <= most_buffers) return placement;
  }
}

}  // namespace bridge
