// NumPy arrays in bulk: packing many into one block, and making them again from it.
#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "numpy.hpp"

namespace bridge::python {
namespace numpy {

void** api() {
  static void** table = nullptr;  // not by initialiser: importing may let another thread in
  if (!table) {
    const auto version = nb::cast<std::string>(nb::module_::import_("numpy").attr("__version__"));
    const nb::object core =
        nb::module_::import_(version.rfind("1.", 0) == 0 ? "numpy.core._multiarray_umath"
                                                         : "numpy._core._multiarray_umath");
    table =
        static_cast<void**>(PyCapsule_GetPointer(nb::getattr(core, "_ARRAY_API").ptr(), nullptr));
    if (!table) throw nb::python_error();
  }
  return table;
}

nb::object make_array(nb::handle dtype, const std::vector<Py_intptr_t>& shape, std::byte* data,
                      bool writable, nb::handle owner) {
  using New = PyObject* (*)(PyTypeObject*, PyObject*, int, const Py_intptr_t*, const Py_intptr_t*,
                            void*, int, PyObject*);
  using SetBase = int (*)(PyObject*, PyObject*);
  if (!PyObject_TypeCheck(dtype.ptr(), static_cast<PyTypeObject*>(api()[3]))) {
    throw nb::type_error("expected a dtype");
  }
  // Both steal the reference that they are given.
  nb::object array = nb::steal(reinterpret_cast<New>(api()[94])(
      array_type(), dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(), nullptr,
      data, writable ? kWriteable : 0, nullptr));
  if (!array || reinterpret_cast<SetBase>(api()[282])(array.ptr(), owner.inc_ref().ptr()) != 0) {
    throw nb::python_error();
  }
  return array;
}

void freeze(nb::handle x, bool in_arena) {
  if (!PyObject_TypeCheck(x.ptr(), array_type())) return;
  auto* const array = reinterpret_cast<Array*>(x.ptr());
  const Array* root = array;
  while (root->base && PyObject_TypeCheck(root->base, array_type())) {
    root = reinterpret_cast<Array*>(root->base);
  }
  if (root->base ? nb::isinstance<Region>(root->base) : in_arena && root->flags & kOwnsData) {
    array->flags &= ~kWriteable;
  }
}

}  // namespace numpy

namespace {

constexpr uint64_t kLeafAlignment = 64, kItemAlignment = 16;

uint64_t round_up(uint64_t value) { return (value + kLeafAlignment - 1) & -kLeafAlignment; }

// Where each array's bytes go. Dense arrays that overlap, as tied weights do, go there only once.
class Packing {
 public:
  // Each array's dtype has the item size at the same position of `item_bytes`.
  Packing(const nb::list& arrays, const std::vector<int64_t>& item_bytes)
      : arrays_(nb::steal<nb::list>(PySequence_List(arrays.ptr()))), offsets_(arrays.size()) {
    if (item_bytes.size() != offsets_.size())
      throw std::invalid_argument("one size for each array");
    struct Dense {
      const std::byte* data;
      uint64_t size;
      size_t position;
    };
    std::vector<Dense> dense;
    using Axes = std::vector<int64_t>;
    std::map<std::tuple<const std::byte*, int64_t, Axes, Axes>, uint64_t> scattered;
    dense.reserve(offsets_.size());
    for (size_t i = 0; i < offsets_.size(); ++i) {
      const numpy::Array* array = numpy::as_array(arrays_[i]);
      if (!array) throw nb::type_error("expected an ndarray");
      const Py_intptr_t *shape = array->shape, *strides = array->strides;
      const auto count =
          std::accumulate(shape, shape + array->ndim, int64_t{1}, std::multiplies<>());
      const auto size = static_cast<uint64_t>(count * item_bytes[i]);
      if (array->flags & numpy::kRowMajor || size == 0) {
        if (size) dense.push_back({array->data, size, i});
      } else if (is_dense(*array, item_bytes[i])) {
        dense.push_back({array->data, size, i});
        reordered_.push_back(i);
      } else {
        const std::vector<int64_t> extents(shape, shape + array->ndim),
            steps(strides, strides + array->ndim);
        const auto [known, is_new] =
            scattered.try_emplace({array->data, item_bytes[i], extents, steps});
        if (is_new) known->second = add(StridedView(array->data, extents, steps, item_bytes[i]), 0);
        offsets_[i] = known->second;
      }
    }
    std::sort(dense.begin(), dense.end(), [](auto& a, auto& b) { return a.data < b.data; });
    for (auto first = dense.begin(), last = first; first != dense.end(); first = last) {
      const std::byte* end = first->data + first->size;
      for (++last; last != dense.end() && last->data < end; ++last) {
        end = std::max(end, last->data + last->size);
      }
      const bool staggered = last[-1].data != first->data;  // then each must stay aligned
      const uint64_t lead =
          staggered ? reinterpret_cast<uintptr_t>(first->data) % kItemAlignment : 0;
      const uint64_t at =
          add(StridedView(first->data, static_cast<uint64_t>(end - first->data)), lead);
      for (auto member = first; member != last; ++member) {
        offsets_[member->position] = at + static_cast<uint64_t>(member->data - first->data);
      }
    }
  }

