// The parts of the `bridge._native` module. The build generates its type stub.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "copy/copy.hpp"
#include "gil.hpp"
#include "gpu/memory.hpp"

namespace bridge::python {

namespace nb = nanobind;
using namespace nb::literals;

// Any object, which the type stub shows as `Any` rather than as `object`.
struct Any : nb::object {
  NB_OBJECT_DEFAULT(Any, object, "typing.Any", [](PyObject*) { return true; })
  Any(nb::object other) : object(std::move(other)) {}
};

// A StridedView and the Python object whose memory it borrows.
struct Strided {
  StridedView view;
  nb::object owner;
};

// Held by value, so that no native owner of the memory ever needs the GIL to let go of it.
struct DeviceRegion {
  explicit DeviceRegion(gpu::DeviceMemoryPtr whole)
      : memory(std::move(whole)), address(memory->address), size(memory->size) {}

  gpu::DeviceMemoryPtr memory;
  uint64_t address, size;  // of its part of that
};

inline std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Takes the result of a call of Python's C API, and throws if that failed.
inline nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

template <typename... Arguments>
nb::object call(nb::handle function, const Arguments&... arguments) {
  PyObject* const pointers[] = {nb::handle(arguments).ptr()...};
  return owned(into_python([&] {
    return PyObject_Vectorcall(function.ptr(), pointers, sizeof...(arguments), nullptr);
  }));
}

template <typename... Arguments>
nb::object call_method(nb::handle object, const char* name, const Arguments&... arguments) {
  return call(nb::getattr(object, name), nb::cast(arguments, nb::rv_policy::copy)...);
}

inline nb::object attribute_of(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

template <typename Type>
nb::object checked(nb::object object) {
  if (!nb::isinstance<Type>(object)) throw nb::cast_error();
  return object;
}

nb::handle ref_type();
nb::str id_text(uint64_t arena_id, HandleId handle);

// Raises what a signal handler does, such as KeyboardInterrupt.
inline void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// For an error from `callback` that cannot be raised here. Ctrl-C is raised at the next chance.
inline void defer_or_report(nb::python_error& error, nb::handle callback) {
  if (error.matches(PyExc_KeyboardInterrupt)) {
    PyErr_SetInterrupt();
  } else {
    error.discard_as_unraisable(callback);
  }
}

// Type, area, id, start, duration, correlation id, layout, reason, thread, and whether it is
// marked.
using EventFields = std::tuple<int, uint32_t, Id, uint64_t, uint64_t, uint64_t, nb::bytes,
                               nb::bytes, uint32_t, bool>;
EventFields fields_of(const ClientEvent& event);

// The events of one drain. They stay native until they are published, which most may never be.
struct EventBatch {
  std::vector<ClientEvent> events;
  std::vector<std::pair<size_t, uint16_t>> channels;  // as in `Drained`
};

// A hold on a Python object that any thread may drop. `release_kept` then lets go of the object.
gpu::Hold keep(nb::handle object);

// Taking the GIL back can cost a whole switch interval, far more than a copy this small.
constexpr uint64_t kCopyWithGilBytes = 64 << 10;

// Copies tensor data: as much as fits, from that offset of its packed form.
void copy_elements(const StridedView& source, const Region& destination, uint64_t from, bool cold);

using WithoutGil = nb::call_guard<GilReleased>;

void bind_memory(nb::module_& module);
void bind_capsules(nb::module_& module);
void bind_attachment(nb::module_& module);
void bind_payloads(nb::module_& module);
void bind_readers(nb::module_& module);
void bind_session(nb::module_& module);
void bind_events(nb::module_& module);
void bind_store(nb::module_& module);
void bind_residency(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_tree_encoder(nb::module_& module);
void bind_tree_decoder(nb::module_& module);
void bind_columns(nb::module_& module);
void bind_records(nb::module_& module);
void bind_record_map(nb::module_& module);
void bind_weighing(nb::module_& module);
void bind_survey(nb::module_& module);
void bind_open_items(nb::module_& module);
void bind_allocating(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_audit(nb::module_& module);
void bind_guards(nb::module_& module);
void bind_recorder(nb::module_& module);

}  // namespace bridge::python
