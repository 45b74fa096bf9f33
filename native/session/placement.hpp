// Where the leaves of a tree go. A large leaf gets a buffer of its own, so that a reader who keeps
// one leaf does not keep the others' memory. Small leaves share buffers.
#pragma once

#include <cstdint>
#include <vector>

#include "generated/limits.hpp"

namespace bridge {

struct Placement {
  // Each leaf's offset in the tree's flat bytes, which are its buffers one after another.
  std::vector<uint64_t> offsets;
  // The last buffer ends where the tree's index is to begin. The others are whole pages and start
  // at page boundaries, so that a reader can map them side by side.
  std::vector<uint64_t> buffer_sizes;
};

// Throws std::overflow_error. `most_buffers` is at least two.
Placement place_leaves(const std::vector<uint64_t>& sizes, uint64_t most_buffers = kMaxBuffers);

}  // namespace bridge
