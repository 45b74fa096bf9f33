// Looks through the items of a list or a dict, to see whether and how they can be shared.
#include <unordered_map>

#include "item_parts.hpp"
#include "numpy.hpp"
#include "weighing.hpp"

namespace bridge::python {
namespace {

constexpr uint32_t kDeepestItem = 100;
constexpr uint64_t kHeavyBytes = 1024;       // a constant that is not worth storing in each item
constexpr Py_ssize_t kOwnerAndSurveyor = 2;  // the references of an object in one place

struct Survey {
  uint64_t size_bytes = 0;  // of its Python objects, without the elements of arrays
  uint64_t largest_item_bytes = 0;
  bool can_change = false;  // whether any item has something that can
  bool is_tangled = false;  // an item leads back to itself or its container, or is very deep
  std::optional<Any> opaque_type;
  std::vector<Any> classes;  // but for the built-in ones
  std::vector<Any> arrays;
  std::vector<uintptr_t> shared;  // ids of parts that have other owners, once for each place
};

class Surveyor {
 public:
  explicit Surveyor(nb::object kinds) : parts_(std::move(kinds)) {}

  Survey of(nb::handle container) {
    progress_[container.ptr()] = Progress::kEntered;
    survey_.size_bytes = own_bytes(container.ptr());
    ItemParts::append(container, stack_);
    for (size_t i = 0, count = stack_.size(); i < count; ++i) {
      const uint64_t before_bytes = survey_.size_bytes;
      visit(stack_[i], 0);
      const uint64_t item_bytes = survey_.size_bytes - before_bytes;
      survey_.largest_item_bytes = std::max(survey_.largest_item_bytes, item_bytes);
    }
    return std::move(survey_);
  }

 private:
  enum class Progress { kEntered, kLight, kListed };

  // Gives whether the part can change.
  bool visit(nb::handle part, uint32_t depth) {
    const PartKind kind = parts_.kind_of(part);
    note_class(part.type());
    if (Py_REFCNT(part.ptr()) <= kOwnerAndSurveyor) return enter(part, kind, depth);
    // Inside an item, such a constant is most likely a key that all of the items have.
    if (kind == PartKind::kConstant && own_bytes(part.ptr()) < kHeavyBytes)
      return depth == 0 && enter(part, kind, depth);

    const auto [known, is_new] = progress_.try_emplace(part.ptr(), Progress::kEntered);
    Progress& progress = known->second;
    bool can_change = progress == Progress::kListed;
    if (is_new) {
      const uint64_t before_bytes = survey_.size_bytes;
      can_change = enter(part, kind, depth);
      const bool is_heavy = survey_.size_bytes - before_bytes >= kHeavyBytes;
      progress = can_change || is_heavy ? Progress::kListed : Progress::kLight;
    }
    survey_.is_tangled |= progress == Progress::kEntered;
    if (progress == Progress::kListed)
      survey_.shared.push_back(reinterpret_cast<uintptr_t>(part.ptr()));
    return can_change;
  }

  void note_class(nb::handle type) {
    if (!PyType_HasFeature(reinterpret_cast<PyTypeObject*>(type.ptr()), Py_TPFLAGS_HEAPTYPE))
      return;
    const auto is_same = [&](const Any& known) { return known.is(type); };
    if (std::none_of(survey_.classes.begin(), survey_.classes.end(), is_same))
      survey_.classes.push_back(nb::borrow(type));
  }

  bool enter(nb::handle part, PartKind kind, uint32_t depth) {
    const bool is_array = kind == PartKind::kArray || kind == PartKind::kSubclassedArray;
    if (is_array) survey_.arrays.push_back(nb::borrow(part));
    if (kind == PartKind::kOpaque) survey_.opaque_type = nb::borrow(part.type());
    survey_.size_bytes += is_array ? kArrayBytes : own_bytes(part.ptr());
    bool can_change = kind != PartKind::kConstant && !PyTuple_Check(part.ptr());
    if (ItemParts::has_parts(kind)) can_change |= visit_parts(part, depth + 1);
    survey_.can_change |= can_change;
    return can_change;
  }

  bool visit_parts(nb::handle owner, uint32_t depth) {
    survey_.is_tangled |= depth > kDeepestItem;
    if (depth > kDeepestItem) return true;
    const size_t first = stack_.size();
    ItemParts::append(owner, stack_);
    bool can_change = false;
    for (size_t i = first, end = stack_.size(); i < end; ++i) can_change |= visit(stack_[i], depth);
    stack_.resize(first);
    return can_change;
  }

  static constexpr uint64_t kArrayBytes = 128;

  const ItemParts parts_;
  Survey survey_;
  std::unordered_map<PyObject*, Progress> progress_;  // of the parts that have other owners
  std::vector<nb::object> stack_;
};

}  // namespace

void bind_survey(nb::module_& module) {
  nb::enum_<PartKind>(module, "PartKind")
      .value("CONSTANT", PartKind::kConstant)
      .value("ARRAY", PartKind::kArray)
      .value("COMPOSITE", PartKind::kComposite)
      .value("SUBCLASSED_ARRAY", PartKind::kSubclassedArray)
      .value("OPAQUE", PartKind::kOpaque);
  nb::class_<Survey>(module, "Survey")
      .def_ro("size_bytes", &Survey::size_bytes)
      .def_ro("largest_item_bytes", &Survey::largest_item_bytes)
      .def_ro("can_change", &Survey::can_change)
      .def_ro("is_tangled", &Survey::is_tangled)
      .def_ro("opaque_type", &Survey::opaque_type)
      .def_ro("classes", &Survey::classes)
      .def_ro("arrays", &Survey::arrays)
      .def_prop_ro("shared", [](const Survey& self) {
        return nb::bytes(self.shared.data(), self.shared.size() * sizeof(uintptr_t));
      });
  module.def(
      "survey",
      [](nb::handle container, nb::object kinds) {
        numpy::load();
        return Surveyor(std::move(kinds)).of(container);
      },
      "container"_a, "kinds"_a);
}

}  // namespace bridge::python
