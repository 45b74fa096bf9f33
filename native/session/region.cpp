#include "session/region.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <system_error>

#include "session/attachment.hpp"

namespace bridge {
namespace {

Attachment& attachment_of(const Region& region) {
  if (!region.pin) throw std::invalid_argument("not arena memory");
  return *region.pin->attachment;
}

// The worker reads this flag only once it has seen the pin go.
void allow_writes(const Region& region) {
  const Attachment& attachment = attachment_of(region);
  Atomic& flags = attachment.table.block(region.pin->block).flags;
  if (flags.load(std::memory_order_relaxed) & Block::kClean) flags &= ~uint64_t{Block::kClean};
}

}  // namespace

// The rest of the process needs mappings too, and crashes rather than fails without them.
std::shared_ptr<Mapping> map_ranges(int fd, const std::vector<Range>& ranges, Access access) {
  static std::atomic<uint64_t> in_use{0};
  const uint64_t count = ranges.size();
  if (in_use.load() + count > max_mappings() / 4 * 3)
    throw std::system_error(ENOMEM, std::generic_category(), "mmap");
  auto* const mapping = new Mapping(fd, ranges, access);
  in_use += count;
  return {mapping, [count](Mapping* unused) { delete unused, in_use -= count; }};
}

Region Region::allocate(uint64_t size) {
  const bool huge = size >= 2 * kHugePageBytes;
  void* memory = nullptr;
  if (posix_memalign(&memory, huge ? kHugePageBytes : 64, std::max<uint64_t>(size, 1)) != 0) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(memory, size, MADV_HUGEPAGE);  // page faults cost more than filling it does
#endif
  return {static_cast<std::byte*>(memory), size, true, nullptr, {memory, std::free}};
}

Region Region::slice(uint64_t offset, uint64_t length) const {
  if (offset > size || length > size - offset) throw std::out_of_range("slice passes the region");
  return {data + offset, length, writable, pin, owner};
}

Region as_mutable(const Region& region) {
  allow_writes(region);
  Attachment& attachment = attachment_of(region);
  const Lock lock(Attachment::mutex());
  attachment.pins.held(*region.pin).is_mutable = true;
  return attachment.region_at(attachment.offset_of(region.data), region.size, true, region.pin);
}

Region as_own(const Region& region) {
  allow_writes(region);
  std::optional<Region> own = attachment_of(region).writers.as_own(region);
  return own ? std::move(*own) : as_private(region);
}

Region as_read_only(const Region& region) {
  const Attachment& attachment = attachment_of(region);
  return attachment.region_at(attachment.offset_of(region.data), region.size, false, region.pin);
}

Region as_stored(const Region& region) {
  const std::byte* const stored = PrivateMappings::mapped_from(region.data, region.size);
  return as_read_only({const_cast<std::byte*>(stored), region.size, false, region.pin, nullptr});
}

Region copy_on_write(const Region& region) {
  return attachment_of(region).private_mappings.map(region);
}

Region as_private(const Region& region) {
  constexpr uint64_t kMostCopiedBytes = 32 << 10;
  try {
    if (region.size > kMostCopiedBytes) return copy_on_write(region);
  } catch (const std::system_error&) {
  }
  Region copy = Region::allocate(region.size);
  std::copy_n(region.data, region.size, copy.data);
  return copy;
}

void unmap_writable_pages(const Region& region) {
  Attachment& attachment = attachment_of(region);
  const Pages pages = Pages::around(attachment.offset_of(region.data), region.size);
  const Lock lock(Attachment::mutex());
  attachment.writers.shared.unmap_pages(pages);
}

bool can_join(const std::vector<Region>& regions) {
  return std::all_of(regions.begin(), regions.end(), [&](const Region& region) {
    return region.size && attachment_of(region).offset_of(region.data) % page_size() == 0 &&
           (region.size % page_size() == 0 || &region == &regions.back());
  });
}

Region join(const std::vector<Region>& regions) {
  const Attachment& attachment = attachment_of(regions.at(0));
  std::vector<Range> ranges;
  uint64_t size = 0;
  bool writable = true;
  for (const Region& region : regions) {
    ranges.emplace_back(attachment.offset_of(region.data), region.size);
    size += region.size;
    writable = writable && region.writable;
  }
  const auto mapping =
      map_ranges(attachment.arena_fd(), ranges, writable ? Access::kWrite : Access::kRead);
  using Owner = std::pair<std::vector<Region>, std::shared_ptr<Mapping>>;
  return Region{mapping->data(), size, writable, nullptr,
                std::make_shared<Owner>(regions, mapping)};
}

}  // namespace bridge
