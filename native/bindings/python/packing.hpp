// The arrays of a tree, copied into its buffers in bulk.
#pragma once

#include "numpy.hpp"

namespace bridge::python {

// Where each array's bytes go. Dense arrays that overlap, as tied weights do, go there only once.
class Packing {
 public:
  // It also finds places for other leaves of these sizes, which the caller copies.
  Packing(std::vector<nb::object> arrays, const std::vector<uint64_t>& other_sizes);

  std::vector<uint64_t> offsets, other_offsets, buffer_sizes;
  std::vector<size_t> reordered;  // the arrays that keep their strides

  const std::vector<nb::object>& arrays() const { return arrays_; }
  // Each run of the arrays' bytes, and its offset. They borrow from the arrays, as this does.
  std::vector<std::pair<uint64_t, Strided>> parts() const;
  // Copies tensor data, and zeroes the gaps so that they show nothing of a block's last contents.
  void copy_to(const std::vector<Region>& blocks) const;

 private:
  static constexpr size_t kEmpty = SIZE_MAX;

  struct Part {
    StridedView view;
    uint64_t offset;
    bool is_array = true;
  };

  std::vector<size_t> find_parts();

  std::vector<nb::object> arrays_;
  std::vector<Part> parts_;
};

}  // namespace bridge::python
