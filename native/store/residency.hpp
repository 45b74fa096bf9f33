// Which blocks are in the arena and which on disk. It moves no bytes. Use it from one thread.
//
// A block is resident, then leaving while the caller writes it, and then spilled. Its id may have
// gone stale by the time of any step, and that step then does nothing.
#pragma once

#include "store/handle_index.hpp"

namespace bridge {

struct BlockReport {
  BlockId id;
  Extent extent;  // of a spilled one, only the size holds
  DiskCopy copy;
  bool is_spilled;
  bool is_clean;  // its copy is known to be exact
};

class Residency {
 public:
  using Blocks = std::vector<BlockReport>;

  explicit Residency(HandleIndex& index) : index_(index), table_(index.table_) {}

  // Sets handles with that many bytes leaving. Each comes with the blocks that nobody pins. With
  // `only_copied`, those have a copy already.
  //
  // As in the 2Q algorithm, the first to go are those that came back after a long time away, so
  // that a scan does not push everything else out. Next are those that were imported longest ago.
  std::vector<std::pair<HandleId, Blocks>> choose(uint64_t bytes, HandleId kept, bool only_copied,
                                                  double now);
  // The same for one handle.
  Blocks choose_copied(HandleId handle, double now) { return begin_leaving(handle, {}, true, now); }
  bool is_leaving(BlockId block) const;
  void stay(BlockId block);
  void leave(BlockId block, double now);  // frees its memory, so its copy must be exact

  Blocks blocks_of(HandleId handle) const;  // each once; none if it has closed
  // Each buffer's block, its offset in that, and its size.
  std::vector<std::tuple<BlockReport, uint64_t, uint64_t>> buffers_of(HandleId handle) const;
  // The caller has taken that extent and filled it. False if the block has gone meanwhile.
  bool bring_back(HandleId handle, BlockId block, Extent extent);
  // Lets it stay until it is imported, or at most until then.
  void hold_for_import(HandleId handle, double until);

  bool set_copy(BlockId block, DiskCopy copy);  // in place of any other
  void drop_copies_of_resident(uint64_t file, uint64_t bytes);
  // The file and the extent of each copy that a block has, or has stopped having.
  std::vector<std::pair<uint64_t, Extent>> copies() const;
  std::vector<std::pair<uint64_t, Extent>> take_dropped_copies() {
    return std::exchange(index_.dropped_copies_, {});
  }

  // A transient handle of spilled blocks, one for each buffer, which is given as its size and copy.
  HandleId add_spilled(const std::vector<std::pair<uint64_t, DiskCopy>>& buffers,
                       const Descriptor& descriptor, double now);

  uint64_t spilled_bytes() const { return index_.spilled_bytes_; }

 private:
  bool is_current(BlockId block) const;
  BlockReport report(BlockId block) const;
  bool is_held(uint32_t block, double now);
  bool is_due(uint32_t slot, uint64_t least_bytes, bool only_copied, double now);
  Blocks begin_leaving(HandleId handle, const Blocks& kept, bool only_copied, double now);

  HandleIndex& index_;
  const Table& table_;
  uint32_t hand_ = 0;  // the slot that the search has got to
  uint64_t left_bytes_ = 0;
  std::deque<HandleId> scanned_;               // the oldest first
  std::unordered_map<uint32_t, double> held_;  // blocks that an importer is about to pin
};

}  // namespace bridge
