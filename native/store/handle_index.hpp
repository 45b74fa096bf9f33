// Who holds which block, and when a block may be reused. Use it from one thread.
//
// The truth is in the table segment, where clients seal, pin and close without asking. The index
// follows their events to keep indexes of it, lends slots and blocks, and reclaims. Acting on an
// event means re-reading the slot, so events may come late, twice or out of order.
//
// A block is held by an unclaimed loan, by each open handle on it, and by each area that pins it.
//
// Work that grows with the table is done a slice at a time, so that requests are not held up.
#pragma once

#include <bitset>
#include <deque>
#include <limits>
#include <stdexcept>
#include <tuple>
#include <unordered_map>

#include "store/allocator.hpp"
#include "store/cache_usage.hpp"
#include "store/index_set.hpp"
#include "store/table_admin.hpp"

namespace bridge {

struct TableFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The unused indexes of one of the table's arrays. It reuses the latest first, which keeps the
// touched part of the segment small.
class IndexPool {
 public:
  IndexPool(uint64_t size, std::string what) : size_(size), what_(std::move(what)) {}

  uint64_t in_use() const { return fresh_ - returned_.size(); }
  uint64_t left() const { return size_ - in_use(); }
  void require(uint64_t count) const;  // throws TableFull, as `take` does
  uint32_t take();
  void give(uint32_t index) { returned_.push_back(index); }
  // Lists the unused indexes below `size` afresh, the lowest to be taken first.
  void rebuild(uint32_t size, const std::function<bool(uint32_t)>& is_in_use);
  // The same for a new worker, which must assume that all of them were once in use.
  void restore(uint32_t size, const std::function<bool(uint32_t)>& is_in_use);
  bool has_fallen(uint64_t count) const { return peak_ >= in_use() + count; }
  void forget_peak() { peak_ = in_use(); }

 private:
  uint64_t size_;
  std::string what_;
  uint32_t fresh_ = 0;
  uint64_t peak_ = 0;
  std::vector<uint32_t> returned_;
};

constexpr double kNever = std::numeric_limits<double>::infinity();

// Where a block's bytes are on disk. The caller numbers the files, from one.
struct DiskCopy {
  uint64_t file = 0, position = 0, checksum = 0;
};

// A block that no handle has, and that pins keep in use.
struct PinnedBlock {
  Extent extent;
  std::vector<uint32_t> areas;
  uint64_t since_ns;  // zero if that was before this worker's time
  HandleId last_handle;
  std::string layout;  // of that handle, if it had a name
  uint16_t channel;    // its number, if that handle was an item
};

class HandleIndex {
  friend class Residency;
  TableAdmin& admin_;
  const Table& table_;

 public:
  // It borrows both. Host blocks go back to the allocator as they are reclaimed.
  HandleIndex(TableAdmin& admin, Allocator& allocator, double orphan_ttl_s);

  // Takes over from a worker that died at any point. Add the live producers first. The areas are
  // those still open, oldest first, and so beginning with the worker's own.
  void recover(const std::vector<uint32_t>& areas, double now);
  bool is_lost(uint32_t segment) const { return lost_.test(segment); }  // with an earlier worker

  uint32_t open_area();
  void close_area(uint32_t area, double now);  // its client is dead, perhaps in mid-step
  void add_producer(uint64_t producer) { produced_.try_emplace(producer); }
  bool disconnect_producer(uint64_t producer);  // true if it has left transient handles
  // Whether it has handles that will be orphans once it is removed.
  bool leaves_orphans(uint64_t producer) const;
  void remove_producer(uint64_t producer, double now);

  std::vector<Id> lend_slots(uint32_t area, uint64_t count);
  void revoke_slot(SlotId slot);  // only one that its client cannot write to
  Id lend_block(uint32_t area, Extent extent, bool cold);
  void revoke_block(BlockId block);  // unless it has been claimed

  // A transient handle of the worker's, on blocks that it keeps from being reused with no pin.
  HandleId seal(const std::vector<BufferEntry>& buffers, const Descriptor& descriptor, double now);

