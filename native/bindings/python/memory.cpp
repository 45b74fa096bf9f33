// Region as a Python buffer, and the strided copy.
#include <cstring>

#include "numpy.hpp"
#include "os/private_pages.hpp"

namespace bridge::python {
namespace {

int get_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  if (!nb::inst_ready(self)) {
    PyErr_SetString(PyExc_BufferError, "the region is not initialised");
    return -1;
  }
  const Region& region = *nb::inst_ptr<Region>(self);
  return PyBuffer_FillInfo(buffer, self, region.data, static_cast<Py_ssize_t>(region.size),
                           !region.writable, flags);
}

PyType_Slot region_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}};

int get_packed_buffer(PyObject* self, Py_buffer* buffer, int flags) {
  if (!nb::inst_ready(self) || !nb::inst_ptr<Strided>(self)->view.is_packed()) {
    PyErr_SetString(PyExc_BufferError, "the elements are not packed");
    return -1;
  }
  const StridedView& view = nb::inst_ptr<Strided>(self)->view;
  return PyBuffer_FillInfo(buffer, self, const_cast<std::byte*>(view.lowest()),
                           static_cast<Py_ssize_t>(view.size()), true, flags);
}

PyType_Slot strided_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_packed_buffer)},
                               {0, nullptr}};

Strided of_array(nb::handle array) {
  return {numpy::elements_of(numpy::as_array(array)), nb::borrow(array)};
}

Strided of_region(nb::handle_t<Region> owner, const std::vector<int64_t>& shape,
                  const std::vector<int64_t>& strides, int64_t item_bytes) {
  const Region& region = nb::cast<const Region&>(owner);
  const StridedView extent(region.data, shape, strides, item_bytes);
  if (extent.span() > region.size)
    throw std::invalid_argument("the tensor passes its region's end");
  return {StridedView(region.data + extent.below(), shape, strides, item_bytes), nb::borrow(owner)};
}

// Copies tensor data: the arrays one after another, by the method that suits their total. It takes
// one thread, since its callers are a loader's workers, which run side by side.
void stack(const std::vector<nb::object>& arrays, const Region& to) {
  std::vector<StridedView> sources;
  uint64_t total = 0;
  for (const nb::object& array : arrays)
    total += sources.emplace_back(numpy::elements_of(numpy::as_array(array))).size();
  if (!to.writable || total != to.size) throw std::invalid_argument("the destination is unfit");
  const GilReleased released;
  if (is_cold(to) && !populate(to.data, to.size)) throw std::bad_alloc();
  const CopyMethod method{1, CopyMethod::choose(total, false).streaming};
  std::byte* at = to.data;
  for (const StridedView& source : sources)
    source.copy_to(std::exchange(at, at + source.size()), 0, source.size(), false, method);
}

// Whether its packed form is these bytes.
bool equals(const Strided& self, const Region& packed) {
  constexpr uint64_t kPieceBytes = 128 << 10;  // which stay in the cache
  if (self.view.size() != packed.size) return false;
  const Region piece = Region::allocate(kPieceBytes);
  for (uint64_t at = 0; at < packed.size; at += kPieceBytes) {
    const uint64_t size = std::min(kPieceBytes, packed.size - at);
    self.view.copy_to(piece.data, at, size, false, {1, false});
    if (std::memcmp(piece.data, packed.data + at, size) != 0) return false;
  }
  return true;
}

}  // namespace

void copy_elements(const StridedView& source, const Region& destination, uint64_t from, bool cold) {
  if (!destination.writable) throw std::invalid_argument("the destination is read-only");
  std::optional<GilReleased> released;
  if (destination.size > kCopyWithGilBytes) released.emplace();
  source.copy_to(destination.data, from, destination.size, cold);
}

void bind_memory(nb::module_& module) {
  nb::class_<Region>(module, "Region", nb::type_slots(region_slots), nb::is_weak_referenceable())
      .def_static("allocate", &Region::allocate)
      .def_prop_ro("address",
                   [](const Region& self) { return reinterpret_cast<uintptr_t>(self.data); })
      .def_ro("size", &Region::size)
      .def_ro("writable", &Region::writable)
      .def_prop_ro("in_arena", [](const Region& self) { return self.pin != nullptr; })
      .def_prop_ro("is_cold", &is_cold)
      .def_prop_ro("block", [](const Region& self) { return self.pin ? self.pin->block : 0; })
      .def("slice", &Region::slice)
      .def("as_read_only",
           [](Region self) {
             self.writable = false;
             return self.pin && !self.owner ? as_read_only(self) : self;
           })
      .def("as_writable",
           [](Region self) {
             self.writable = true;
             return self.pin && !self.owner ? as_mutable(self) : self;
           })
      .def(
          "is_unwritten", [](const Region& self) { return is_unwritten(self.data, self.size); },
          WithoutGil())
      .def("as_stored", &as_stored)
      .def("as_own", &as_own)
      .def("copy_on_write", &copy_on_write)
      .def("unmap_writable_pages", &unmap_writable_pages, WithoutGil())
      .def(
          "populate",
          [](const Region& self) {
            if (!populate(self.data, self.size)) throw std::bad_alloc();
          },
          WithoutGil());

  module.def("stack", &stack);
  nb::class_<Strided>(module, "Strided", nb::type_slots(strided_slots))
      .def_static("of_array", &of_array)
      .def_static("of_region", &of_region)
      .def_prop_ro("size", [](const Strided& self) { return self.view.size(); })
      .def_prop_ro("is_packed", [](const Strided& self) { return self.view.is_packed(); })
      .def(
          "discard_pages",
          [](const Strided& self) {
            if (!self.view.is_packed()) throw std::invalid_argument("the elements are not packed");
            discard_pages(self.view.lowest(), self.view.size());
          },
          WithoutGil())
      .def("equals", &equals, WithoutGil())
      .def("copy_to", [](const Strided& self, const Region& to, uint64_t from,
                         bool cold) { copy_elements(self.view, to, from, cold); })
      .def(
          "copy_by",
          [](const Strided& self, const Region& to, unsigned threads, bool streaming) {
            if (!to.writable) throw std::invalid_argument("the destination is read-only");
            self.view.copy_to(to.data, 0, to.size, false, {threads, streaming});
          },
          WithoutGil());
}

}  // namespace bridge::python
