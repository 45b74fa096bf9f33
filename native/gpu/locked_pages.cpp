#include "gpu/locked_pages.hpp"

#include <algorithm>
#include <list>
#include <system_error>

#include "gpu/background.hpp"
#include "session/attachment.hpp"

namespace bridge::gpu {
namespace {

constexpr size_t kMostRanges = 1024;
constexpr uint64_t kGranuleBytes = 2 << 20;  // so that slices of a block share a few ranges
// Ranges that overlap become one, unless that is much more to register than was asked for.
constexpr uint64_t kMergedBytes = 64 << 20, kMergedTimes = 4;

struct LockedRange {
  std::weak_ptr<Attachment> attachment;
  uint64_t start, end;
  uint64_t releases = 0;  // the table's count for the range, from before it was registered
  std::byte* data = nullptr;
  Hold registration = nullptr;

  // Once the worker has given a page back, the device has the old page and the arena a new one.
  bool is_valid() const {
    const auto own = attachment.lock();
    return own && !own->has_left() && own->table.page_releases(start, end - start) == releases;
  }
  bool is_of(const std::shared_ptr<Attachment>& other) const {
    return !attachment.owner_before(other) && !other.owner_before(attachment);
  }
};

struct LockedRanges {
  std::mutex mutex;
  std::list<LockedRange> ranges;  // the latest used is first
  bool is_watched = false;
};

// Never destroyed, and never locked in a forked child.
LockedRanges& locked() {
  static auto* const instance = new LockedRanges;
  return *instance;
}

bool drop_invalid() {
  const std::lock_guard lock(locked().mutex);
  locked().ranges.remove_if([](const LockedRange& range) { return !range.is_valid(); });
  return !(locked().is_watched = !locked().ranges.empty());
}

// The range that has these bytes, or else the one to register for them.
LockedRange find_range(const Pin& pin, uint64_t start, uint64_t end) {
  const uint64_t page = page_size();
  LockedRange wanted{pin.attachment, std::max(start & -kGranuleBytes, pin.offset & -page),
                     std::min(round_up(end, kGranuleBytes), round_up(pin.offset + pin.size, page))};
  const uint64_t most_bytes = std::max(kMergedTimes * (wanted.end - wanted.start), kMergedBytes);
  const std::lock_guard lock(locked().mutex);
  auto& ranges = locked().ranges;
  for (auto range = ranges.begin(); range != ranges.end(); ++range) {
    if (!range->is_of(pin.attachment) || range->end <= start || end <= range->start ||
        !range->is_valid()) {
      continue;
    }
    if (range->start <= start && end <= range->end) {
      ranges.splice(ranges.begin(), ranges, range);
      return *range;
    }
    const uint64_t low = std::min(range->start, wanted.start),
                   high = std::max(range->end, wanted.end);
    if (high - low <= most_bytes) wanted.start = low, wanted.end = high;
  }
  return wanted;
}

// Each has a mapping of its own, since two registrations may not share an address.
bool register_range(Device& device, const Attachment& attachment, LockedRange& range) {
  const uint64_t size = range.end - range.start;
  range.releases = attachment.table.page_releases(range.start, size);
  std::shared_ptr<Mapping> mapping;
  try {
    mapping = map_ranges(attachment.arena_fd(), {{range.start, size}}, Access::kWrite);
  } catch (const std::system_error&) {
    return false;
  }
  void* const data = range.data = mapping->data();
  if (Scope(device).driver.attempt(&Calls::host_register, data, size, kHostRegisterPortable))
    return false;
  range.registration = release_later(device, [mapping, data](const Scope& scope) {
    scope.driver.call(&Calls::host_unregister, data);
  });
  return true;
}

void remember(const LockedRange& range) {
  const auto attachment = range.attachment.lock();
  const std::lock_guard lock(locked().mutex);
  auto& ranges = locked().ranges;
  ranges.remove_if([&](const LockedRange& old) {
    return old.is_of(attachment) && range.start <= old.start && old.end <= range.end;
  });
  ranges.push_front(range);
  if (ranges.size() > kMostRanges) ranges.pop_back();
  if (!std::exchange(locked().is_watched, true)) defer(drop_invalid);
}

}  // namespace

std::optional<Region> lock_pages(Device& device, const Region& region) {
  if (!region.pin || region.owner || !region.size || Driver::forked()) return std::nullopt;
  const Attachment& attachment = *region.pin->attachment;
  const uint64_t start = attachment.offset_of(region.data);
  LockedRange range = find_range(*region.pin, start, start + region.size);
  if (!range.registration) {
    if (!register_range(device, attachment, range)) return std::nullopt;
    remember(range);
  }
  return Region{range.data + (start - range.start), region.size, region.writable, nullptr,
                range.registration};
}

}  // namespace bridge::gpu
