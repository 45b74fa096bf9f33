#include "record_keys.hpp"

#include <cstring>

#include "generated/limits.hpp"

namespace bridge::python {
namespace {

enum KeyTag : char {
  kTextKey = 's',
  kBytesKey = 'b',
  kIntegerKey = 'i',
  kLongIntegerKey = 'n',
  kTupleKey = 't'
};

constexpr const char* kKeepSurrogates = "surrogatepass";  // which the names of files may have

class KeyWriter {
 public:
  KeyWriter(KeyUse use, std::string& out) : use_(use), out_(out) {}

  bool write(nb::handle key, uint32_t depth) {
    PyObject* const object = key.ptr();
    if (PyUnicode_Check(object)) return text(kTextKey, key);
    if (PyBytes_Check(object)) return sized(kBytesKey, view_of(nb::borrow<nb::bytes>(key)));
    if (PyTuple_Check(object)) return tuple(nb::borrow<nb::tuple>(key), depth);
    if (use_ == KeyUse::kStoring && PyBool_Check(object)) return false;
    if (PyIndex_Check(object)) return integer(owned(PyNumber_Index(object)));
    return use_ == KeyUse::kLookingUp && equal_integer(key);
  }

 private:
  template <typename Number>
  void head(KeyTag tag, Number number) {
    out_.push_back(tag);
    out_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  bool counted(KeyTag tag, size_t count) {
    head(tag, static_cast<uint32_t>(count));
    return count <= UINT32_MAX;
  }

  bool sized(KeyTag tag, std::string_view bytes) {
    if (!counted(tag, bytes.size())) return false;
    out_.append(bytes);
    return true;
  }

  bool text(KeyTag tag, nb::handle key) {
    PyObject* const object = key.ptr();
    if (PyUnicode_IS_COMPACT_ASCII(object)) {
      const auto size = static_cast<size_t>(PyUnicode_GET_LENGTH(object));
      return sized(tag, {static_cast<const char*>(PyUnicode_DATA(object)), size});
    }
    const nb::object encoded = owned(PyUnicode_AsEncodedString(object, "utf-8", kKeepSurrogates));
    return sized(tag, view_of(nb::borrow<nb::bytes>(encoded)));
  }

  bool integer(nb::handle key) {
    int overflows = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(key.ptr(), &overflows);
    if (overflows) return text(kLongIntegerKey, owned(PyNumber_ToBase(key.ptr(), 16)));
    head(kIntegerKey, value);
    return true;
  }

  bool equal_integer(nb::handle key) {
    nb::hash(key);  // raises for what a dict would refuse
    if (!PyNumber_Check(key.ptr())) return false;
    const nb::object whole = nb::steal(PyNumber_Long(key.ptr()));
    if (whole) return whole.equal(key) && integer(whole);
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    PyErr_Clear();  // it is infinite, complex or not a number
    return false;
  }

  bool tuple(const nb::tuple& key, uint32_t depth) {
    if (depth >= kMaxTreeDepth || !counted(kTupleKey, key.size())) return false;
    for (const nb::handle item : key) {
      if (!write(item, depth + 1)) return false;
    }
    return true;
  }

  const KeyUse use_;
  std::string& out_;
};

class KeyReader {
 public:
  explicit KeyReader(std::string_view bytes) : left_(bytes) {}

  nb::object read(uint32_t depth) {
    switch (number<char>()) {
      case kTextKey: return text();
      case kBytesKey: return bytes_of(sized());
      case kIntegerKey: return nb::int_(number<int64_t>());
      case kLongIntegerKey: return owned(PyLong_FromUnicodeObject(text().ptr(), 16));
      case kTupleKey: return tuple(depth);
      default: throw malformed();
    }
  }

 private:
  static std::invalid_argument malformed() { return std::invalid_argument("a key is malformed"); }

  std::string_view take(size_t size) {
    if (size > left_.size()) throw malformed();
    const std::string_view taken = left_.substr(0, size);
    left_.remove_prefix(size);
    return taken;
  }

  template <typename Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view sized() { return take(number<uint32_t>()); }

  nb::object text() {
    const std::string_view bytes = sized();
    const auto size = static_cast<Py_ssize_t>(bytes.size());
    return owned(PyUnicode_DecodeUTF8(bytes.data(), size, kKeepSurrogates));
  }

  nb::object tuple(uint32_t depth) {
    if (depth >= kMaxTreeDepth) throw malformed();
    nb::list items;
    for (uint32_t left = number<uint32_t>(); left > 0; --left) items.append(read(depth + 1));
    return owned(PyList_AsTuple(items.ptr()));
  }

  std::string_view left_;
};

}  // namespace

bool write_key(nb::handle key, KeyUse use, std::string& out) {
  return KeyWriter(use, out).write(key, 0);
}

nb::object read_key(std::string_view bytes) { return KeyReader(bytes).read(0); }

}  // namespace bridge::python