  // Frees what the block's claimer has said that it does not need.
  void shrink(BlockId block, double now);

  void reconcile(HandleId handle, double now);  // brings the indexes up to date with one slot
  void rescan(double now);  // looks for closes and releases whose events have not come

  CacheUsage caches{table_};
  void evict_silently(const std::vector<Id>& handles, double now);  // with no events
  // A slice of that cache's entries, and the slot to go on from, which is zero at the end.
  std::pair<std::vector<Id>, uint32_t> cached(uint32_t cache, uint32_t first,
                                              bool with_versions) const;
  std::vector<Id> largest_cached(uint64_t limit) const;  // of all caches, the largest first
  std::vector<Id> cached_on_gpus() const;
  // Each entry goes at most that long after it was set, or after now if it is there already.
  void set_cache_ttl(uint32_t cache, double ttl_s, double now);
  // Counts it as a use of each entry and named handle that some process has a view of.
  void touch_held();

  // After a burst, gives a slice of the table's unused pages back. True if there may be more.
  bool trim();

  // Closes a handle whose slot makes no sense, and never uses that slot again.
  void set_aside(HandleId handle);
  std::vector<Id> take_set_aside() { return std::exchange(set_aside_, {}); }

  // To reclaim: `scan`, and if it finds candidates, `drain` and then `reclaim`. A client may have
  // sealed a new handle on one and unpinned it just before the scan. Its event is then already in
  // its ring, and acting on that disqualifies the block. `reclaim` gives the extents that it freed.
  Drained drain(double now, bool to_publish);
  bool has_work() const { return !to_scan_.empty() || !departed_.empty() || unchecked_; }
  bool scan();
  std::vector<Extent> reclaim(double now);

  // A slice of the handles whose time has come, and why: "expired", "orphaned" or "lost".
  std::vector<std::pair<Id, std::string>> pop_due(double now);
  double next_due() const { return deadlines_.empty() ? kNever : deadlines_.front().first; }
  double due(HandleId handle) const { return slots_.at(index_of(handle)).due; }

  uint64_t handles() const { return handles_ - caches.entries(); }
  uint64_t slots_left() const { return slot_pool_.left(); }
  uint64_t blocks_left() const { return block_pool_.left(); }
  void require_blocks(uint64_t count) const { block_pool_.require(count); }
  bool has_producer(uint64_t producer) const;  // that is connected

  // The handles that were sealed as such, and so are never orphans, from that slot on.
  std::vector<Id> transient(uint32_t first = 0, size_t most = SIZE_MAX) const;
  uint64_t producer_of(HandleId handle) const;
  // This and the totals by producer leave out the entries of caches.
  std::vector<Id> handles_after(HandleId after, uint64_t limit) const;
  std::vector<Id> pending_from(uint64_t producer) const;

  // The blocks of that client's views and arrays. An export in progress is neither, and for the
  // moment in which one cannot be told from them, this gives none.
  std::vector<Extent> pinned_by(uint32_t area) const;
  std::vector<Extent> all_pinned_by(uint32_t area) const;

  // The largest come first in both.
  std::vector<PinnedBlock> pinned_blocks() const;
  std::vector<Id> largest_handles(uint64_t limit) const;

  std::map<uint64_t, uint64_t> handles_by_producer() const;

  // Producer, segment, and the bytes that its open handles hold there.
  std::vector<std::tuple<uint64_t, uint32_t, uint64_t>> bytes_by_producer() const;

