// The decoded items of a shared dataset that are in use or have been changed.
//
// An item is decoded anew only once nobody holds any part of it and it is as it was decoded. So it
// behaves as the item of a list does, and no write to it is lost.
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "item_parts.hpp"

namespace bridge::python {
namespace {

constexpr uint64_t kLeastUsesPerSweep = 64;

// An item and all of its parts, as they were decoded.
class ItemSnapshot {
 public:
  // `is_foreign(part)` is true of those that belong to something else.
  // `form_of(array)` gives all that can change about an array, apart from its elements.
  template <typename IsForeign>
  ItemSnapshot(nb::object item, const ItemParts& parts, nb::handle form_of, IsForeign is_foreign) {
    parts_.reserve(32);
    parts_.push_back(std::move(item));
    for (size_t i = 0; i < parts_.size(); ++i) {
      const nb::handle part = parts_[i];
      const PartKind kind = parts.kind_of(part);
      const bool is_array = kind == PartKind::kArray || kind == PartKind::kSubclassedArray;
      if (!(is_array || ItemParts::has_parts(kind)) || is_foreign(part, i == 0)) continue;
      if (i > 0 && count_again(part)) continue;
      if (is_array) arrays_.push_back({part, form_of(part)});
      const size_t first = parts_.size();
      ItemParts::append(part, parts_);
      owners_.push_back({part.ptr(), i == 0 ? 1 : kReferencesPerPlace, first, parts_.size()});
    }
  }

  nb::object item() const { return parts_[0]; }

  bool is_held() const {
    const auto has_more = [](const Owner& own) { return Py_REFCNT(own.object) > own.references; };
    return std::any_of(owners_.begin(), owners_.end(), has_more);
  }

  bool has_changed(nb::handle form_of, std::vector<nb::object>& scratch) const {
    for (const Array& array : arrays_) {
      if (!form_of(array.object).equal(array.form)) return true;
    }
    const auto is_same = [](const nb::object& one, const nb::object& other) {
      return one.is(other);
    };
    return std::any_of(owners_.begin(), owners_.end(), [&](const Owner& owner) {
      ItemParts::append(owner.object, scratch);
      const bool is_equal =
          std::equal(scratch.data(), scratch.data() + scratch.size(), parts_.data() + owner.first,
                     parts_.data() + owner.end, is_same);
      scratch.clear();
      return !is_equal;
    });
  }

 private:
  static constexpr Py_ssize_t kReferencesPerPlace = 2;  // its owner's, and this snapshot's

  struct Owner {
    PyObject* object;
    Py_ssize_t references;  // that it has if nobody else holds it
    size_t first, end;      // of its parts
  };

  struct Array {
    nb::handle object;
    nb::object form;
  };

  // For a part that the item may have in several places. False if this is the first.
  bool count_again(nb::handle part) {
    if (Py_REFCNT(part.ptr()) <= kReferencesPerPlace) return false;
    for (Owner& owner : owners_) {
      if (owner.object != part.ptr()) continue;
      owner.references += kReferencesPerPlace;
      return true;
    }
    return false;
  }

  std::vector<nb::object> parts_;  // holding them keeps their addresses from being reused
  std::vector<Owner> owners_;
  std::vector<Array> arrays_;
};

// Python code may run, and so may other threads, wherever it decodes or drops an item.
class OpenItems {
 public:
  // An item's `foreign` parts are not its own. With `is_shallow`, none of them is.
  OpenItems(nb::typed<nb::callable, Any(uint64_t)> decode, nb::object kinds, nb::object form_of,
            std::vector<nb::object> foreign, bool is_shallow)
      : decode_(std::move(decode)),
        parts_(std::move(kinds)),
        form_of_(std::move(form_of)),
        foreign_objects_(std::move(foreign)),
        is_shallow_(is_shallow) {
    for (const nb::object& part : foreign_objects_) foreign_.insert(part.ptr());
  }

  Any item(uint64_t position) {
    if (++uses_ >= uses_per_sweep_) sweep();
    if (nb::object known = find(position)) return known;
    const auto is_foreign = [&](nb::handle part, bool is_whole) {
      return (is_shallow_ && !is_whole) || (!foreign_.empty() && foreign_.count(part.ptr()));
    };
    nb::object decoded = call(decode_, nb::int_(position));
    ItemSnapshot snapshot(std::move(decoded), parts_, form_of_, is_foreign);
    if (nb::object known = find(position)) return known;
    return open_.emplace(position, std::move(snapshot)).first->second.item();
  }

  // Forgets the items that can be decoded again.
  void sweep() {
    if (std::exchange(is_sweeping_, true)) return;
    std::vector<uint64_t> positions;
    for (const auto& [position, snapshot] : open_) positions.push_back(position);
    try {
      for (const uint64_t position : positions) settle(position);
    } catch (...) {
      is_sweeping_ = false;
      throw;
    }
    uses_ = 0;
    uses_per_sweep_ = std::max<uint64_t>(open_.size(), kLeastUsesPerSweep);
    is_sweeping_ = false;
  }

  void keep(uint64_t position, nb::object item) { kept_[position] = std::move(item); }

  std::map<uint64_t, Any> held_or_changed() {
    sweep();
    std::map<uint64_t, Any> items(kept_.begin(), kept_.end());
    for (const auto& [position, snapshot] : open_) items.emplace(position, snapshot.item());
    return items;
  }

 private:
  nb::object find(uint64_t position) {
    if (settling_ == position) settling_.reset();
    if (const auto found = open_.find(position); found != open_.end()) return found->second.item();
    const auto found = kept_.find(position);
    return found == kept_.end() ? nb::object() : found->second;
  }

  void settle(uint64_t position) {
    const ItemSnapshot& snapshot = open_.at(position);
    // Another thread may take the item, change it and drop it while its arrays are looked at.
    const bool was_held = snapshot.is_held();
    settling_ = position;
    if (snapshot.has_changed(form_of_, scratch_)) {
      keep(position, snapshot.item());
    } else if (was_held || settling_ != position) {
      return;
    }
    const auto dropped = open_.extract(position);  // only once the table is in order again
  }

  nb::object decode_;
  const ItemParts parts_;
  const nb::object form_of_;
  const std::vector<nb::object> foreign_objects_;
  std::unordered_set<PyObject*> foreign_;
  const bool is_shallow_;
  std::unordered_map<uint64_t, ItemSnapshot> open_;
  std::unordered_map<uint64_t, nb::object> kept_;  // for good, since they have been changed
  std::vector<nb::object> scratch_;
  uint64_t uses_ = 0;  // since the last sweep
  uint64_t uses_per_sweep_ = kLeastUsesPerSweep;
  bool is_sweeping_ = false;
  std::optional<uint64_t> settling_;  // unless it has been asked for since
};

}  // namespace

void bind_open_items(nb::module_& module) {
  nb::class_<OpenItems>(module, "OpenItems", nb::is_weak_referenceable())
      .def(nb::init<nb::typed<nb::callable, Any(uint64_t)>, nb::object, nb::object,
                    std::vector<nb::object>, bool>(),
           "decode"_a, "kinds"_a, "form_of"_a, "foreign"_a, "is_shallow"_a)
      .def("item", &OpenItems::item)
      .def("sweep", &OpenItems::sweep)
      .def("keep", &OpenItems::keep, "position"_a, "item"_a.none())
      .def("held_or_changed", &OpenItems::held_or_changed);
}

}  // namespace bridge::python
