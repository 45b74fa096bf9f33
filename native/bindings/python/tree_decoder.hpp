// Makes a tree's value from its buffers. Any peer may have written them, so everything is checked.
#pragma once

#include <array>

#include "numpy.hpp"

namespace bridge::python {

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

  nb::object key(std::string_view bytes);

 private:
  std::pair<nb::object, std::string_view> plan_and_root(std::string_view index);

  nb::object plan_;
  std::vector<std::pair<std::string, nb::object>> recent_;  // plans, by the bytes before the root
  std::array<nb::object, 256> texts_;                       // keys repeat, and keep their hashes
};

}  // namespace bridge::python
