// How a session's imports become Python values.
#pragma once

#include "memo.hpp"
#include "numpy.hpp"
#include "session/session.hpp"

namespace bridge::python {

// A Progress that also keeps its requests to the worker, so that they can be cancelled.
struct PythonProgress : Progress {
  using Progress::Progress;
  nb::object requests;
  // What finds no room while it is encoded goes to private memory, and the export fails later.
  bool may_overflow = false;
};

// Turns the buffers of any handle with one layout into a value.
struct Reader {
  // It takes the id, the buffers, the encoded details and the Progress. None for a plain array.
  nb::object function;
  // If not, the function needs the handle to be open still, and makes its own marks.
  bool is_direct = true;
  uint64_t size_bytes = 0;
  nb::object dtype = {};  // of a plain, row-major NumPy array
  std::vector<npy_intp> shape = {};
  // It takes the id, the encoded details and the region, in place of making the array.
  nb::object wrap = {};
  // These two leave to the function only what they cannot read alone.
  nb::object adopt = {};  // as `adopted` takes it
  nb::object tree = {};   // a TreeDecoder

  nb::object array_over(nb::handle region) const;
  // Gives `make` an array whose writes reach nobody else. Null if the data would have to be copied.
  nb::object adopted(const Region& region, nb::handle make) const;
  // It may set the trace's reason.
  nb::object read(Session& session, HandleId handle, const Opened& opened, Trace& trace) const;
};

// Asks `compile(encoded_layout)` for a Reader once for each layout.
class Readers {
 public:
  explicit Readers(nb::callable compile) : compile_(std::move(compile)) {}
  nb::typed<nb::object, Reader> find(const std::string& layout);

 private:
  nb::object compile_;
  Memo<nb::object> readers_;
};

}  // namespace bridge::python
