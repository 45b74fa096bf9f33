// The parts of the `bridge._native` module. `bridge/_native.pyi` describes its Python face.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "copy.hpp"
#include "gil.hpp"
#include "memory.hpp"

namespace bridge::python {

namespace nb = nanobind;

// A StridedView and the Python object whose memory it borrows.
struct Strided {
  StridedView view;
  nb::object owner;
};

// Held by value, so that no native owner of the memory ever needs the GIL to let go of it.
struct DeviceRegion {
  gpu::SharedMemory memory;
};

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

template <typename... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  PyObject* const pointers[] = {nb::handle(arguments).ptr()...};
  nb::object result = nb::steal(into_python([&] {
    return PyObject_Vectorcall(function.ptr(), pointers, sizeof...(arguments), nullptr);
  }));
  if (!result) throw nb::python_error();
  return result;
}

// Raises what a signal handler does, such as KeyboardInterrupt.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// Reads what Python gives `seal`: layout, details, ttl_s, producer, the trace's fields and
// `transient`. The result borrows from the tuple.
Sealing sealing_of(const nb::tuple& fields);

nb::tuple tuple_of(const Note& note);

// Taking the GIL back can cost a whole switch interval, far more than a copy this small.
constexpr uint64_t kCopyWithGilBytes = 64 << 10;

// Unique among processes, in practice, and within the 53 bits that JSON readers keep.
uint64_t next_id();

using WithoutGil = nb::call_guard<GilReleased>;

void bind_memory(nb::module_& module);
void bind_capsules(nb::module_& module);
void bind_attachment(nb::module_& module);
void bind_worker(nb::module_& module);
void bind_post(nb::module_& module);
void bind_lane(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_allocating(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_recorder(nb::module_& module);

}  // namespace bridge::python
