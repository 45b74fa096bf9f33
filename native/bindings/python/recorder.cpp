// The recorder, and events to and from a mark's bytes:
//
//   name, session id, count of strings, (key, value)..., count of integers, (key, value)...
//
// A text is a 32-bit length and UTF-8. An integer session id has the length kInteger.
#include "gpu/recorder.hpp"

#include <array>
#include <cstring>

#include "bindings.hpp"

namespace bridge::python {
namespace {

using gpu::Recorder;

constexpr uint32_t kInteger = ~uint32_t{0};
constexpr size_t kMaxEventBytes = 64 << 10;

[[noreturn]] void refuse(const char* error, const char* field, const char* expected,
                         nb::handle value) {
  PyErr_Clear();
  const nb::object type = nb::module_::import_("bridge.errors").attr(error);
  if (const nb::object shown = nb::steal(PyObject_ASCII(value.ptr())); shown.is_valid()) {
    PyErr_Format(type.ptr(), "%s: expected %s, got %.80U", field, expected, shown.ptr());
  } else {
    PyErr_Format(type.ptr(), "%s: expected %s", field, expected);
  }
  throw nb::python_error();
}

class Writer {
 public:
  std::string bytes;

  template <typename T>
  void put(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void text(nb::handle value, const char* field) {
    if (!PyUnicode_Check(value.ptr())) refuse("UnsupportedType", field, "a string", value);
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
    if (!data) refuse("BadRequest", field, "valid Unicode", value);
    if (bytes.size() + static_cast<size_t>(size) > kMaxEventBytes) {
      refuse("BadRequest", field, "the whole event to take at most 64 KiB", value);
    }
    put(static_cast<uint32_t>(size));
    bytes.append(data, static_cast<size_t>(size));
  }

  void integer(nb::handle value, const char* field) {
    if (!PyIndex_Check(value.ptr())) refuse("UnsupportedType", field, "an integer", value);
    const int64_t number = PyLong_AsLongLong(value.ptr());
    if (number == -1 && PyErr_Occurred()) {
      refuse("BadRequest", field, "a signed 64-bit integer", value);
    }
    put(number);
  }

  void map(nb::handle values, const char* field, void (Writer::*item)(nb::handle, const char*)) {
    if (values.is_none()) return put(uint32_t{0});
    const bool is_dict = PyDict_Check(values.ptr());
    if (!is_dict && !nb::hasattr(values, "keys"))
      refuse("UnsupportedType", field, "a dict", values);
    const auto dict = is_dict ? nb::borrow<nb::dict>(values) : nb::dict();
    if (!is_dict && PyDict_Update(dict.ptr(), values.ptr()) != 0) throw nb::python_error();
    const size_t at = bytes.size();
    uint32_t count = 0;  // as written: an `__index__` may change the dict
    put(count);
    for (const auto& [key, value] : dict) {
      const nb::object alive = nb::borrow(value);
      text(key, field);
      (this->*item)(alive, field);
      ++count;
    }
    std::memcpy(bytes.data() + at, &count, sizeof count);
  }
};

std::string pack(nb::handle name, nb::handle session, nb::handle texts, nb::handle integers) {
  Writer writer;
  writer.bytes.reserve(256);
  writer.text(name, "event_type_name");
  if (PyIndex_Check(session.ptr())) {
    writer.put(kInteger);
    writer.integer(session, "session_id");
  } else {
    writer.text(session, "session_id");
  }
  writer.map(texts, "str_metadata", &Writer::text);
  writer.map(integers, "int_metadata", &Writer::integer);
  return std::move(writer.bytes);
}

class MarkReader {
 public:
  nb::object event(const gpu::Mark& mark) {
    at_ = mark.bytes().data();
    const nb::object name = value(), session = value();
    const nb::dict texts = map(&MarkReader::value), integers = map(&MarkReader::integer);
    // Whole seconds apart, so that only the sum is rounded.
    const double time = static_cast<double>(mark.time_ns / 1'000'000'000) +
                        static_cast<double>(mark.time_ns % 1'000'000'000) / 1e9;
    return nb::make_tuple(name, session, time, texts, integers);
  }

 private:
  template <typename T>
  T get() {
    T value;
    std::memcpy(&value, std::exchange(at_, at_ + sizeof value), sizeof value);
    return value;
  }

  nb::object integer() { return nb::int_(get<int64_t>()); }

  // Names and keys repeat, so recent strings are shared.
  nb::object value() {
    const auto size = get<uint32_t>();
    if (size == kInteger) return integer();
    const std::string_view text(std::exchange(at_, at_ + size), size);
    auto& [known, object] = recent_[std::hash<std::string_view>()(text) % recent_.size()];
    if (!object.is_valid() || known != text) object = nb::str(text.data(), text.size());
    known = text;
    return object;
  }

  nb::dict map(nb::object (MarkReader::*item)()) {
    nb::dict values;
    for (auto count = get<uint32_t>(); count > 0; --count) {
      const nb::object key = value();
      values[key] = (this->*item)();
    }
    return values;
  }

  const char* at_ = nullptr;
  std::array<std::pair<std::string_view, nb::object>, 64> recent_;
};

// Collecting while a million tuples are being made would go over them again and again.
struct GcPause {
  ~GcPause() {
    if (was_enabled) PyGC_Enable();
  }
  const int was_enabled = PyGC_Disable();
};

void write_off_failed(const Recorder& recorder) {
  if (recorder.counts().pending == 0) return;
  const GilReleased released;
  Recorder::write_off_failed();
}

nb::typed<nb::list, Any> drain_marks(Recorder& recorder) {
  write_off_failed(recorder);
  const gpu::Marks marks = recorder.drain();
  const GcPause paused;
  MarkReader reader;
  nb::list events;
  for (const gpu::Mark* mark = marks.first(); mark; mark = mark->next) {
    events.append(reader.event(*mark));
  }
  return events;
}

}  // namespace

void bind_recorder(nb::module_& module) {
  nb::class_<Recorder>(module, "Recorder")
      .def_static(
          "create",
          [](uint64_t max_pending) { return &Recorder::create(Recorder::kMaxMarks, max_pending); },
          "max_pending"_a = Recorder::kMaxPending, nb::rv_policy::reference)
      .def(
          "record",
          [](Recorder& self, gpu::Device* device, uintptr_t stream, nb::handle name,
             nb::handle session, nb::handle texts, nb::handle integers) {
            const std::string bytes = pack(name, session, texts, integers);
            if (!device) return self.record(bytes);
            const GilReleased released;
            self.record(*device, gpu::as_stream(stream), bytes);
          },
          "device"_a.none(), "stream"_a, "name"_a.none(), "session"_a.none(), "texts"_a.none(),
          "integers"_a.none())
      .def("drain", &drain_marks)
      .def("counts", [](const Recorder& self) {
        write_off_failed(self);
        const auto [pending, buffered, dropped, lost] = self.counts();
        return std::tuple(pending, buffered, dropped, lost);
      });
}

}  // namespace bridge::python
