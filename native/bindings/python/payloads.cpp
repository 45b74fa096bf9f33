#include "payloads.hpp"

#include <system_error>

#include "memo.hpp"

namespace bridge::python {
namespace {

bool names_gpu(nb::handle layout) { return !nb::getattr(layout, "uuid").is_none(); }

Region unshared(const Region& read_only) {
  try {
    return copy_on_write(read_only);
  } catch (const std::system_error&) {
    return read_only;
  }
}

// Makes the payloads of arrays, and asks `plan(array)` once for each dtype, shape and strides.
class ArrayEncoder {
 public:
  explicit ArrayEncoder(nb::callable plan) : plan_(std::move(plan)) {}

  ArrayPayload encode(nb::handle x) {
    PyArrayObject* const array = numpy::as_array(x);
    PyArray_Descr* const dtype = PyArray_DESCR(array);
    const auto ask = [&] {  // the dtype is kept, since the key has its address
      return std::pair(nb::borrow(reinterpret_cast<PyObject*>(dtype)),
                       checked<ArrayPlan>(call(plan_, x)));
    };
    if (PyDataType_HASFIELDS(dtype)) return {x, ask().second};  // its names can be changed

    const size_t axes_bytes = sizeof(npy_intp) * static_cast<size_t>(PyArray_NDIM(array));
    const bool is_row_major = PyArray_IS_C_CONTIGUOUS(array);
    key_.assign(reinterpret_cast<const char*>(&dtype), sizeof dtype).push_back(is_row_major);
    if (axes_bytes) key_.append(reinterpret_cast<const char*>(PyArray_DIMS(array)), axes_bytes);
    if (!is_row_major)
      key_.append(reinterpret_cast<const char*>(PyArray_STRIDES(array)), axes_bytes);
    return {x, plans_.find(key_, ask).second};
  }

