// The common calls, whole, in one step each: plain NumPy arrays in host memory.
//
// A lane decides nothing. For each new dtype and shape it asks Python, which checks the policy and
// encodes the layout, and it remembers the answer. Whenever anything is unusual or fails, a method
// returns None having changed nothing, and the caller takes the general path, which has the errors.
#include <charconv>
#include <cstring>
#include <unordered_map>

#include "numpy.hpp"
#include "post.hpp"

namespace bridge::python {
namespace {

constexpr size_t kRemembered = 4096, kHexDigits = 16;
constexpr std::string_view kPlainDetails = "\x80";  // an empty map

void write_hex(uint64_t value, char* text) {
  for (size_t i = kHexDigits; i-- > 0; value >>= 4) text[i] = "0123456789abcdef"[value & 15];
}

class Lane {
 public:
  Lane(std::shared_ptr<Attachment> attachment, nb::handle rules)
      : attachment_(std::move(attachment)),
        ref_type_(rules.attr("ref_type")),
        view_type_(rules.attr("view_type")),
        decode_details_(rules.attr("decode_details")),
        plan_export_(rules.attr("plan_export")),
        plan_import_(rules.attr("plan_import")),
        plan_empty_(rules.attr("plan_empty")) {
    attachment_object_ = nb::cast(attachment_);
    plain_details_ = call(decode_details_, bytes_of(kPlainDetails));
    if (attachment_) write_hex(attachment_->arena_id(), arena_);
  }

  void shut() {
    attachment_ = nullptr;
    attachment_object_ = nb::none();
  }

  // `labels` is None for the defaults, or else owner, metadata, encoded details and ttl_s.
  // A transient export gives only its handle. Any export adds its handle to `made`, where the
  // caller finds it even if a signal's exception takes the place of the result.
  nb::object export_array(nb::handle x, nb::handle labels, nb::list made, bool transient) {
    numpy::Array* const array = numpy::as_array(x);
    const auto attachment = usable();
    if (!attachment || !array || !(array->flags & numpy::kRowMajor)) return nb::none();
    const uint64_t started_ns = now_ns();
    const nb::object plan = remembered(exports_, key_of(array->dtype, array->shape, array->ndim),
                                       [&] { return call(plan_export_, x); });
    if (plan.is_none()) return plan;
    // dtype, its name, shape, size, the shared layout, and the staged one or None
    const auto item = [&](Py_ssize_t i) { return nb::handle(PyTuple_GET_ITEM(plan.ptr(), i)); };
    const auto size = nb::cast<uint64_t>(item(3));
    const bool plain = labels.is_none();
    const std::string_view details =
        plain ? kPlainDetails : view_of(nb::cast<nb::bytes>(labels[2]));
    try {
      std::optional<Region> region = attachment->locate(array->data, size);
      const bool shared = region.has_value();
      if (item(shared ? 4 : 5).is_none()) return nb::none();
      const std::string_view layout = view_of(nb::borrow<nb::bytes>(item(shared ? 4 : 5)));
      if (!shared) {
        // Asked first, so that a large copy is not made twice.
        if (size > kCopyWithGilBytes && !attachment->can_seal(layout.size() + details.size())) {
          return nb::none();
        }
        if (!(region = attachment->borrow(size, true))) return nb::none();
        const StridedView source(array->data, size);
        std::optional<GilReleased> released;
        if (size > kCopyWithGilBytes) released.emplace();
        source.copy_to(region->data, 0, size, region->pin->is_cold());
      }
      if (size > kCopyWithGilBytes) check_signals();
      const double ttl_s = plain ? -1 : nb::cast<double>(labels[3]);
      const Ticket handle = attachment->seal(
          *region, {layout, details, ttl_s, 0, {started_ns, next_id(), {}}, transient});
      made.append(handle);
      numpy::freeze(x, shared);
      if (transient) return nb::int_(handle);
      return call(ref_type_, dlpack_, cpu_, item(1), item(2),
                  plain ? python_ : nb::object(labels[0]), id_of(handle), nb::bool_(!shared),
                  item(3), plain ? nb::dict() : nb::object(labels[1]), shared ? shared_ : staged_);
    } catch (const std::runtime_error&) {  // a full ring, no slots, or no worker
      return nb::none();
    }
  }

