#include "session/placement.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "os/os.hpp"
#include "table/table.hpp"

using namespace bridge;

namespace {

constexpr uint64_t kMiB = 1 << 20;

// The buffer that each leaf is in. It also checks that none crosses a buffer's end or another leaf.
std::vector<size_t> buffers_of(const std::vector<uint64_t>& sizes) {
  const Placement placement = place_leaves(sizes);
  std::vector<uint64_t> ends(placement.buffer_sizes.size());
  std::partial_sum(placement.buffer_sizes.begin(), placement.buffer_sizes.end(), ends.begin());
  EXPECT_LE(ends.size(), kMaxBuffers);
  for (size_t i = 0; i + 1 < ends.size(); ++i) EXPECT_EQ(ends[i] % page_size(), 0u);

  std::vector<size_t> found;
  std::vector<Range> ranges;
  for (size_t leaf = 0; leaf < sizes.size(); ++leaf) {
    const uint64_t offset = placement.offsets[leaf];
    found.push_back(
        static_cast<size_t>(std::upper_bound(ends.begin(), ends.end(), offset) - ends.begin()));
    EXPECT_EQ(offset % kTreeAlignment, 0u);
    EXPECT_LE(offset + sizes[leaf], ends.at(found.back()));
    ranges.emplace_back(offset, sizes[leaf]);
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 1; i < ranges.size(); ++i)
    EXPECT_LE(ranges[i - 1].first + ranges[i - 1].second, ranges[i].first);
  return found;
}

}  // namespace

TEST(Placement, LargeLeavesHaveBuffersOfTheirOwnAndSmallOnesShare) {
  EXPECT_EQ(buffers_of({100, kMiB + 1, 25 << 10, 2 * kMiB}), (std::vector<size_t>{2, 0, 2, 1}));
}

TEST(Placement, ASmallTreeIsOneBufferWithNoPadding) {
  EXPECT_EQ(place_leaves({1, 64, 65}).buffer_sizes, std::vector<uint64_t>{256});
}

TEST(Placement, AnyLeavesFitWithinTheLimitOnBuffers) {
  std::mt19937_64 random(1);
  for (const size_t count : {1u, 50u, 1023u, 1024u, 1025u, 20'000u}) {
    std::vector<uint64_t> sizes(count, kMiB);
    buffers_of(sizes);
    for (uint64_t& size : sizes) size = 1 + random() % (uint64_t{1} << random() % 24);
    buffers_of(sizes);
  }
}

TEST(Placement, SizesThatOverflowAreRefused) {
  EXPECT_THROW(place_leaves(std::vector<uint64_t>(40, uint64_t{1} << 59)), std::overflow_error);
}
