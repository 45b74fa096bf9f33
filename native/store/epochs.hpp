// Notices that a cache's keys are read in epochs, and then says which entries should go first.
//
// In an epoch every key is used once. The entry that was used longest ago is then the next to be
// needed, and a key that has just come back is the last. So those that come back give way.
//
// A *lap* is three uses of one key. Whatever the order of each epoch, no lap fits between two uses
// of another key. A key that has been *lapped* therefore shows that some keys are more popular than
// others, or that the working set has changed, and then the least recently used should go.
#pragma once

#include <deque>
#include <functional>
#include <queue>
#include <vector>

#include "store/ghosts.hpp"
#include "table/table.hpp"

namespace bridge {

// In each call, `entries` is how many the cache has.
class Epochs {
 public:
  // An entry whose key had been evicted.
  struct Returned {
    HandleId handle;
    uint64_t earlier_use_ns;
  };

  explicit Epochs(const Table& table) : table_(table) {}

  void note_added(HandleId handle, uint64_t entries);
  void note_evicted(HandleId handle, uint64_t earlier_use_ns, uint64_t entries);
  void note_lap(uint64_t began_ns, uint64_t entries);

  // One that should go in place of a value that was last used at `rival_ns`, if there is any.
  // It is then forgotten. Those that must stay for now are passed over.
  std::optional<Returned> pop_returned(uint64_t rival_ns,
                                       const std::function<bool(HandleId)>& must_stay);

 private:
  bool is_lapped(uint64_t last_use_ns) const { return last_use_ns < lapped_before_ns_; }
  bool is_unused(HandleId handle) const;

  const Table& table_;
  Ghosts ghosts_;
  std::deque<Returned> newest_;   // which stay, since their writers may be about to read them
  std::vector<Returned> others_;  // oldest first
  // When the latest laps began. It takes several, so that a few busy keys do not hide the epochs.
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> laps_;
  uint64_t lapped_before_ns_ = 0;
  double lapped_share_ = 0;  // of the keys that have come back lately
};

}  // namespace bridge
