// Copies with non-temporal stores, which skip reading the destination into the cache first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bridge {

// A plain memcpy where the CPU has no such stores. Thread-safe.
void copy_streaming(std::byte* to, const std::byte* from, uint64_t size);

}  // namespace bridge
