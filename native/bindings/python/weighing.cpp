// Estimates the private memory of a value that has just been opened, by walking its objects.
#include "weighing.hpp"

#include <algorithm>
#include <unordered_set>

#include "numpy.hpp"

namespace bridge::python {
namespace {

constexpr uint32_t kDeepestWalk = 200;
constexpr uint64_t kCollectorBytes = 16;  // before each object that may be in a cycle
constexpr uint64_t kAllocationStep = 16;
constexpr uint64_t kDictBytes = 80;  // for its table, besides the entries
constexpr uint64_t kEntryBytes = 32;
constexpr uint64_t kSetEntryBytes = 40;
constexpr Py_ssize_t kOneOwner = 2;  // the references of an object in one place, and on the stack

// Code was there before the value, and leads to everything else in the process.
bool is_code(PyObject* object) {
  return PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object) ||
         PyCFunction_Check(object);
}

// Of what the object keeps after its head, or in an allocation of its own.
uint64_t contents_bytes(PyObject* object) {
  const auto times = [](Py_ssize_t count, uint64_t each) {
    return static_cast<uint64_t>(count) * each;
  };
  if (PyUnicode_Check(object)) return times(PyUnicode_GET_LENGTH(object), PyUnicode_KIND(object));
  if (PyDict_Check(object)) return kDictBytes + times(PyDict_GET_SIZE(object), kEntryBytes);
  if (PyList_Check(object) || PyTuple_Check(object)) return times(Py_SIZE(object), sizeof object);
  if (PyBytes_Check(object) || PyByteArray_Check(object)) return times(Py_SIZE(object), 1);
  if (PyAnySet_Check(object)) return times(PySet_GET_SIZE(object), kSetEntryBytes);
  if (!PyArray_Check(object)) return 0;
  auto* const array = reinterpret_cast<PyArrayObject*>(object);
  return PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA) ? times(PyArray_NBYTES(array), 1) : 0;
}

}  // namespace

uint64_t own_bytes(PyObject* object) {
  PyTypeObject* const type = Py_TYPE(object);
  const uint64_t head = PyUnicode_CheckExact(object) ? sizeof(PyASCIIObject) + 1
                                                     : static_cast<uint64_t>(type->tp_basicsize);
  const uint64_t size = head + (PyType_IS_GC(type) ? kCollectorBytes : 0) + contents_bytes(object);
  return (size + kAllocationStep - 1) / kAllocationStep * kAllocationStep;
}

namespace {

class Scales {
 public:
  Scales(const std::vector<nb::handle>& wanted, uint64_t least_bytes)
      : wanted_(wanted), least_bytes_(least_bytes) {}

  // An object that is in two places counts in the first.
  uint64_t weigh(nb::handle object, uint32_t depth) {
    PyObject* const own = object.ptr();
    if (is_code(own) || depth > kDeepestWalk) return 0;
    if (Py_REFCNT(own) > kOneOwner && !seen_.insert(own).second) return 0;
    if (is_wanted(own)) {
      found.push_back(nb::borrow(object));
      return 0;
    }
    uint64_t size = own_bytes(own);
    const size_t first = stack_.size();
    push_referents(own);
    for (size_t i = first, end = stack_.size(); i < end; ++i) size += weigh(stack_[i], depth + 1);
    stack_.resize(first);
    if (size >= least_bytes_ || depth == 0) heavy[reinterpret_cast<uintptr_t>(own)] = size;
    return size;
  }

  std::map<uintptr_t, uint64_t> heavy;
  std::vector<Any> found;

 private:
  bool is_wanted(PyObject* object) const {
    return std::any_of(wanted_.begin(), wanted_.end(), [&](nb::handle type) {
      return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr()));
    });
  }

  void push(PyObject* object) {
    if (object) stack_.push_back(nb::borrow(object));
  }

  void push_referents(PyObject* object) {
    if (PyDict_Check(object)) return push_entries(object);
    if (PyArray_Check(object)) return push_elements(reinterpret_cast<PyArrayObject*>(object));
    if (!PyObject_IS_GC(object) || !Py_TYPE(object)->tp_traverse) return;
    const visitproc visit = [](PyObject* referent, void* self) {
      try {
        static_cast<Scales*>(self)->push(referent);
        return 0;
      } catch (const std::bad_alloc&) {
        return -1;
      }
    };
    if (Py_TYPE(object)->tp_traverse(object, visit, this) != 0) throw std::bad_alloc();
  }

  // The collector passes over keys that are strings.
  void push_entries(PyObject* dict) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
      push(key);
      push(value);
    }
  }

  // Arrays hide what they refer to from the collector.
  void push_elements(PyArrayObject* array) {
    push(PyArray_BASE(array));
    if (PyArray_TYPE(array) != NPY_OBJECT || !PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA)) return;
    auto* const elements = static_cast<PyObject**>(PyArray_DATA(array));
    for (npy_intp i = 0, count = PyArray_SIZE(array); i < count; ++i) push(elements[i]);
  }

  const std::vector<nb::handle>& wanted_;
  const uint64_t least_bytes_;
  std::unordered_set<PyObject*> seen_;
  std::vector<nb::object> stack_;
};

// By id, the bytes of the value, and of each object in it that leads to at least `least_bytes`.
// The objects of the `wanted` classes are not weighed, but listed.
std::pair<std::map<uintptr_t, uint64_t>, std::vector<Any>> weigh(
    nb::handle value, const std::vector<nb::type_object>& wanted, uint64_t least_bytes) {
  numpy::load();
  const std::vector<nb::handle> classes(wanted.begin(), wanted.end());
  Scales scales(classes, least_bytes);
  scales.weigh(value, 0);
  return {std::move(scales.heavy), std::move(scales.found)};
}

}  // namespace

void bind_weighing(nb::module_& module) {
  module.def("weigh", &weigh, "value"_a.none(), "wanted"_a, "least_bytes"_a);
}

}  // namespace bridge::python
