// What the items of a shared dataset are made of. `bridge/integrations/_datasets/parts.py` decides.
#pragma once

#include "bindings.hpp"

namespace bridge::python {

enum class PartKind {
  kConstant,   // it cannot change
  kArray,      // its elements stay in shared memory
  kComposite,  // a container, or an object that is only its attributes
  kSubclassedArray,
  kOpaque,  // it may change in ways that cannot be seen
};

class ItemParts {
 public:
  // `kinds[type]` gives a `PartKind`.
  explicit ItemParts(nb::object kinds) : kinds_(std::move(kinds)) {}

  PartKind kind_of(nb::handle object) const;
  static bool has_parts(PartKind kind) {
    return kind == PartKind::kComposite || kind == PartKind::kSubclassedArray;
  }
  // Its keys, items and attributes, one level down. It runs no Python code.
  static void append(nb::handle object, std::vector<nb::object>& parts);

 private:
  nb::object kinds_;
};

}  // namespace bridge::python
