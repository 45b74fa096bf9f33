#define BRIDGE_DEFINES_NUMPY_API
#include "numpy.hpp"

namespace bridge::python::numpy {

void load() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
}

PyArrayObject* as_array(nb::handle x) {
  load();
  if (!PyArray_Check(x.ptr())) throw nb::type_error("expected an ndarray");
  return reinterpret_cast<PyArrayObject*>(x.ptr());
}

StridedView elements_of(PyArrayObject* array, const std::vector<int>& axes) {
  const auto* data = static_cast<const std::byte*>(PyArray_DATA(array));
  if (PyArray_IS_C_CONTIGUOUS(array) && axes.empty())
    return {data, static_cast<uint64_t>(PyArray_NBYTES(array))};
  std::vector<int64_t> shape, strides;
  for (int i = 0; i < PyArray_NDIM(array); ++i) {
    const int axis = axes.empty() ? i : axes.at(static_cast<size_t>(i));
    shape.push_back(PyArray_DIM(array, axis));
    strides.push_back(PyArray_STRIDE(array, axis));
  }
  return {data, shape, strides, PyArray_ITEMSIZE(array)};
}

nb::object make_array(nb::handle dtype, const std::vector<npy_intp>& shape, nb::handle region,
                      uint64_t offset, const std::vector<npy_intp>& strides) {
  load();
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a dtype");
  const Region& bytes = *nb::inst_ptr<Region>(region);
  // Both calls steal the reference that they are given.
  nb::object array = nb::steal(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()),
      static_cast<int>(shape.size()), shape.data(), strides.empty() ? nullptr : strides.data(),
      bytes.data + offset, bytes.writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array || PyArray_SetBaseObject(as_array(array), region.inc_ref().ptr()) != 0)
    throw nb::python_error();
  return array;
}

void freeze(nb::handle x, bool in_arena) {
  load();
  if (!PyArray_Check(x.ptr())) return;
  PyArrayObject* root = as_array(x);
  PyObject* base = nullptr;
  while ((base = PyArray_BASE(root)) && PyArray_Check(base)) root = as_array(base);
  if (base ? nb::isinstance<Region>(base) : in_arena && PyArray_CHKFLAGS(root, NPY_ARRAY_OWNDATA))
    PyArray_CLEARFLAGS(as_array(x), NPY_ARRAY_WRITEABLE);
}

}  // namespace bridge::python::numpy
