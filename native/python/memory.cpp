// Region as a Python buffer, and the strided copy.
#include "attachment.hpp"
#include "bindings.hpp"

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

// What NumPy's `__array_struct__` capsule points to. Unlike the buffer protocol it covers every
// dtype.
struct ArrayInterface {
  int two;
  int ndim;
  char kind;
  int item_bytes;
  int flags;
  Py_intptr_t* shape;
  Py_intptr_t* strides;
  void* data;
};

Strided of_array(nb::handle array) {
  const nb::object capsule = array.attr("__array_struct__");
  const auto* info = static_cast<ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  if (!info) throw nb::python_error();
  return {StridedView(static_cast<std::byte*>(info->data), {info->shape, info->shape + info->ndim},
                      {info->strides, info->strides + info->ndim}, info->item_bytes),
          nb::borrow(array)};
}

Strided of_region(nb::handle_t<Region> owner, const std::vector<int64_t>& shape,
                  const std::vector<int64_t>& strides, int64_t item_bytes) {
  const Region& region = nb::cast<const Region&>(owner);
  const StridedView extent(region.data, shape, strides, item_bytes);
  if (extent.span() > region.size)
    throw std::invalid_argument("the tensor passes its region's end");
  return {StridedView(region.data + extent.below(), shape, strides, item_bytes), nb::borrow(owner)};
}

void copy_to(const Strided& source, const Region& destination, uint64_t from, bool cold) {
  if (!destination.writable) throw std::invalid_argument("the destination is read-only");
  std::optional<GilReleased> released;
  if (destination.size > kCopyWithGilBytes) released.emplace();
  source.view.copy_to(destination.data, from, destination.size, cold);
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::class_<Region>(module, "Region", nb::type_slots(region_slots))
      .def_static("allocate", &Region::allocate)
      .def_prop_ro("address",
                   [](const Region& self) { return reinterpret_cast<uintptr_t>(self.data); })
      .def_ro("size", &Region::size)
      .def_ro("writable", &Region::writable)
      .def_prop_ro("in_arena", [](const Region& self) { return self.pin != nullptr; })
      .def_prop_ro("is_cold", [](const Region& self) { return self.pin && self.pin->is_cold(); })
      .def("slice", &Region::slice)
      .def("as_read_only",
           [](Region self) {
             self.writable = false;
             return self;
           })
      .def("as_writable", &Attachment::writable)
      .def("copy_on_write",
           [](const Region& self) { return Attachment::remap(self, Access::kCopyOnWrite); })
      .def(
          "populate",
          [](const Region& self) {
            if (!populate(self.data, self.size)) throw std::bad_alloc();
          },
          WithoutGil());

  nb::class_<Strided>(module, "Strided")
      .def_static("of_array", &of_array)
      .def_static("of_region", &of_region)
      .def_prop_ro("size", [](const Strided& self) { return self.view.size(); })
      .def("copy_to", &copy_to)
      .def(
          "copy_by",
          [](const Strided& self, const Region& to, unsigned threads, bool streaming) {
            if (!to.writable) throw std::invalid_argument("the destination is read-only");
            self.view.copy_to(to.data, 0, to.size, false, {threads, streaming});
          },
          WithoutGil());
}

}  // namespace bridge::python
