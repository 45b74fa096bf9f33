#include "region.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "os.hpp"

namespace bridge {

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

}  // namespace bridge