 private:
  nb::object plan_;
  std::string key_;
  Memo<std::pair<nb::object, nb::object>> plans_;
};

}  // namespace

Description::Description(Any its_layout, const nb::bytes& encoded_layout,
                         const nb::bytes& encoded_details)
    : descriptor{std::string(view_of(encoded_layout)), std::string(view_of(encoded_details))},
      layout(std::move(its_layout)),
      kind(layout.attr("kind")),
      device(layout.attr("device")),
      dtype(layout.attr("dtype")),
      shape(layout.attr("shape")),
      size_bytes(layout.attr("size_bytes")),
      route(layout.attr("route")) {}

Any make_ref(uint64_t arena_id, HandleId handle, const Description& about, const Options& options,
             bool is_shared) {
  // Options are reused, and each ref has a dict of its own.
  const nb::object metadata = options.metadata.size() ? nb::object(options.metadata) : nb::dict();
  return call(ref_type(), about.kind, about.device, about.dtype, about.shape, options.owner,
              id_text(arena_id, handle), nb::bool_(!is_shared), about.size_bytes, metadata,
              about.route);
}

std::optional<std::pair<const std::byte*, uint64_t>> ArrayPayload::in_place() {
  const bool is_writable = PyArray_ISWRITEABLE(numpy::as_array(array));
  // Others were promised that the bytes of a read-only array do not change.
  if (!plan.shared || (plan.is_mutable && !is_writable)) return std::nullopt;
  const std::byte* const lowest = elements_.lowest();
  const uint64_t span = elements_.span();
  // An earlier export may have moved it to a copy-on-write mapping.
  return std::pair(is_writable ? lowest : PrivateMappings::original_of(lowest, span), span);
}

bool ArrayPayload::is_sole_writer() {
  constexpr Py_ssize_t kOwnReferences = 2;  // `array` and `source`
  if (plan.is_mutable || !source.is(array) || !numpy::has_memory_to_itself(numpy::as_array(array)))
    return false;
  referrers_ = referrers_of(array.ptr(), kOwnReferences);
  return referrers_ != Referrers::kUnknown;
}

void ArrayPayload::shared_as(const Region& read_only) {
  if (referrers_ == Referrers::kVariables) shared_ = read_only;
}

void ArrayPayload::stage(const std::vector<Region>& blocks) {
  copy_elements(elements_, blocks.at(0), 0, is_cold(blocks[0]));
  if (elements_.size() > kCopyWithGilBytes) check_signals();
}

void ArrayPayload::finish(bool is_shared) {
  if (!plan.is_mutable) numpy::freeze(source, is_shared);  // so that refilling it fails loudly
  // PyTorch would write to it even so.
  if (shared_) numpy::move_to(numpy::as_array(array), elements_.lowest(), unshared(*shared_));
}

PythonPayload::PythonPayload(nb::handle payload)
    : payload_(payload),
      kind_(nb::cast<std::string>(payload.attr("layout").attr("kind"))),
      sizes_(nb::cast<Sizes>(payload.attr("sizes"))) {}

bool PythonPayload::is_for_gpu() const { return names_gpu(payload_.attr("layout")); }

std::optional<std::pair<const std::byte*, uint64_t>> PythonPayload::in_place() {
  const auto region = nb::cast<std::optional<Region>>(call_method(payload_, "in_place"));
  if (!region) return std::nullopt;
  return std::pair(region->data, region->size);
}

void PythonPayload::stage(const std::vector<Region>& blocks) {
  call_method(payload_, "stage", blocks);
}

void PythonPayload::add_shared(std::vector<Buffer>& buffers) {
  buffers = nb::cast<std::vector<Buffer>>(call_method(payload_, "with_shared", buffers));
}

const Description& PythonPayload::description(bool is_shared) {
  if (!description_) description_ = call_method(payload_, "describe", is_shared);
  return nb::cast<const Description&>(description_);
}

void bind_payloads(nb::module_& module) {
  nb::class_<Description>(module, "Description")
      .def(nb::init<Any, const nb::bytes&, const nb::bytes&>())
      .def_ro("layout", &Description::layout);

  nb::class_<Options>(module, "ExportOptions")
      .def(
          "__init__",
          [](Options* self, nb::str owner, decltype(Options::metadata) metadata,
             std::optional<std::string> name, const nb::bytes& layout, const nb::bytes& details,
             std::optional<double> ttl_s, bool transient, uint64_t producer,
             std::optional<bool> persist) {
            const Descriptor entries{std::string(view_of(layout)), std::string(view_of(details))};
            new (self) Options{{entries, {ttl_s.value_or(-1), producer, transient}},
                               owner,
                               metadata,
                               name,
                               persist};
          },
          "owner"_a, "metadata"_a, "name"_a.none(), "layout"_a, "details"_a, "ttl_s"_a.none(),
          "transient"_a, "producer"_a, "persist"_a.none())
      .def("for_cache",
           [](Options options, uint32_t cache, const nb::bytes& key) {
             options.lifetime.cache = cache, options.lifetime.transient = true;
             options.entries.key = view_of(key);
             return options;
           })
      .def("yielding",
           [](Options options) {
             options.lifetime.yields = true;
             return options;
           })
      .def_prop_ro("cache", [](const Options& self) { return self.lifetime.cache; })
      .def_prop_ro("key", [](const Options& self) { return bytes_of(self.entries.key); })
      .def_ro("owner", &Options::owner)
      .def_ro("metadata", &Options::metadata)
      .def_ro("name", &Options::name)
      .def_ro("persist", &Options::persist)
      .def_prop_ro("transient", [](const Options& self) { return self.lifetime.transient; })
      .def_prop_ro("ttl_s", [](const Options& self) {
        return self.lifetime.ttl_s < 0 ? std::nullopt : std::optional(self.lifetime.ttl_s);
      });

  nb::class_<ArrayPlan>(module, "ArrayPlan")
      .def(
          "__init__",
          [](ArrayPlan* self, Any layout, Any fields, const Description& staged,
             std::optional<Description> shared, std::vector<int> axes) {
            new (self) ArrayPlan{layout,
                                 fields,
                                 staged,
                                 shared,
                                 axes,
                                 nb::cast<bool>(layout.attr("mutable")),
                                 names_gpu(layout),
                                 {nb::cast<uint64_t>(staged.size_bytes)}};
          },
          "layout"_a, "fields"_a.none(), "staged"_a, "shared"_a.none(), "axes"_a);

  nb::class_<DescribedPayload>(module, "NativePayload")
      .def("stage", &DescribedPayload::stage)
      .def("describe", &DescribedPayload::description)
      .def("finish", &DescribedPayload::finish);

  nb::class_<ArrayPayload, DescribedPayload>(module, "ArrayPayload")
      .def_prop_ro("array", [](const ArrayPayload& self) { return nb::borrow<Any>(self.array); })
      .def_rw("source", &ArrayPayload::source)
      .def_prop_ro("layout", [](const ArrayPayload& self) { return self.plan.layout; })
      .def_prop_ro("fields", [](const ArrayPayload& self) { return self.plan.fields; })
      .def_prop_ro("sizes", &ArrayPayload::sizes)
      .def("write_to", [](const ArrayPayload& self, nb::handle pieces) {
        call_method(pieces, "add",
                    Strided{numpy::elements_of(numpy::as_array(self.array)), self.array});
      });

  nb::class_<ArrayEncoder>(module, "ArrayEncoder")
      .def(nb::init<nb::typed<nb::callable, ArrayPlan(Any)>>())
      // As a codec's `encode`, which is also given the context and the progress
      .def("encode",
           [](ArrayEncoder& self, nb::handle x, nb::handle, nb::handle) { return self.encode(x); })
      .def("encode", &ArrayEncoder::encode);
}

}  // namespace bridge::python