  uint64_t size() const { return round_up(end_); }
  const std::vector<uint64_t>& offsets() const { return offsets_; }
  const std::vector<size_t>& reordered() const { return reordered_; }  // these keep their strides

  // Each run of bytes in the order of its offset. They borrow from the arrays, as this does.
  std::vector<std::pair<Strided, uint64_t>> parts() const {
    std::vector<std::pair<Strided, uint64_t>> found;
    for (const auto& [view, offset] : parts_) found.emplace_back(Strided{view, arrays_}, offset);
    return found;
  }

  // Copies tensor data, and zeroes the gaps so that they show nothing of the block's last tenant.
  void copy_to(const Region& block, bool cold) const {
    if (!block.writable || block.size < size()) throw std::invalid_argument("the block is unfit");
    std::optional<GilReleased> released;
    if (size() > kCopyWithGilBytes) released.emplace();
    if (cold && !populate(block.data, size())) throw std::bad_alloc();
    uint64_t end = 0;
    for (const auto& [view, offset] : parts_) {
      std::memset(block.data + end, 0, offset - end);
      view.copy_to(block.data + offset, 0, view.size(), false);
      end = offset + view.size();
    }
    std::memset(block.data + end, 0, size() - end);
  }

 private:
  static bool is_dense(const numpy::Array& array, int64_t expected) {
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (int axis = 0; axis < array.ndim; ++axis) {
      if (array.shape[axis] > 1) axes.emplace_back(array.strides[axis], array.shape[axis]);
    }
    std::sort(axes.begin(), axes.end());
    return std::all_of(axes.begin(), axes.end(), [&](const auto& axis) {
      return axis.first == std::exchange(expected, expected * axis.second);
    });
  }

  uint64_t add(StridedView view, uint64_t lead) {
    const uint64_t offset = round_up(end_) + lead;
    if (offset >> 62 || view.size() >> 62) throw std::overflow_error("the arrays are too large");
    end_ = offset + view.size();
    parts_.emplace_back(std::move(view), offset);
    return offset;
  }

  nb::list arrays_;
  std::vector<uint64_t> offsets_;
  std::vector<size_t> reordered_;
  std::vector<std::pair<StridedView, uint64_t>> parts_;
  uint64_t end_ = 0;
};

}  // namespace

void bind_arrays(nb::module_& module) {
  module.def("freeze", &numpy::freeze);
  // The caller knows that the region is large enough.
  module.def("dense_array", [](nb::handle_t<Region> owner, nb::handle dtype,
                               const std::vector<Py_intptr_t>& shape) {
    const Region& region = *nb::inst_ptr<Region>(owner);
    return numpy::make_array(dtype, shape, region.data, region.writable, owner);
  });
  nb::class_<Packing>(module, "Packing")
      .def(nb::init<const nb::list&, const std::vector<int64_t>&>())
      .def_prop_ro("size", &Packing::size)
      .def_prop_ro("offsets", &Packing::offsets)
      .def_prop_ro("reordered", &Packing::reordered)
      .def("parts", &Packing::parts)
      .def("copy_to", &Packing::copy_to);
}

}  // namespace bridge::python
