#include "copy/streaming.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "os/os.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace bridge {

#ifdef __x86_64__
namespace {

__attribute__((target("avx2"))) void stream_avx2(std::byte* to, const std::byte* from,
                                                 uint64_t size, uint64_t places) {
  const uint64_t lead = std::min<uint64_t>(size, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(to, from, lead);
  const uint64_t share = (size - lead) / (128 * places) * 128, end = lead + places * share;
  for (uint64_t step = lead; step < lead + share; step += 128) {
    for (uint64_t place = step; place < end; place += share) {
      const auto* source = reinterpret_cast<const __m256i*>(from + place);
      auto* target = reinterpret_cast<__m256i*>(to + place);
      const __m256i a = _mm256_loadu_si256(source), b = _mm256_loadu_si256(source + 1);
      const __m256i c = _mm256_loadu_si256(source + 2), d = _mm256_loadu_si256(source + 3);
      _mm256_stream_si256(target, a);
      _mm256_stream_si256(target + 1, b);
      _mm256_stream_si256(target + 2, c);
      _mm256_stream_si256(target + 3, d);
    }
  }
  _mm_sfence();  // these stores are not ordered by the seal that follows
  std::memcpy(to + end, from + end, size - end);
}

// Copying at several places at once keeps more reads in flight. Four are the fastest on Zen 2, and
// take three times as long as two on Zen 3. So the first large runs try each number, and are timed.
constexpr uint64_t kPlaces[] = {1, 2, 4};
constexpr uint64_t kChoices = std::size(kPlaces), kTrials = 8 * kChoices, kTrialBytes = 1 << 20;

std::atomic<uint64_t> trials{0};
std::atomic<uint64_t> best_rate[kChoices];  // in bytes a microsecond

}  // namespace
#endif

void copy_streaming(std::byte* to, const std::byte* from, uint64_t size) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    if (size < kTrialBytes || trials.load() >= kTrials) {
      const auto* const best = std::max_element(best_rate, best_rate + kChoices);
      return stream_avx2(to, from, size, kPlaces[best - best_rate]);
    }
    const uint64_t choice = trials++ % kChoices, started_ns = now_ns();
    stream_avx2(to, from, size, kPlaces[choice]);
    const uint64_t rate = 1000 * size / (now_ns() - started_ns + 1);
    if (rate > best_rate[choice]) best_rate[choice] = rate;
    return;
  }
#endif
  std::memcpy(to, from, size);
}

}  // namespace bridge
