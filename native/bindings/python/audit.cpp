// Passes a few of Python's audit events to a function.
//
// A hook can never be removed, and one in Python would slow every call of `id` from then on.
#include <algorithm>

#include "bindings.hpp"

namespace bridge::python {
namespace {

using Listener = nb::typed<nb::callable, void(nb::str, Any)>;

struct Watch {
  PyInterpreterState* interpreter = nullptr;
  std::vector<std::string> events;
  nb::object call;
};

// It is under the GIL, and is never destroyed.
Watch& watch() {
  static auto* const only = new Watch;
  return *only;
}

int on_event(const char* event, PyObject* arguments, void*) {
  const Watch& own = watch();
  if (own.events.empty() || PyInterpreterState_Get() != own.interpreter) return 0;
  if (std::find(own.events.begin(), own.events.end(), event) == own.events.end()) return 0;
  const nb::object call = own.call;
  PyObject* const result = PyObject_CallFunction(call.ptr(), "sO", event, arguments);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

void watch_audit(std::vector<std::string> events, std::optional<Listener> call) {
  Watch& own = watch();
  if (!own.interpreter) {
    if (PySys_AddAuditHook(on_event, nullptr) < 0) throw nb::python_error();
    own.interpreter = PyInterpreterState_Get();
  }
  own.events = call ? std::move(events) : std::vector<std::string>();
  own.call = call ? nb::object(*call) : nb::object();
}

}  // namespace

void bind_audit(nb::module_& module) {
  module.def("watch_audit", &watch_audit, "events"_a, "call"_a.none());
}

}  // namespace bridge::python
