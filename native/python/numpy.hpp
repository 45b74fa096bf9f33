// The little of NumPy's C API that we use, which is the same in NumPy 1.26 and 2. Declaring it here
// keeps NumPy out of the build, and out of the worker, which never calls these.
#pragma once

#include "bindings.hpp"

namespace bridge::python::numpy {

struct Array {
  PyObject_HEAD std::byte* data;
  int ndim;
  Py_intptr_t* shape;
  Py_intptr_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

constexpr int kRowMajor = 1, kOwnsData = 4, kWriteable = 0x400;

struct Handler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};
constexpr const char* kHandlerName = "mem_handler";

void** api();  // imports NumPy

inline PyTypeObject* array_type() { return static_cast<PyTypeObject*>(api()[2]); }

// Null for anything else, even a subclass.
inline Array* as_array(nb::handle x) {
  return Py_TYPE(x.ptr()) == array_type() ? reinterpret_cast<Array*>(x.ptr()) : nullptr;
}

// A row-major array over `data`, which keeps `owner` alive.
nb::object make_array(nb::handle dtype, const std::vector<Py_intptr_t>& shape, std::byte* data,
                      bool writable, nb::handle owner);

// Makes an exported array read-only if it is all there is to a Region, or in the arena by itself.
void freeze(nb::handle x, bool in_arena);

}  // namespace bridge::python::numpy
