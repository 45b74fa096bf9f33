// A run of bytes together with whatever keeps them valid.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "os/os.hpp"

namespace bridge {

class Pin;

// Copies share ownership. The last one may be dropped on any thread, without Python's GIL, unless
// `owner` came from a foreign DLPack capsule.
struct Region {
  std::byte* data = nullptr;
  uint64_t size = 0;
  bool writable = false;
  std::shared_ptr<Pin> pin;     // set when the bytes are an arena block's
  std::shared_ptr<void> owner;  // set when they live anywhere but in a mapping of the whole arena

  // Uninitialised private memory, 64-byte aligned.
  static Region allocate(uint64_t size);

  // Throws std::out_of_range.
  Region slice(uint64_t offset, uint64_t length) const;
};

// Pinned bytes in one of the GPU segments. `gpu/memory.hpp` gives them an address.
struct DeviceBlock {
  std::shared_ptr<Pin> pin;
  uint64_t start;  // a segment and an offset in it, as in the table's blocks
  uint64_t size;
};

using Buffer = std::variant<Region, DeviceBlock>;

// Throws std::system_error if this process has few mappings left.
std::shared_ptr<Mapping> map_ranges(int fd, const std::vector<Range>& ranges, Access access);

// These take arena memory, and throw std::invalid_argument for any other. Only one copies it.

// The same bytes, where all who have them as mutable see a write.
Region as_mutable(const Region& region);
// For bytes that only this process has. A write to them stays its own even after a fork. If they
// cannot be written in place, it gives what `as_private` does.
Region as_own(const Region& region);
// The same bytes, where nothing can write to them.
Region as_read_only(const Region& region);
// The read-only bytes that a copy-on-write region was mapped from, without its writes.
Region as_stored(const Region& region);
// The same bytes through a mapping in which a write reaches nobody else.
Region copy_on_write(const Region& region);
// The same, but it copies a few bytes, which is quicker, or any that cannot be mapped.
Region as_private(const Region& region);
// Takes its pages out of the mapping that they were written through. The system counts a page as
// resident once for each mapping that has it. The bytes stay as they are.
void unmap_writable_pages(const Region& region);
// The regions one after another in a new mapping. They must meet at page boundaries.
bool can_join(const std::vector<Region>& regions);
Region join(const std::vector<Region>& regions);

}  // namespace bridge
