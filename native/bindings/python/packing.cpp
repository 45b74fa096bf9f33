#include "packing.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "session/placement.hpp"

namespace bridge::python {
namespace {

constexpr uint64_t kItemAlignment = 16;

bool is_dense(PyArrayObject* array) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    if (PyArray_DIM(array, axis) > 1)
      axes.emplace_back(PyArray_STRIDE(array, axis), PyArray_DIM(array, axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t expected = PyArray_ITEMSIZE(array);
  return std::all_of(axes.begin(), axes.end(), [&](const auto& axis) {
    return axis.first == std::exchange(expected, expected * axis.second);
  });
}

}  // namespace

Packing::Packing(std::vector<nb::object> arrays, const std::vector<uint64_t>& other_sizes)
    : offsets(arrays.size()), arrays_(std::move(arrays)) {
  const std::vector<size_t> part_of = find_parts();
  std::vector<uint64_t> sizes;
  for (const Part& part : parts_) sizes.push_back(part.offset + part.view.size());
  sizes.insert(sizes.end(), other_sizes.begin(), other_sizes.end());
  Placement placement = place_leaves(sizes);
  buffer_sizes = std::move(placement.buffer_sizes);
  for (size_t i = 0; i < parts_.size(); ++i) parts_[i].offset += placement.offsets[i];
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (part_of[i] != kEmpty) offsets[i] += parts_[part_of[i]].offset;
  }
  other_offsets.assign(placement.offsets.end() - static_cast<ptrdiff_t>(other_sizes.size()),
                       placement.offsets.end());
  for (size_t i = 0; i < other_sizes.size(); ++i)
    parts_.push_back({StridedView(nullptr, other_sizes[i]), other_offsets[i], false});
  const auto is_before = [](const Part& a, const Part& b) { return a.offset < b.offset; };
  if (!std::is_sorted(parts_.begin(), parts_.end(), is_before))
    std::sort(parts_.begin(), parts_.end(), is_before);
}

std::vector<std::pair<uint64_t, Strided>> Packing::parts() const {
  const nb::object owner = nb::cast(arrays_);
  std::vector<std::pair<uint64_t, Strided>> found;
  for (const Part& part : parts_) {
    if (part.is_array) found.emplace_back(part.offset, Strided{part.view, owner});
  }
  return found;
}

void Packing::copy_to(const std::vector<Region>& blocks) const {
  uint64_t total = 0;
  for (size_t i = 0; i < buffer_sizes.size(); total += buffer_sizes[i++]) {
    if (!blocks.at(i).writable || blocks[i].size < buffer_sizes[i])
      throw std::invalid_argument("the block is unfit");
  }
  std::optional<GilReleased> released;
  if (total > kCopyWithGilBytes) released.emplace();
  auto part = parts_.begin();
  for (uint64_t i = 0, start = 0; i < buffer_sizes.size(); start += buffer_sizes[i++]) {
    const Region& block = blocks[i];
    if (is_cold(block) && !populate(block.data, block.size)) throw std::bad_alloc();
    uint64_t end = 0;
    for (; part != parts_.end() && part->offset < start + buffer_sizes[i]; ++part) {
      const uint64_t at = part->offset - start;
      std::memset(block.data + end, 0, at - end);
      if (part->is_array) part->view.copy_to(block.data + at, 0, part->view.size(), false);
      end = at + part->view.size();
    }
    std::memset(block.data + end, 0, buffer_sizes[i] - end);
  }
}

// Gives each array's part, and sets `offsets` to where each array is in its part.
std::vector<size_t> Packing::find_parts() {
  struct Dense {
    const std::byte* data;
    uint64_t size;
    size_t position;
  };
  using Axes = std::vector<int64_t>;
  std::vector<size_t> part_of(offsets.size(), kEmpty);
  std::vector<Dense> dense;
  dense.reserve(offsets.size()), parts_.reserve(offsets.size());
  std::map<std::tuple<const std::byte*, int64_t, Axes, Axes>, size_t> scattered;
  for (size_t i = 0; i < offsets.size(); ++i) {
    PyArrayObject* const array = numpy::as_array(arrays_[i]);
    const auto* const data = static_cast<const std::byte*>(PyArray_DATA(array));
    const auto size = static_cast<uint64_t>(PyArray_NBYTES(array));
    if (size == 0) continue;
    if (PyArray_IS_C_CONTIGUOUS(array) || is_dense(array)) {
      dense.push_back({data, size, i});
      if (!PyArray_IS_C_CONTIGUOUS(array)) reordered.push_back(i);
      continue;
    }
    const npy_intp *shape = PyArray_DIMS(array), *strides = PyArray_STRIDES(array);
    const int ndim = PyArray_NDIM(array);
    const auto [known, is_new] = scattered.try_emplace(
        {data, PyArray_ITEMSIZE(array), Axes(shape, shape + ndim), Axes(strides, strides + ndim)},
        parts_.size());
    if (is_new) parts_.push_back({numpy::elements_of(array), 0});
    part_of[i] = known->second;
  }

  std::sort(dense.begin(), dense.end(), [](auto& a, auto& b) { return a.data < b.data; });
  for (auto first = dense.begin(), last = first; first != dense.end(); first = last) {
    const std::byte* end = first->data + first->size;
    for (++last; last != dense.end() && last->data < end; ++last)
      end = std::max(end, last->data + last->size);
    for (auto member = first; member != last; ++member) {
      part_of[member->position] = parts_.size();
      offsets[member->position] = static_cast<uint64_t>(member->data - first->data);
    }
    const bool staggered = last[-1].data != first->data;  // then each must stay aligned
    parts_.push_back({StridedView(first->data, static_cast<uint64_t>(end - first->data)),
                      staggered ? reinterpret_cast<uintptr_t>(first->data) % kItemAlignment : 0});
  }

  // In the order of the arrays and not of their addresses, so that like trees get like indexes.
  std::vector<Part> in_order;
  in_order.reserve(parts_.size());
  std::vector<size_t> moved_to(parts_.size(), kEmpty);
  for (size_t& part : part_of) {
    if (part == kEmpty) continue;
    if (moved_to[part] == kEmpty)
      moved_to[part] = in_order.size(), in_order.push_back(std::move(parts_[part]));
    part = moved_to[part];
  }
  parts_ = std::move(in_order);
  return part_of;
}

void bind_packing(nb::module_& module) {
  nb::class_<Placement>(module, "Placement")
      .def_ro("offsets", &Placement::offsets)
      .def_ro("buffer_sizes", &Placement::buffer_sizes);
  module.def("place_leaves", &place_leaves);
}

}  // namespace bridge::python
