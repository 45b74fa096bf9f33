// The one place where tensor bytes are copied. Thread-safe; touches no Python object.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace bridge {

// How to make one copy.
struct CopyMethod {
  unsigned threads;
  bool streaming;  // with non-temporal stores where the CPU has them, and otherwise plainly

  // The fastest for that many bytes, by this CPU's caches and the cores that we may use.
  static CopyMethod choose(uint64_t size, bool cold);
};

// Borrows memory laid out by a shape and byte strides, and reads it as one run in row-major order.
class StridedView {
 public:
  // Throws std::invalid_argument on a negative extent or on sizes that overflow.
  StridedView(const std::byte* first, std::vector<int64_t> shape, std::vector<int64_t> strides,
              int64_t item_bytes);

  StridedView(const std::byte* first, uint64_t size)
      : first_(first), size_(size), span_(size), run_(size) {}

  uint64_t size() const { return size_; }  // of the elements, packed
  const std::byte* lowest() const { return first_ - below_; }
  uint64_t below() const { return below_; }         // from the lowest byte to the first element
  uint64_t span() const { return span_; }           // from the lowest byte to past the highest
  bool is_packed() const { return axes_.empty(); }  // its bytes are its packed form, as they lie

  // Copies bytes [from, from + count) of the packed form. Large copies use several threads and
  // bypass the cache. `cold` says that the destination has no pages yet: they are then taken in
  // bulk, and std::bad_alloc is thrown where touching them would have raised a signal.
  void copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold) const {
    copy_to(destination, from, count, cold, CopyMethod::choose(count, cold));
  }
  void copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold,
               CopyMethod method) const;

 private:
  void gather(std::byte* destination, uint64_t from, uint64_t count, bool streaming) const;

  const std::byte* first_;
  uint64_t size_ = 0, below_ = 0, span_ = 0;
  uint64_t run_ = 0;                               // contiguous bytes at the innermost level
  std::vector<std::pair<int64_t, int64_t>> axes_;  // extent and stride of the rest, innermost first
};

}  // namespace bridge
