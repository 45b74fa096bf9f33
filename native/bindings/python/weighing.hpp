#pragma once

#include "bindings.hpp"

namespace bridge::python {

// An estimate for the object alone, without what it refers to. NumPy must have been loaded.
uint64_t own_bytes(PyObject* object);

}  // namespace bridge::python
