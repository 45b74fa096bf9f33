// Remembers when a cache's evicted keys were last used, in a bounded amount of memory.
//
// If there are too many keys it follows only a sample of them. Any other key is then taken to be
// like the last one of the sample that was added, which holds for keys that are read in epochs.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>

namespace bridge {

struct Ghost {
  uint64_t last_use_ns = 0;
  uint64_t earlier_use_ns = 0;  // the one before that, or zero if it is not known
};

// A key is known by its place, which has a hash of it.
class Ghosts {
 public:
  // `entries` is how many the cache has.
  void remember(uint64_t place, const Ghost& ghost, uint64_t entries);
  // For a key that has been added. Nothing if it is new.
  std::optional<Ghost> recall(uint64_t place);

 private:
  using Generation = std::unordered_map<uint64_t, Ghost>;

  bool is_sampled(uint64_t place) const { return place % stride_ == 0; }
  void begin_generation();
  void halve_sample();

  Generation young_;
  Generation old_;
  uint64_t evictions_ = 0;  // since the young generation began
  uint64_t stride_ = 1;     // one key in so many is sampled
  std::optional<Ghost> last_recalled_;
};

}  // namespace bridge
