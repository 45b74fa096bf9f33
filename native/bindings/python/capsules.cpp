// DLPack capsules in both directions, and a look inside Arrow's.
#include <cstring>

#include "bindings.hpp"
#include "bindings/dlpack.hpp"

namespace bridge::python {
namespace {

template <typename Managed>
void delete_if_unused(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, Managed::kName)) return;  // renamed by the consumer that owns it
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kName));
  managed->deleter(managed);
}

template <typename Managed>
nb::object wrap(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, Managed::kName, delete_if_unused<Managed>);
  if (!capsule) {
    managed->deleter(managed);
    throw nb::python_error();
  }
  return nb::steal(capsule);
}

dlpack::Memory memory_of(nb::handle source) {
  if (nb::isinstance<Region>(source)) {
    const auto region = std::make_shared<Region>(nb::cast<const Region&>(source));
    return {region->data, dlpack::kCpu, 0, region};
  }
  const auto& [memory, address, size] = nb::cast<const DeviceRegion&>(source);
  const bool is_cuda = memory->device.driver.platform() == gpu::Platform::kCuda;
  return {reinterpret_cast<void*>(address), is_cuda ? dlpack::kCuda : dlpack::kRocm,
          memory->device.ordinal, memory};
}

nb::object make_capsule(nb::handle source, uint8_t code, uint8_t bits, uint16_t lanes,
                        const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
                        std::optional<uint64_t> flags) {
  if (shape.size() != strides.size()) throw std::invalid_argument("one stride for each axis");
  const dlpack::Memory memory = memory_of(source);
  if (!flags)
    return wrap(dlpack::manage<dlpack::Legacy>(memory, {code, bits, lanes}, shape, strides));
  auto* managed = dlpack::manage<dlpack::Versioned>(memory, {code, bits, lanes}, shape, strides);
  managed->major = dlpack::kMajor;
  managed->minor = dlpack::kMinor;
  managed->flags = *flags;
  return wrap(managed);
}

// A consumed capsule. Its producer's deleter runs when this and all its regions have gone.
struct Foreign {
  const dlpack::Tensor* tensor;
  uint64_t flags;
  std::shared_ptr<void> owner;
};

template <typename Managed>
std::shared_ptr<Managed> consume(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return {managed, [](Managed* self) {
            const nb::error_scope keep_pending_error;  // the deleter may run Python code
            if (self->deleter) into_python([&] { self->deleter(self); });
          }};
}

Foreign open_capsule(nb::handle capsule) {
  Foreign foreign{};
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::Legacy::kName)) {
    const auto managed = consume<dlpack::Legacy>(capsule);
    foreign = {&managed->tensor, 0, managed};
  } else if (PyCapsule_IsValid(capsule.ptr(), dlpack::Versioned::kName)) {
    const auto managed = consume<dlpack::Versioned>(capsule);
    if (managed->major != dlpack::kMajor) {
      throw std::invalid_argument("DLPack major version " + std::to_string(managed->major) +
                                  " is not supported");
    }
    foreign = {&managed->tensor, managed->flags, managed};
  } else {
    throw std::invalid_argument("not a DLPack capsule, or one that was already consumed");
  }
  if (foreign.tensor->ndim < 0 || (foreign.tensor->ndim > 0 && !foreign.tensor->shape)) {
    throw std::invalid_argument("the capsule has no shape");
  }
  return foreign;
}

std::optional<std::vector<int64_t>> axes_of(const Foreign& foreign, const int64_t* values) {
  if (!values && foreign.tensor->ndim > 0) return std::nullopt;
  return std::vector<int64_t>(values, values + foreign.tensor->ndim);
}

// The bytes from `below` before the first element. Only the caller knows how the type is packed.
Region region_of(const Foreign& foreign, uint64_t below, uint64_t span) {
  if (span == 0) return Region::allocate(0);
  if (!foreign.tensor->data) throw std::invalid_argument("the capsule has no data");
  auto* first = static_cast<std::byte*>(foreign.tensor->data) + foreign.tensor->byte_offset;
  if (!is_mapped(first - below, span))
    throw std::invalid_argument("the capsule points to no memory, as for a freed tensor");
  return {first - below, span, !(foreign.flags & dlpack::kReadOnly), nullptr, foreign.owner};
}

// The leading members of the Arrow C data interface's structs.
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  ArrowSchema **children, *dictionary;
  void (*release)(ArrowSchema*);
  void* private_data;
};
struct ArrowArrayStream {
  int (*get_schema)(ArrowArrayStream*, ArrowSchema*);
  void *get_next, *get_last_error, *release;
};

// Whether the top-level type is a struct, and whether it is nullable, leaving the capsule unused.
std::pair<bool, bool> peek_arrow(nb::handle capsule) {
  const auto describe = [](const ArrowSchema& schema) {
    if (!schema.release) throw std::invalid_argument("the Arrow schema was already consumed");
    constexpr int64_t kNullable = 2;
    return std::pair(std::strcmp(schema.format, "+s") == 0, (schema.flags & kNullable) != 0);
  };
  if (PyCapsule_IsValid(capsule.ptr(), "arrow_schema")) {
    return describe(
        *static_cast<ArrowSchema*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_schema")));
  }
  auto* stream =
      static_cast<ArrowArrayStream*>(PyCapsule_GetPointer(capsule.ptr(), "arrow_array_stream"));
  if (!stream) throw nb::python_error();
  ArrowSchema schema{};
  if (!stream->release || stream->get_schema(stream, &schema) != 0) {
    throw std::invalid_argument("the Arrow stream gives no schema");
  }
  const auto description = describe(schema);
  schema.release(&schema);
  return description;
}

}  // namespace

void bind_capsules(nb::module_& module) {
  module.attr("READ_ONLY") = dlpack::kReadOnly;
  module.attr("COPIED") = dlpack::kCopied;
  module.attr("PADDED") = dlpack::kPadded;
  module.def("make_capsule", &make_capsule, "region"_a, "code"_a, "bits"_a, "lanes"_a, "shape"_a,
             "strides"_a, "flags"_a.none());
  module.def("open_capsule", &open_capsule);
  module.def("peek_arrow", &peek_arrow);

  nb::class_<Foreign>(module, "Foreign")
      .def_ro("flags", &Foreign::flags)
      .def_prop_ro("device_type", [](const Foreign& self) { return self.tensor->device_type; })
      .def_prop_ro("device_id", [](const Foreign& self) { return self.tensor->device_id; })
      .def_prop_ro("address",
                   [](const Foreign& self) {
                     return reinterpret_cast<uintptr_t>(self.tensor->data) +
                            self.tensor->byte_offset;
                   })
      .def_prop_ro("dtype",
                   [](const Foreign& self) {
                     const dlpack::DataType& dtype = self.tensor->dtype;
                     return std::tuple(dtype.code, dtype.bits, dtype.lanes);
                   })
      .def_prop_ro("shape",
                   [](const Foreign& self) { return axes_of(self, self.tensor->shape).value(); })
      .def_prop_ro("strides",
                   [](const Foreign& self) { return axes_of(self, self.tensor->strides); })
      .def("region", &region_of);
}

}  // namespace bridge::python
