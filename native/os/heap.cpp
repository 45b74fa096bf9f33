#include "os/heap.hpp"

#include <malloc.h>

#include <cstdlib>
#include <initializer_list>

namespace bridge {

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void trim_on_free([[maybe_unused]] bool is_on) {
#ifdef __GLIBC__
  for (const char* tuning :
       {"GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"}) {
    if (getenv(tuning)) return;
  }
  // Setting either stops glibc from raising them as large blocks are freed, so they end where that
  // would have taken them.
  constexpr int kLeastBytes = 128 << 10, kMostMappedFromBytes = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kMostMappedFromBytes);
  mallopt(M_TRIM_THRESHOLD, is_on ? kLeastBytes : 2 * kMostMappedFromBytes);
  // A small block that waits in a fast bin would keep its neighbours from reaching the heap's end.
  constexpr int kUsualFastBytes = 16 * sizeof(size_t);
  mallopt(M_MXFAST, is_on ? 0 : kUsualFastBytes);
#endif
}

}  // namespace bridge
