#include "value.hpp"

#include <algorithm>
#include <cmath>

#include "dtypes.hpp"
#include "error.hpp"

namespace bridge::client {
namespace {

constexpr const char* kKinds[] = {nullptr, "dlpack", "arrow", "tree"};
constexpr int32_t kMaxDimensions = 64;
constexpr size_t kMaxDetailsBytes = 1 << 20, kMaxNameCharacters = 255;

int64_t times(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) throw bad_request("shape: its sizes overflow 64 bits");
  return a;
}

std::vector<int64_t> row_major(const std::vector<int64_t>& shape, int64_t item) {
  std::vector<int64_t> strides(shape.size());
  for (size_t axis = shape.size(); axis--; item = times(item, std::max<int64_t>(shape[axis], 1)))
    strides[axis] = item;
  return strides;
}

void describe_tensor(const bridge_value& value, Outgoing& out) {
  const std::string dtype = value.dtype ? value.dtype : "uint8";
  const auto item = static_cast<int64_t>(item_bytes(dtype));
  if (value.ndim < 0 || value.ndim > kMaxDimensions || (value.ndim && !value.shape))
    throw bad_request("shape: expected 0 to 64 dimensions, with their extents");
  std::vector<int64_t> shape{static_cast<int64_t>(out.size) / std::max<int64_t>(item, 1)};
  if (value.shape) shape.assign(value.shape, value.shape + value.ndim);
  int64_t needed = item;
  for (const int64_t extent : shape) {
    if (extent < 0) throw bad_request("shape: expected extents of zero or more");
    needed = times(needed, extent);
  }
  if (static_cast<uint64_t>(needed) != out.size) {
    throw bad_request("shape: that many " + dtype + " take " + std::to_string(needed) +
                      " bytes, not " + std::to_string(out.size));
  }
  out.layout.text("dtype", dtype).numbers("shape", shape);
  const auto dense = row_major(shape, item);
  if (!value.strides || !value.shape || !needed) return;
  if (value.parts) throw bad_request("strides: parts cannot have them");
  std::vector<int64_t> strides = dense;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) strides[axis] = times(value.strides[axis], item);
  }
  if (strides == dense) return;
  out.parts = {StridedView(static_cast<const std::byte*>(value.data), shape, strides, item)};
  out.strides = std::move(strides);
}

void label(const bridge_value& value, Outgoing& out) {
  out.details.text("owner", value.owner ? value.owner : "c").text_if("name", value.name);
  if (value.name &&
      (!*value.name || check_utf8(value.name, "name") > kMaxNameCharacters || is_id(value.name)))
    throw bad_request("name: expected 1 to 255 characters, other than an id's 32 hex digits");
  if (value.metadata.size) {
    const Packed metadata({static_cast<const char*>(value.metadata.data), value.metadata.size});
    metadata.check_metadata();
    out.details.raw("metadata", metadata.encoded());
  }
  if (out.details.encoded().size() > kMaxDetailsBytes)
    throw bad_request("metadata: the limit is " + std::to_string(kMaxDetailsBytes) + " bytes");
  if (!(value.ttl_s >= 0)) throw bad_request("ttl_s: expected seconds, zero or more");
}

std::string map_of(const std::string& id, const Descriptor& descriptor) {
  const Packed layout(descriptor.layout), details(descriptor.details);
  const std::string route = layout["route"].text("staged");
  return Fields()
      .raw("kind", layout["kind"].encoded())
      .text("device", layout["device"].text("cpu"))
      .raw("dtype", layout["dtype"].encoded())
      .raw("shape", layout["shape"].encoded())
      .text("owner", details["owner"].text("python"))
      .text("ref", id)
      .flag("copy", route != "shared")
      .raw("bytes", layout["size_bytes"].encoded())
      .raw("metadata", details["metadata"] ? details["metadata"].encoded() : "\x80")
      .text("route", route)
      .encoded();
}

}  // namespace

const char* name_of(bridge_kind kind) {
  if (static_cast<size_t>(kind) >= std::size(kKinds)) throw bad_request("kind: no such kind");
  return kKinds[kind];
}

bridge_kind kind_named(const std::string& name) {
  for (const bridge_kind kind : {BRIDGE_DLPACK, BRIDGE_ARROW, BRIDGE_TREE}) {
    if (name == kKinds[kind]) return kind;
  }
  return BRIDGE_ANY;
}

bool is_id(std::string_view text) {
  return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == text.npos;
}

