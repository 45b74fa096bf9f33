#include "item_parts.hpp"

#include <structmember.h>

namespace bridge::python {
namespace {

void append_slots(PyObject* object, std::vector<nb::object>& parts) {
  for (PyTypeObject* type = Py_TYPE(object); type; type = type->tp_base) {
    if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) continue;
    for (const PyMemberDef* member = type->tp_members; member && member->name; ++member) {
      if (member->type != T_OBJECT_EX) continue;
      const auto place = reinterpret_cast<char*>(object) + member->offset;
      PyObject* const value = *reinterpret_cast<PyObject**>(place);
      parts.push_back(nb::borrow(value ? value : Py_Ellipsis));
    }
  }
}

void append_attributes(PyObject* object, std::vector<nb::object>& parts) {
  append_slots(object, parts);
  PyTypeObject* const type = Py_TYPE(object);
  if (!type->tp_dictoffset && !PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT)) return;
  PyObject* const attributes = PyObject_GenericGetDict(object, nullptr);
  if (!attributes) throw nb::python_error();
  parts.push_back(nb::steal(attributes));
}

}  // namespace

PartKind ItemParts::kind_of(nb::handle object) const {
  PyObject* const own = object.ptr();
  if (PyUnicode_CheckExact(own) || PyLong_CheckExact(own) || PyFloat_CheckExact(own))
    return PartKind::kConstant;
  if (PyDict_CheckExact(own) || PyList_CheckExact(own)) return PartKind::kComposite;
  if (PyTuple_CheckExact(own))
    return PyTuple_GET_SIZE(own) ? PartKind::kComposite : PartKind::kConstant;
  return nb::cast<PartKind>(kinds_[object.type()]);
}

void ItemParts::append(nb::handle object, std::vector<nb::object>& parts) {
  PyObject* const own = object.ptr();
  if (PyDict_Check(own)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(own, &position, &key, &value);) {
      parts.push_back(nb::borrow(key));
      parts.push_back(nb::borrow(value));
    }
  } else if (PyList_Check(own) || PyTuple_Check(own)) {
    PyObject** const items = PySequence_Fast_ITEMS(own);
    for (Py_ssize_t i = 0; i < Py_SIZE(own); ++i) parts.push_back(nb::borrow(items[i]));
  } else if (PySet_CheckExact(own)) {
    for (const nb::handle member : object) parts.push_back(nb::borrow(member));
  }
  const bool is_plain = PyDict_CheckExact(own) || PyList_CheckExact(own) || PyTuple_CheckExact(own);
  if (!is_plain) append_attributes(own, parts);
}

}  // namespace bridge::python
