#include <system_error>

#include "bindings.hpp"
#include "gil.hpp"
#include "os/heap.hpp"
#include "session/session.hpp"
#include "store/handle_index.hpp"

namespace bridge::python {
namespace {

void raise(const char* name, const std::exception& error) {
  PyErr_SetString(attribute_of("bridge.errors", name).ptr(), error.what());
}

void translate(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  } catch (const gpu::DriverError& error) {
    raise(error.status == gpu::kOutOfMemory ? "DeviceMemoryError" : "DeviceError", error);
  } catch (const TableFull& error) {
    raise("CapacityExceeded", error);
  } catch (const TooMany& error) {
    raise("CapacityExceeded", error);
  }
}

}  // namespace

nb::handle ref_type() {
  static nb::handle type;  // not by initialiser: importing may let another thread in
  if (!type) type = attribute_of("bridge.ref", "Ref").release();
  return type;
}

nb::str id_text(uint64_t arena_id, HandleId handle) {
  const auto text = format_id(arena_id, handle);
  return nb::str(text.data(), text.size());
}

}  // namespace bridge::python

NB_MODULE(_native, module) {
  using namespace bridge::python;
  nb::set_leak_warnings(false);  // a framework may hold a view until the process ends
  nb::register_exception_translator(translate);
  module.def("next_id", &bridge::next_correlation_id);
  module.def("now_ns", &bridge::now_ns);
  module.def("release_pages", &bridge::release_pages, nb::call_guard<GilReleased>());
  module.def("trim_heap", &bridge::trim_heap, nb::call_guard<GilReleased>());
  module.def("trim_on_free", &bridge::trim_on_free);
  for (const auto bind :
       {bind_memory,       bind_capsules,     bind_attachment, bind_gpu,        bind_payloads,
        bind_tree_encoder, bind_tree_decoder, bind_records,    bind_record_map, bind_weighing,
        bind_columns,      bind_readers,      bind_session,    bind_events,     bind_store,
        bind_residency,    bind_packing,      bind_allocating, bind_recorder,   bind_audit,
        bind_guards,       bind_survey,       bind_open_items}) {
    bind(module);
  }
}
