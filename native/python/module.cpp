#include <pthread.h>

#include <atomic>
#include <random>
#include <system_error>

#include "bindings.hpp"
#include "os.hpp"

namespace nb = nanobind;

namespace {

std::atomic<uint64_t> last_id;

void seed_ids() {
  std::random_device random;
  last_id = (uint64_t{random()} << 32 | random()) >> 12;
}

}  // namespace

uint64_t bridge::python::next_id() { return last_id.fetch_add(1, std::memory_order_relaxed) + 1; }

NB_MODULE(_native, module) {
  seed_ids();
  pthread_atfork(nullptr, nullptr, seed_ids);
  module.def("next_id", &bridge::python::next_id);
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
  bridge::python::bind_attachment(module);
  bridge::python::bind_worker(module);
  bridge::python::bind_post(module);
  bridge::python::bind_lane(module);
  bridge::python::bind_arrays(module);
  bridge::python::bind_allocating(module);
  bridge::python::bind_gpu(module);
  bridge::python::bind_recorder(module);
}