  nb::object empty(nb::handle shape, nb::handle dtype) {
    const auto attachment = usable();
    std::vector<Py_intptr_t> extents;
    if (!attachment || !read_shape(shape, extents)) return nb::none();
    // By identity, which suits names, types and dtypes. The plan keeps the object alive.
    const nb::object plan =
        remembered(blanks_, key_of(dtype.ptr(), extents.data(), static_cast<int>(extents.size())),
                   [&] { return call(plan_empty_, shape, dtype); });
    if (plan.is_none()) return plan;
    try {
      auto region = attachment->borrow(nb::cast<uint64_t>(plan[2]), false);
      if (!region) return nb::none();
      std::byte* const data = region->data;
      return numpy::make_array(plan[1], extents, data, true, nb::cast(std::move(*region)));
    } catch (const Detached&) {
      return nb::none();
    }
  }

  nb::object open(nb::handle ref, bool take, nb::handle connection) {
    const nb::object attachment = attachment_object_;
    return import_as(
        ref, take, [&](nb::object id, Region region, nb::handle plan, const std::string& details) {
          auto* const type = reinterpret_cast<PyTypeObject*>(view_type_.ptr());
          nb::object view = nb::steal(type->tp_alloc(type, 0));
          if (!view) throw nb::python_error();
          const nb::object values[] = {
              std::move(id),
              nb::cast(std::move(region)),
              plan[0],
              plan[1],
              details == kPlainDetails ? plain_details_ : call(decode_details_, bytes_of(details)),
              nb::borrow(connection),
              attachment};
          for (size_t i = 0; i < std::size(values); ++i)
            nb::setattr(view, view_fields_[i], values[i]);
          return view;
        });
  }

  // The array itself, if it was NumPy's.
  nb::object get(nb::handle ref, bool take) {
    return import_as(ref, take,
                     [&](nb::object, Region region, nb::handle plan, const std::string& details) {
                       const bool is_numpys =
                           !plan[1].is_none() &&
                           (details == kPlainDetails ||
                            call(decode_details_, bytes_of(details)).attr("framework").is_none());
                       return is_numpys ? array_over(std::move(region), plan) : nb::none();
                     });
  }

  // Claims an item that is a plain array, and gives that, or False if another client has won it.
  nb::object accept(Post& post, Item& item, bool answers) {
    const auto& [bytes, descriptor, holder] = item.opened;
    const Region* const region = std::get_if<Region>(&bytes);
    if (!usable() || !region || descriptor.details != kPlainDetails) return nb::none();
    const nb::object plan = import_plan(descriptor.layout);
    if (plan.is_none() || plan[1].is_none() || nb::cast<uint64_t>(plan[2]) > region->size)
      return nb::none();
    const Trace trace{item.started_ns, next_id(), {}};
    const Claim claim = post.claim(item, answers, 0, &trace);
    if (claim == Claim::kLost) return nb::bool_(false);
    return array_over(claim == Claim::kOwn ? Attachment::writable(*region) : *region, plan);
  }

  // False if the general path must do it.
  bool close(nb::handle ref) {
    const auto attachment = Attachment::tap ? nullptr : attachment_;
    nb::object id;
    const Ticket handle = attachment ? handle_of(ref, id) : 0;
    try {
      if (handle) attachment->close(handle, now_ns());
      return handle != 0;
    } catch (const std::runtime_error&) {
      return false;
    }
  }

 private:
  using Memory = std::unordered_map<std::string, nb::object>;

  // A copy, since calling Python may shut this lane. Marks and taps are the general path's.
  std::shared_ptr<Attachment> usable() const {
    return attachment_ && !attachment_->marks_wanted() && !Attachment::tap ? attachment_ : nullptr;
  }

  // `build` runs before a take closes the handle, so that a failure loses nothing.
  template <typename Build>
  nb::object import_as(nb::handle ref, bool take, Build build) {
    const auto attachment = usable();
    nb::object id;
    const Ticket handle = attachment ? handle_of(ref, id) : 0;
    if (!handle) return nb::none();
    try {
      const uint64_t started_ns = now_ns();
      auto opened = attachment->open(handle);
      Region* const region = opened ? std::get_if<Region>(&opened->bytes) : nullptr;
      if (!region) return nb::none();
      const Descriptor& descriptor = opened->descriptor;
      const nb::object plan = import_plan(descriptor.layout);
      if (plan.is_none() || nb::cast<uint64_t>(plan[2]) > region->size) return nb::none();
      nb::object result = build(std::move(id), std::move(*region), plan, descriptor.details);
      const bool done =
          !result.is_none() &&
          attachment->finish_import(handle, descriptor.layout, take, {started_ns, next_id(), {}});
      return done ? result : nb::none();
    } catch (const std::runtime_error&) {
      return nb::none();
    }
  }

