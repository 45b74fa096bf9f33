// A run of bytes together with whatever keeps them valid.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace bridge {

class Pin;

// Copies share ownership. The last one may be dropped on any thread, without Python's GIL, unless
// `owner` came from a foreign DLPack capsule.
struct Region {
  std::byte* data = nullptr;
  uint64_t size = 0;
  bool writable = false;
  std::shared_ptr<Pin> pin;     // set when the bytes are an arena block's
  std::shared_ptr<void> owner;  // set when they live anywhere but in a kept mapping

  // Uninitialised private memory, 64-byte aligned.
  static Region allocate(uint64_t size);

  // Throws std::out_of_range.
  Region slice(uint64_t offset, uint64_t length) const;
};

}  // namespace bridge