Outgoing::Outgoing(const bridge_value& value)
    : kind(value.kind ? value.kind : BRIDGE_DLPACK),
      ttl_s(value.ttl_s > 0 && std::isfinite(value.ttl_s) ? value.ttl_s : -1),
      is_named(value.name) {
  const bridge_bytes whole{value.data, value.size}, *part = value.parts ? value.parts : &whole;
  for (size_t left = value.parts ? value.part_count : 1; left--; ++part) {
    if ((part->size && !part->data) || __builtin_add_overflow(size, part->size, &size))
      throw bad_request("data: it is NULL, or its size overflows");
    parts.emplace_back(static_cast<const std::byte*>(part->data), part->size);
  }
  layout.text("kind", name_of(kind)).number("size_bytes", size);
  if (kind == BRIDGE_DLPACK) {
    describe_tensor(value, *this);
  } else {
    const std::string form = value.form ? value.form : "table";
    if (form != "table" && form != "array" && form != "chunked_array")
      throw bad_request("form: expected table, array or chunked_array");
    // No shape says that its producer has not parsed it, so readers validate it.
    layout.raw("dtype", Packed().encoded()).numbers("shape", {}).text("form", form);
  }
  label(value, *this);
}

void Outgoing::copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold) const {
  for (const StridedView& part : parts) {
    const uint64_t skipped = std::min(from, part.size());
    const uint64_t taken = std::min(count, part.size() - skipped);
    if (taken) part.copy_to(destination, skipped, taken, cold);
    from -= skipped, count -= taken, destination += taken;
  }
}

Ref::Ref(const std::string& id, const Descriptor& descriptor) : Ref(map_of(id, descriptor)) {}

Ref::Ref(std::string_view encoded) : bridge_ref{}, map_(encoded) {
  const Packed fields(map_);
  id = (id_ = fields["ref"].text()).c_str();
  kind = kind_named(fields["kind"].text());
  route = (route_ = fields["route"].text()).c_str();
  if (fields["dtype"]) dtype = (dtype_ = fields["dtype"].text()).c_str();
  shape_ = fields["shape"].numbers();
  shape_.reserve(1);  // so that a scalar's is not NULL
  shape = shape_.data();
  ndim = static_cast<int32_t>(shape_.size());
  size = fields["bytes"].number();
  const std::string_view labels = fields["metadata"].encoded();
  metadata = {labels.data(), labels.size()};
  map = {map_.data(), map_.size()};
}

View::View(Region region, std::unique_ptr<Ref> own_ref, std::string own_form)
    : bridge_view{}, ref_(std::move(own_ref)), form_(std::move(own_form)) {
  ref = ref_.get();
  form = form_.c_str();
  point_at(std::move(region));
}

void View::point_at(Region region) {
  region_ = std::move(region);
  data = region_.data, size = region_.size, writable = region_.writable;
}

void View::note_fallback(std::string reason) { fallback = (fallback_ = std::move(reason)).c_str(); }

bool View::needs_packing(Packed layout, int flags) {
  if (!layout["strides"]) return false;
  const auto item = static_cast<int64_t>(item_bytes(layout["dtype"].text()));
  const auto strides = layout["strides"].numbers();
  return flags & BRIDGE_ROW_MAJOR || !item ||
         std::any_of(strides.begin(), strides.end(), [&](int64_t s) { return s < 0 || s % item; });
}

void View::arrange(Packed layout, int flags) {
  if (needs_packing(layout, flags)) {
    const auto from = [&](const std::byte* first) {
      return StridedView(first, layout["shape"].numbers(), layout["strides"].numbers(),
                         static_cast<int64_t>(item_bytes(ref->dtype)));
    };
    const StridedView source = from(region_.data + from(region_.data).below());
    Region packed = Region::allocate(source.size());
    source.copy_to(packed.data, 0, packed.size, false);
    note_fallback("layout");
    return point_at(std::move(packed));
  }
  if ((is_mutable = bool(layout["mutable"]))) point_at(Attachment::writable(region_));
  for (const int64_t stride : layout["strides"].numbers())
    strides_.push_back(stride / static_cast<int64_t>(item_bytes(ref->dtype)));
  if (!strides_.empty()) strides = strides_.data();
}

DLManagedTensorVersioned* View::to_dlpack() const {
  if (!ref || ref->kind != BRIDGE_DLPACK) {
    throw Error(BRIDGE_INVALID_KIND, "the view is not of a tensor",
                ref && ref->kind ? name_of(ref->kind) : "");
  }
  const dlpack::DataType type = dlpack_type(ref->dtype);
  const std::vector<int64_t> shape(ref->shape, ref->shape + ref->ndim);
  auto* managed =
      dlpack::manage<dlpack::Versioned>({data, dlpack::kCpu, 0, std::make_shared<Region>(region_)},
                                        type, shape, strides ? strides_ : row_major(shape, 1));
  managed->major = dlpack::kMajor, managed->minor = dlpack::kMinor;
  managed->flags = (writable ? 0 : dlpack::kReadOnly) | (fallback ? dlpack::kCopied : 0) |
                   (type.bits * type.lanes < 8 ? dlpack::kPadded : 0);
  return reinterpret_cast<DLManagedTensorVersioned*>(managed);
}

}  // namespace bridge::client
