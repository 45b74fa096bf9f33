// How a client comes by blocks and slots: by claiming a loan, or by renewing a block of its own.
#pragma once

#include "session/pins.hpp"

namespace bridge {

// `staging` says that a block is for an export's copy, and not for an array.
class Loans {
 public:
  using Segments = std::vector<uint32_t>;

  explicit Loans(Attachment& attachment) : attachment_(attachment) {}

  // Takes over a loan, as writable memory. Nothing if the worker has revoked it.
  std::optional<Region> claim(BlockId block, uint64_t size, bool staging);
  std::optional<DeviceBlock> claim_on_device(BlockId block, uint64_t size, bool staging);

  // The same with no request: a recent block of this client's that nothing holds any more, or else
  // one from its free lists. Nothing if there is neither.
  std::optional<Region> borrow(uint64_t size, bool staging);
  std::optional<DeviceBlock> renew_on_device(uint64_t size, uint64_t block_size, bool staging,
                                             const Segments& segments);

  void add_slots(const std::vector<SlotId>& slots);

  // The rest need the attachments' mutex.

  // That many slots, from a request or from the free list. Null if there are too few.
  const SlotId* next_slots(uint64_t count);
  void use_slots(uint64_t count) { slots_.resize(slots_.size() - count); }
  void drop_slots() { slots_.clear(); }
  void record_seal(Pin& pin, HandleId handle);
  void after_fork() { recent_.clear(), slots_.clear(); }

 private:
  struct Loan {
    BlockId block;
    HandleId handle;
    uint64_t offset, size;
  };

  bool claim_into(Pin& pin, BlockId block, uint64_t size, bool staging);
  bool renew(Pin& pin, uint64_t size, bool staging, const Segments& segments);
  void begin_loan(Pin& pin, BlockId block);
  Id take_from(FreeList& list);

  Attachment& attachment_;
  std::vector<Loan> recent_;  // oldest first
  std::vector<SlotId> slots_;
};

}  // namespace bridge