  nb::object import_plan(const std::string& layout) {
    return remembered(imports_, layout, [&] { return call(plan_import_, bytes_of(layout)); });
  }

  static nb::object array_over(Region region, nb::handle plan) {
    const auto [data, writable] = std::pair(region.data, region.writable);
    return numpy::make_array(plan[1], nb::cast<std::vector<Py_intptr_t>>(plan[3]), data, writable,
                             nb::cast(std::move(region)));
  }

  static std::string key_of(const PyObject* dtype, const Py_intptr_t* shape, int ndim) {
    std::string key(reinterpret_cast<const char*>(&dtype), sizeof dtype);
    if (ndim)
      key.append(reinterpret_cast<const char*>(shape), sizeof *shape * static_cast<size_t>(ndim));
    return key;
  }

  // A refusal is not remembered, since its key may name an object that then goes.
  template <typename Ask>
  static nb::object remembered(Memory& memory, const std::string& key, Ask ask) {
    if (const auto found = memory.find(key); found != memory.end()) return found->second;
    nb::object answer = ask();
    if (answer.is_none()) return answer;
    if (memory.size() >= kRemembered) Memory().swap(memory);
    return memory.try_emplace(key, std::move(answer)).first->second;
  }

  static bool read_shape(nb::handle shape, std::vector<Py_intptr_t>& extents) {
    const bool is_tuple = PyTuple_CheckExact(shape.ptr());
    for (Py_ssize_t i = 0; i < (is_tuple ? PyTuple_GET_SIZE(shape.ptr()) : 1); ++i) {
      PyObject* const extent = is_tuple ? PyTuple_GET_ITEM(shape.ptr(), i) : shape.ptr();
      if (!PyLong_CheckExact(extent) || !nb::try_cast(nb::handle(extent), extents.emplace_back()))
        return false;
    }
    return true;
  }

  nb::str id_of(Ticket handle) const {
    char text[2 * kHexDigits];
    std::memcpy(text, arena_, kHexDigits);
    write_hex(handle, text + kHexDigits);
    return nb::str(text, sizeof text);
  }

  // Zero unless it is a Ref or an id of this arena.
  Ticket handle_of(nb::handle ref, nb::object& id) const {
    id = ref.type().is(ref_type_) ? nb::getattr(ref, ref_) : nb::borrow(ref);
    if (!PyUnicode_CheckExact(id.ptr()) || !PyUnicode_IS_ASCII(id.ptr()) ||
        PyUnicode_GET_LENGTH(id.ptr()) != 2 * kHexDigits) {
      return 0;
    }
    const char* const text = static_cast<const char*>(PyUnicode_DATA(id.ptr()));
    Ticket handle = 0;
    const char* const end =
        std::from_chars(text + kHexDigits, text + 2 * kHexDigits, handle, 16).ptr;
    return end == text + 2 * kHexDigits && std::memcmp(text, arena_, kHexDigits) == 0 ? handle : 0;
  }

  static nb::object interned(const char* text) {
    return nb::steal(PyUnicode_InternFromString(text));
  }

  std::shared_ptr<Attachment> attachment_;
  char arena_[kHexDigits] = {};
  nb::object ref_type_, view_type_, decode_details_, plan_export_, plan_import_, plan_empty_;
  nb::object dlpack_ = interned("dlpack"), cpu_ = interned("cpu"), python_ = interned("python"),
             shared_ = interned("shared"), staged_ = interned("staged"), ref_ = interned("ref");
  nb::object attachment_object_, plain_details_;
  const nb::object view_fields_[7] = {interned("_ref_id"),    interned("_region"),
                                      interned("_layout"),    interned("_plain_dtype"),
                                      interned("_details"),   interned("_connection"),
                                      interned("_attachment")};
  Memory exports_, imports_, blanks_;
};

}  // namespace

void bind_lane(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Lane>(module, "Lane")
      .def(nb::init<std::shared_ptr<Attachment>, nb::handle>(), "attachment"_a.none(), "rules"_a)
      .def("shut", &Lane::shut)
      .def("export", &Lane::export_array, nb::arg().none(), nb::arg().none(), nb::arg(),
           nb::arg() = false)
      .def("accept", &Lane::accept)
      .def("empty", &Lane::empty, nb::arg().none(), nb::arg().none())
      .def("open", &Lane::open, nb::arg().none(), nb::arg(), nb::arg())
      .def("get", &Lane::get, nb::arg().none(), nb::arg())
      .def("close", &Lane::close, nb::arg().none());
}

}  // namespace bridge::python
