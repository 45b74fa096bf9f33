#include <algorithm>

#include "session/attachment.hpp"

namespace bridge {
namespace {

constexpr size_t kRecentLoans = 32;

uint64_t claimed_flags(bool staging) { return Block::kSized | staging * Block::kStaging; }

// The pin comes first, so that the worker never sees an open block that nothing holds.
bool pin_and_open(Attachment& attachment, BlockId block, uint64_t expected_state) {
  attachment.pins.set(block);
  Pins::fence();
  Atomic& state = attachment.table.block(block).state;
  if (state.compare_exchange_strong(expected_state, make_state(block, Status::kOpen))) return true;
  attachment.pins.unset(block);
  return false;
}

}  // namespace

bool Loans::claim_into(Pin& pin, BlockId block, uint64_t size, bool staging) {
  if (attachment_.is_severed() || !attachment_.table.in_range(block) ||
      !pin_and_open(attachment_, block,
                    make_state(block, Status::kLent, attachment_.grant().area))) {
    return false;
  }
  Block& entry = attachment_.table.block(block);
  // The worker takes back the rest of a block that is larger than needed.
  if (size < entry.size.load() && !segment_of(entry.offset.load()))
    entry.size.store(block_bytes(size));
  pin.is_cold = entry.flags.exchange(claimed_flags(staging)) & Block::kCold;
  begin_loan(pin, block);
  return true;
}

void Loans::begin_loan(Pin& pin, BlockId block) {
  attachment_.pins.hold(pin, block);
  attachment_.pins.held(pin).unsealed = true;
  if (recent_.size() == kRecentLoans) recent_.erase(recent_.begin());
  recent_.push_back({block, 0, pin.offset, pin.size});
}

std::optional<Region> Loans::claim(BlockId block, uint64_t size, bool staging) {
  auto pin = std::make_shared<Pin>(attachment_);
  const Lock lock(Attachment::mutex());
  if (!claim_into(*pin, block, size, staging)) return std::nullopt;
  if (segment_of(pin->offset)) throw std::invalid_argument("the loan is of GPU memory");
  return attachment_.region_at(pin->offset, std::min(size, pin->size), true, pin);
}

std::optional<DeviceBlock> Loans::claim_on_device(BlockId block, uint64_t size, bool staging) {
  auto pin = std::make_shared<Pin>(attachment_);
  const Lock lock(Attachment::mutex());
  if (!claim_into(*pin, block, size, staging)) return std::nullopt;
  if (!segment_of(pin->offset)) throw std::invalid_argument("the loan is of host memory");
  return DeviceBlock{pin, pin->offset, std::min(size, pin->size)};
}

// The worker's own test for reclaiming, made by the one client that knows the block's only handle.
bool Loans::renew(Pin& pin, uint64_t size, bool staging, const Segments& segments) {
  const Table& table = attachment_.table;
  if (attachment_.is_severed() || table.room_wanted().load(std::memory_order_relaxed)) return false;
  for (auto loan = recent_.end(); loan != recent_.begin();) {  // the latest is the warmest
    const auto [block, handle, offset, bytes] = *--loan;
    if (bytes != size || attachment_.pins.is_held(offset) ||
        std::find(segments.begin(), segments.end(), segment_of(offset)) == segments.end()) {
      continue;
    }
    Block& entry = table.block(block);
    const uint64_t renewable = make_state(block, Status::kOpen);
    if (entry.state.load() != renewable) {
      loan = recent_.erase(loan);
      continue;
    }
    if (handle && is_live(table.slot(handle).state.load(), handle)) continue;
    Pins::fence();  // an importer is seen here, or else sees that the handle has closed
    if (table.is_imported(index_of(block), attachment_.grant().area)) continue;

    const BlockId renewed = next_id(index_of(block), renewable);
    loan = recent_.erase(loan);
    if (!pin_and_open(attachment_, renewed, renewable)) continue;
    entry.flags.store(claimed_flags(staging), std::memory_order_relaxed);
    begin_loan(pin, renewed);
    return true;
  }
  return false;
}

Id Loans::take_from(FreeList& list) {
  const auto [id, is_low] = list.take();
  if (is_low) attachment_.events.wake_worker();
  return id;
}

std::optional<Region> Loans::borrow(uint64_t size, bool staging) {
  static const Segments kHost{0};
  if (size > attachment_.arena_bytes()) return std::nullopt;
  const uint64_t bytes = block_bytes(size);
  auto pin = std::make_shared<Pin>(attachment_);
  const Lock lock(Attachment::mutex());
  if (attachment_.is_severed()) return std::nullopt;
  bool found = renew(*pin, bytes, staging, kHost);
  ClientArea& area = attachment_.area();
  for (uint32_t index = 0; index < ClientArea::kFreeLists && !found; ++index) {
    const uint64_t offered = area.free_list_bytes[index].load();
    if (offered < bytes || size_class(offered) != size_class(bytes)) continue;
    const BlockId block = take_from(area.blocks[index]);
    // The list may just have been changed to a smaller size, and then that loan is left to lapse.
    found = block && attachment_.table.block(block).size.load() >= bytes &&
            claim_into(*pin, block, size, staging);
  }
  if (!found) return std::nullopt;
  const uint64_t offset = pin->offset;
  return attachment_.region_at(offset, size, true, std::move(pin));
}

std::optional<DeviceBlock> Loans::renew_on_device(uint64_t size, uint64_t block_size, bool staging,
                                                  const Segments& segments) {
  auto pin = std::make_shared<Pin>(attachment_);
  const Lock lock(Attachment::mutex());
  if (!renew(*pin, block_size, staging, segments)) return std::nullopt;
  return DeviceBlock{pin, pin->offset, size};
}

void Loans::add_slots(const std::vector<SlotId>& slots) {
  const Lock lock(Attachment::mutex());
  slots_.insert(slots_.end(), slots.begin(), slots.end());
}

const SlotId* Loans::next_slots(uint64_t count) {
  while (slots_.size() < count) {
    const SlotId slot = attachment_.is_severed() ? 0 : take_from(attachment_.area().slots);
    if (!slot) return nullptr;
    slots_.push_back(slot);
  }
  return &slots_[slots_.size() - count];
}

void Loans::record_seal(Pin& pin, HandleId handle) {
  Block& entry = attachment_.table.block(pin.block);
  Pins::Held& held = attachment_.pins.held(pin);
  if (!std::exchange(held.unsealed, false)) {
    // The worker seals a second time only to keep an item for a receiver, who alone will read it.
    return entry.forbid_renewal(!std::exchange(held.owned, false) && !attachment_.is_worker());
  }
  pin.lingers = entry.flags.load() & Block::kStaging && !segment_of(pin.offset);
  if (pin.lingers) ++attachment_.area().lingering;
  entry.flags.store(Block::kSized, std::memory_order_release);
  for (auto loan = recent_.rbegin(); loan != recent_.rend(); ++loan) {
    if (loan->block == pin.block) return void(loan->handle = handle);
  }
}

}  // namespace bridge
