// Makes a tree's value from its buffers. Any peer may have written them, so everything is checked.
#pragma once

#include <array>

#include "numpy.hpp"

namespace bridge::python {

// Runs a step that reads a peer's bytes, and reports what they made it raise as BadRequest.
template <typename Step>
auto checking(Step step) {
  nb::object cause;
  try {
    return step();
  } catch (const std::invalid_argument& error) {
    cause = nb::str(error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_TypeError)) throw;
    if (error.matches(attribute_of("bridge.errors", "BridgeError"))) throw;
    cause = nb::borrow(error.value());
  }
  const nb::object error = call(attribute_of("bridge.codecs.tree_index", "invalid"), cause);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Where the tensors are in every tree whose index differs only in its root. Python works it out.
struct TreePlan {
  struct Leaf {
    nb::object dtype;
    bool is_scalar;
    uint64_t offset;
    uint64_t span = 0;  // from the first byte to past the last
    std::vector<npy_intp> shape, strides;
  };

  // NumPy's arrays and scalars. Each keeps alive only the buffer that it is in.
  // The buffers start at `start` in the tree's bytes. A leaf that is before them gives None.
  std::vector<nb::object> leaves_in(const std::vector<Region>& buffers, uint64_t start) const;

  std::vector<Leaf> leaves;
  std::string annotations;  // encoded, or empty
  bool has_repeats;
  Any rest;  // what Python needs for the leaves, the tables and the annotations; None if nothing
};

class TreeDecoder {
 public:
  // `plan(index)` gives a TreePlan, and the part of the index that is the root.
  explicit TreeDecoder(nb::object plan) : plan_(std::move(plan)) {}

  // `finish(plan.rest, leaves)` gives the converted leaves, the tables, and the function
  // `rebuild(name, plain, detail)` for annotations. If it is needed and null, so is the result.
  nb::object decode(const std::vector<Region>& buffers, nb::handle finish, uint64_t start = 0);

  // Whether its plain values are too few to be worth accounting for.
  static bool has_small_index(const std::vector<Region>& buffers);

  nb::object key(std::string_view bytes);

 private:
  std::pair<nb::object, std::string_view> plan_and_root(std::string_view index);

  nb::object plan_;
  std::vector<std::pair<std::string, nb::object>> recent_;  // plans, by the bytes before the root
  std::array<nb::object, 256> texts_;                       // keys repeat, and keep their hashes
};

}  // namespace bridge::python
