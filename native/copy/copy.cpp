#include "copy/copy.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>
#include <stdexcept>
#include <type_traits>

#include "copy/streaming.hpp"
#include "copy/thread_pool.hpp"
#include "os/os.hpp"

namespace bridge {
namespace {

constexpr uint64_t kStreamingRunBytes = 4096;
constexpr uint64_t kPartBytes = 256 << 10;
constexpr unsigned kMaxThreads = 4;  // memory bandwidth runs out about here

// Waking a helper takes about as long as copying this much. `benchmarks/copies.py` measures both.
constexpr uint64_t kBytesPerThread = 1 << 20;

// While source and destination both fit in the last cache, the reader will find the data there.
uint64_t streaming_bytes() {
  static const uint64_t bytes = std::clamp<uint64_t>(last_cache_bytes() / 2, 4 << 20, 32 << 20);
  return bytes;
}

inline void copy_run(std::byte* to, const std::byte* from, uint64_t size, bool streaming) {
  if (streaming && size >= kStreamingRunBytes) return copy_streaming(to, from, size);
  std::memcpy(to, from, size);
}

using Axis = std::pair<int64_t, int64_t>;  // extent and stride

// `run` is a std::integral_constant for the common sizes, which makes each copy one instruction.
template <typename Size>
void copy_plane_of(std::byte* to, const std::byte* from, Axis rows, Axis columns, Size run,
                   bool streaming) {
  for (int64_t row = 0; row < rows.first; ++row) {
    for (int64_t column = 0; column < columns.first; ++column, to += run) {
      copy_run(to, from + row * rows.second + column * columns.second, run, streaming);
    }
  }
}

void copy_plane(std::byte* to, const std::byte* from, Axis rows, Axis columns, uint64_t run,
                bool streaming) {
  const auto of = [&](auto size) { copy_plane_of(to, from, rows, columns, size, streaming); };
  switch (run) {
    case 1: return of(std::integral_constant<uint64_t, 1>());
    case 2: return of(std::integral_constant<uint64_t, 2>());
    case 4: return of(std::integral_constant<uint64_t, 4>());
    case 8: return of(std::integral_constant<uint64_t, 8>());
    case 16: return of(std::integral_constant<uint64_t, 16>());
    default: return of(run);
  }
}

}  // namespace

StridedView::StridedView(const std::byte* first, std::vector<int64_t> shape,
                         std::vector<int64_t> strides, int64_t item_bytes)
    : first_(first) {
  if (shape.size() != strides.size() || item_bytes < 0 ||
      std::any_of(shape.begin(), shape.end(), [](int64_t extent) { return extent < 0; })) {
    throw std::invalid_argument("shape and strides do not describe a tensor");
  }
  if (item_bytes == 0 || std::count(shape.begin(), shape.end(), 0)) return;

  int64_t size = item_bytes, run = item_bytes, low = 0, high = item_bytes, span = 0;
  bool overflow = false;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t extent = shape[axis], stride = strides[axis];
    int64_t reach = 0, whole = 0;
    overflow = overflow || __builtin_mul_overflow(size, extent, &size) ||
               __builtin_mul_overflow(extent - 1, stride, &reach) ||
               __builtin_add_overflow(reach < 0 ? low : high, reach, reach < 0 ? &low : &high);
    if (overflow || extent == 1) continue;
    if (axes_.empty() && stride == run) {
      run *= extent;
    } else if (!axes_.empty() &&
               !__builtin_mul_overflow(axes_.back().first, axes_.back().second, &whole) &&
               stride == whole) {
      axes_.back().first *= extent;
    } else {
      axes_.emplace_back(extent, stride);
    }
  }
  if (overflow || __builtin_sub_overflow(high, low, &span)) {
    throw std::invalid_argument("shape and strides overflow 64 bits");
  }
  size_ = static_cast<uint64_t>(size);
  run_ = static_cast<uint64_t>(run);
  below_ = static_cast<uint64_t>(-low);
  span_ = static_cast<uint64_t>(span);
}

void StridedView::gather(std::byte* destination, uint64_t from, uint64_t count,
                         bool streaming) const {
  if (axes_.empty()) return copy_run(destination, first_ + from, count, streaming);
  // As many whole rows at a time as there are, so that short rows need no division each.
  const Axis columns = axes_[0], rows = axes_.size() > 1 ? axes_[1] : Axis{1, 0};
  while (count > 0) {
    const uint64_t inside = from % run_;
    const auto first = static_cast<int64_t>(from / run_), runs = static_cast<int64_t>(count / run_);
    const std::byte* source = first_;
    int64_t rest = first;
    for (const auto& [extent, stride] : axes_) {
      source += rest % extent * stride;
      rest /= extent;
    }
    uint64_t copied;
    if (inside > 0 || runs == 0) {
      copied = std::min(count, run_ - inside);
      copy_run(destination, source + inside, copied, streaming);
    } else {
      const int64_t width = std::min(columns.first - first % columns.first, runs);
      const int64_t rows_left = rows.first - first / columns.first % rows.first;
      const int64_t height = width < columns.first ? 1 : std::min(rows_left, runs / width);
      copy_plane(destination, source, {height, rows.second}, {width, columns.second}, run_,
                 streaming);
      copied = static_cast<uint64_t>(height * width) * run_;
    }
    destination += copied;
    from += copied;
    count -= copied;
  }
}

CopyMethod CopyMethod::choose(uint64_t size, bool cold) {
  if (size < 2 * kBytesPerThread) return {1, false};
  const auto threads = std::min<uint64_t>({size / kBytesPerThread, usable_cpus(), kMaxThreads});
  // Fresh pages are in the cache already.
  return {static_cast<unsigned>(threads), size >= streaming_bytes() && !cold};
}

void StridedView::copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold,
                          CopyMethod method) const {
  if (from > size_ || count > size_ - from) throw std::out_of_range("copy passes the tensor's end");
  if (count == 0) return;
  if (method.threads <= 1 && !cold) return gather(destination, from, count, method.streaming);
  std::atomic<uint64_t> next{0};
  std::atomic<bool> exhausted{false};
  // Threads take parts in turn, so a slow one delays little. Cold parts are whole huge pages.
  const uint64_t step = cold || method.streaming ? kHugePageBytes : kPartBytes;
  const uint64_t lead = reinterpret_cast<uintptr_t>(destination) % step;
  run_with_helpers(std::max(method.threads, 1u) - 1, [&] {
    for (uint64_t start; !exhausted && (start = next.fetch_add(step)) < lead + count;) {
      const uint64_t at = std::max(start, lead) - lead;
      const uint64_t part = std::min(start + step - lead, count) - at;
      if (cold && !populate(destination + at, part)) {
        exhausted = true;
      } else {
        gather(destination + at, from + at, part, method.streaming);
      }
    }
  });
  if (exhausted) throw std::bad_alloc();
}

}  // namespace bridge
