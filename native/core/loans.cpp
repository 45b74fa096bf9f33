// How an attachment comes by blocks and slots: by claiming a loan, or by renewing one of its own.
#include <algorithm>

#include "attachment.hpp"

namespace bridge {
namespace {

constexpr size_t kRecentLoans = 16;

uint64_t claimed_flags(bool staging) { return Block::kSized | staging * Block::kStaging; }

}  // namespace

bool Attachment::claim_into(Pin& pin, Ticket block, uint64_t size, bool staging) {
  if (severed_ || !control_.in_range(block)) return false;
  Block& entry = control_.block(block);
  const bool fresh = mark(block);
  uint64_t lent = make_word(block, State::kLent, seat_.board);
  if (!entry.word.compare_exchange_strong(lent, make_word(block, State::kOpen))) {
    if (fresh) unmark(block);
    return false;
  }
  // The worker takes back the rest of a block that is larger than needed.
  if (size < entry.size.load() && !segment_of(entry.offset.load()))
    entry.size.store(block_bytes(size));
  pin.cold_ = entry.flags.exchange(claimed_flags(staging)) & Block::kCold;
  begin_loan(pin, block);
  return true;
}

void Attachment::begin_loan(Pin& pin, Ticket block) {
  hold(pin, block);
  held_.at(pin.offset_).unsealed = true;
  if (recent_.size() == kRecentLoans) recent_.erase(recent_.begin());
  recent_.push_back({block, 0, pin.offset_, pin.size_});
}

std::optional<Region> Attachment::claim(Ticket block, uint64_t size, bool staging) {
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  if (!claim_into(*pin, block, size, staging)) return std::nullopt;
  if (segment_of(pin->offset_)) throw std::invalid_argument("the loan is of GPU memory");
  return Region{writable_.data() + pin->offset_, std::min(size, pin->size_), true, pin, nullptr};
}

std::optional<DeviceBlock> Attachment::claim_on_device(Ticket block, uint64_t size, bool staging) {
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  if (!claim_into(*pin, block, size, staging)) return std::nullopt;
  if (!segment_of(pin->offset_)) throw std::invalid_argument("the loan is of host memory");
  return DeviceBlock{pin, pin->offset_, std::min(size, pin->size_)};
}

// The worker's own test for reclaiming, made by the one client that knows the block's only handle.
bool Attachment::renew(Pin& pin, uint64_t size, bool staging, const SegmentList& segments) {
  if (severed_ || control_.room_wanted().load(std::memory_order_relaxed)) return false;
  for (auto loan = recent_.end(); loan != recent_.begin();) {  // the latest is the warmest
    const auto [block, handle, offset, bytes] = *--loan;
    if (bytes != size || held_.count(offset) ||
        std::find(segments.begin(), segments.end(), segment_of(offset)) == segments.end()) {
      continue;
    }
    Block& entry = control_.block(block);
    uint64_t renewable = make_word(block, State::kOpen);
    if (entry.word.load() != renewable) {
      loan = recent_.erase(loan);
      continue;
    }
    if (handle && is_live(control_.slot(handle).word.load(), handle)) continue;
    // Pairs with the fence in `mark`: an importer is seen here, or else sees that the handle
    // closed.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (control_.is_imported(index_of(block), seat_.board)) continue;
    const Ticket renewed = next_ticket(index_of(block), renewable);
    const bool fresh = mark(block);
    loan = recent_.erase(loan);
    if (!entry.word.compare_exchange_strong(renewable, make_word(renewed, State::kOpen))) {
      if (fresh) unmark(block);
      continue;
    }
    entry.flags.store(claimed_flags(staging), std::memory_order_relaxed);
    begin_loan(pin, renewed);
    return true;
  }
  return false;
}

Ticket Attachment::take_from(Shelf& shelf) {
  const auto [ticket, is_low] = shelf.take();
  if (is_low) ring_bell();
  return ticket;
}

std::optional<Region> Attachment::borrow(uint64_t size, bool staging) {
  static const SegmentList kHost{0};
  require_worker();
  if (size > readable_.size()) return std::nullopt;
  const uint64_t bytes = block_bytes(size);
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  bool found = renew(*pin, bytes, staging, kHost);
  Board& board = control_.board(seat_.board);
  for (uint32_t index = 0; index < Board::kBlockShelves && !found && !severed_; ++index) {
    const uint64_t offered = board.shelf_bytes[index].load();
    if (offered < bytes || size_class(offered) != size_class(bytes)) continue;
    const Ticket block = take_from(board.blocks[index]);
    // The shelf may just have been changed to a smaller size, and then that loan is left to lapse.
    found = block && control_.block(block).size.load() >= bytes &&
            claim_into(*pin, block, size, staging);
  }
  if (!found) return std::nullopt;
  return Region{writable_.data() + pin->offset_, size, true, pin, nullptr};
}

std::optional<DeviceBlock> Attachment::renew_on_device(uint64_t size, uint64_t block_size,
                                                       bool staging, const SegmentList& segments) {
  require_worker();
  auto pin = std::make_shared<Pin>(shared_from_this());
  const Lock lock(mutex());
  if (!renew(*pin, block_size, staging, segments)) return std::nullopt;
  return DeviceBlock{pin, pin->offset_, size};
}

void Attachment::add_slots(const std::vector<Ticket>& slots) {
  const Lock lock(mutex());
  slots_.insert(slots_.end(), slots.begin(), slots.end());
}

bool Attachment::gather_slots(uint64_t count) {
  while (slots_.size() < count) {
    const Ticket slot = severed_ ? 0 : take_from(control_.board(seat_.board).slots);
    if (!slot) return false;
    slots_.push_back(slot);
  }
  return true;
}

bool Attachment::can_seal(uint64_t descriptor_bytes) {
  const Lock lock(mutex());
  return has_room() && gather_slots(slots_for(descriptor_bytes));
}

void Attachment::note_sealed(const Pin& pin, Ticket handle) {
  Block& entry = control_.block(pin.block_);
  Held& held = held_.at(pin.offset_);
  if (!std::exchange(held.unsealed, false)) {
    // The worker seals a second time only to keep an item for a receiver, who alone will read it.
    return entry.forbid_renewal(!std::exchange(held.owned, false) && seat_.socket);
  }
  pin.lingers_ = entry.flags.load() & Block::kStaging && !segment_of(pin.offset_);
  if (pin.lingers_) ++control_.board(seat_.board).lingering;
  entry.flags.store(Block::kSized, std::memory_order_release);
  for (auto loan = recent_.rbegin(); loan != recent_.rend(); ++loan) {
    if (loan->block == pin.block_) return void(loan->handle = handle);
  }
}

}  // namespace bridge