  // Checks every index against the segment, and throws std::logic_error. It holds only when
  // there is no work left, with no client in mid-call.
  void recount() const;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  enum class Use : uint8_t { kFree, kLent, kHandle, kExtension, kSetAside };
  struct SlotEntry {
    double due = kNever;
    uint64_t cached_bytes : 48, cache : 16;   // zero unless it is the entry of a cache
    uint32_t block = 0;                       // its first
    uint32_t previous = kNone, next = kNone;  // in its producer's list
    uint16_t area = 0;
    Use use = Use::kFree;
    bool orphaned : 1;
    bool transient : 1;
    bool listed : 1;
    bool has_ttl : 1;  // so it never becomes an orphan
    bool passed : 1;   // by the search for handles to spill
  };
  struct Producer {
    uint32_t first = kNone;  // of its handles that have yet to become orphans
    uint64_t transient = 0;
    bool has_left = false, is_removed = false;
  };
  struct BlockEntry {
    Extent extent;
    uint32_t handles = 0;
    bool live = false, awaits_scan = false, cold = false;
    bool spilled = false;      // then only the size of its extent holds
    uint64_t left_at = 0;      // how many bytes had been spilled in all, when it last was
    HandleId last_handle = 0;  // the latest that it has, or else the last that it had
    // Only for `pinned_blocks`
    uint64_t since_ns = 0;  // when it was lent, or last lost a handle
    uint16_t channel = 0;
  };

  void record_lent(uint32_t index, uint32_t area);
  void set_use(uint32_t index, Use use);
  bool is_sound(const Sealed& sealed) const;
  void forget(HandleId handle);
  void unlist(uint32_t index, Producer& producer);
  void make_orphans();
  void check_slots(double now);
  void adopt(HandleId handle, const SlotContent& content, double now);
  void retire(HandleId handle, const SlotContent& content);
  void remember_in_blocks(HandleId handle);
  void free_slot(SlotId slot);
  void scan_later(uint32_t index);
  void scan_all_later();
  void set_deadline(HandleId handle, double when, bool orphaned);
  bool is_current(const std::pair<double, Id>& deadline) const;

  void drop_copy(uint32_t block);
  template <typename Entry, typename IsFree>
  void release_free_pages(const Entry* entries, size_t count, IsFree is_free);
  void shrink_indexes();

  template <typename Visit>
  void each_handle(Visit visit, uint32_t first = 0) const;
  template <typename Visit>
  void each_block(uint32_t slot, Visit visit) const;

  Allocator& allocator_;
  const double orphan_ttl_s_;
  IndexPool slot_pool_, block_pool_, area_pool_;
  std::vector<SlotEntry> slots_;
  std::unordered_map<uint32_t, std::vector<uint32_t>> further_blocks_;  // of handles with several
  std::vector<BlockEntry> blocks_;
  std::unordered_map<uint32_t, std::string> named_layouts_;  // of blocks' last handles
  std::bitset<kSegments> lost_;
  uint64_t handles_ = 0, with_deadline_ = 0;
  IndexSet lent_, transient_, once_pending_;  // slots
  IndexSet without_handle_;                   // live blocks
  std::unordered_map<uint64_t, Producer> produced_;
  std::deque<std::pair<uint64_t, double>> departed_;  // producers, and when their orphans expire
  uint32_t unchecked_ = 0;  // slots below this may have been closed with no event
  std::vector<Id> set_aside_;
  std::deque<uint32_t> to_scan_;  // blocks with no handle, which may have lost their last hold
  std::vector<TableAdmin::Unpinned> candidates_;
  std::vector<std::pair<double, Id>> deadlines_;             // a heap, with some stale entries
  std::vector<std::pair<uint64_t, Extent>> dropped_copies_;  // with their files
  uint64_t spilled_bytes_ = 0;
  std::optional<size_t> trim_from_;
};

template <typename Visit>
void HandleIndex::each_handle(Visit visit, uint32_t first) const {
  for (uint32_t index = first; index < slots_.size(); ++index) {
    const SlotEntry& entry = slots_[index];
    if (entry.use == Use::kHandle && !entry.cached_bytes && !visit(admin_.slot_at(index))) return;
  }
}

template <typename Visit>
void HandleIndex::each_block(uint32_t slot, Visit visit) const {
  visit(slots_[slot].block);
  if (further_blocks_.empty()) return;
  if (const auto further = further_blocks_.find(slot); further != further_blocks_.end()) {
    for (const uint32_t block : further->second) visit(block);
  }
}

}  // namespace bridge
