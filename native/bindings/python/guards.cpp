// Checks that the objects which a function's code was worked out from are still the same ones.
#include "bindings.hpp"

namespace bridge::python {
namespace {

using Getters = nb::typed<nb::list, nb::typed<nb::callable, Any()>>;

// Whether each getter gives the very object that is at its place.
bool are_same(const Getters& getters, const nb::typed<nb::list, Any>& objects) {
  if (getters.size() != objects.size()) return false;
  for (size_t at = 0; at < getters.size(); ++at) {
    const nb::object found = owned(PyObject_CallNoArgs(PyList_GET_ITEM(getters.ptr(), at)));
    if (found.ptr() != PyList_GET_ITEM(objects.ptr(), at)) return false;
  }
  return true;
}

}  // namespace

void bind_guards(nb::module_& module) { module.def("are_same", &are_same); }

}  // namespace bridge::python
