#include <system_error>

#include "bindings.hpp"
#include "os.hpp"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a framework may hold a view until the process ends
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
  module.def("now_ns", &bridge::now_ns);
  module.def("release_pages", &bridge::release_pages);
  bridge::python::bind_memory(module);
  bridge::python::bind_capsules(module);
  bridge::python::bind_table(module);
  bridge::python::bind_gpu(module);
  bridge::python::bind_recorder(module);
}
