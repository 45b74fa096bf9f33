// Undoes writes to a copy-on-write mapping, so that it shows its file again. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bridge {

// Drops the pages of this range that have been copied, whoever wrote to them. The range is whole
// pages. False if the system does not say which those are, or will not drop them.
bool drop_written_pages(std::byte* data, uint64_t size);

}  // namespace bridge
