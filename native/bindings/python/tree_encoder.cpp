// Turns a tree into a payload, in the format of `protocol/data.md`. It walks plain containers,
// plain values and NumPy's arrays itself, and asks `bridge.codecs.tree_writer` about everything
// else.
#include <unordered_map>

#include "generated/limits.hpp"
#include "memo.hpp"
#include "msgpack.hpp"
#include "packing.hpp"
#include "payloads.hpp"

namespace bridge::python {
namespace {

constexpr uint64_t kNodesBetweenChecks = 1 << 16, kBytesBetweenChecks = 1 << 20;
constexpr Py_ssize_t kLeastRepeatedLength = 1024;  // shorter text and bytes are written each time

// The references that an object has if it is in only one place, where the walk has met it. Most
// objects are, and so need not be remembered.
constexpr Py_ssize_t kOfItem = 2;    // its container's, and that of `pending_`
constexpr Py_ssize_t kOfAnswer = 1;  // that of the answer of `Others.simplify`
constexpr Py_ssize_t kOfRoot = PY_SSIZE_T_MAX;

// The bytes of any tensors that are on GPUs come first. Unless they are left there, they are copied
// to the start of the first buffer.
class TreePayload : public DescribedPayload {
 public:
  explicit TreePayload(Packing placed) : packing(std::move(placed)) {}

  std::string_view kind() const override { return "tree"; }
  const Sizes& sizes() const override { return own_sizes; }
  bool is_for_gpu() const override { return gpu_bytes > 0; }
  std::optional<std::pair<const std::byte*, uint64_t>> in_place() override { return std::nullopt; }
  const Description& description(bool) override { return *nb::inst_ptr<Description>(described); }
  void stage(const std::vector<Region>& blocks) override {
    if (blocks.size() != own_sizes.size() || blocks.back().size != own_sizes.back())
      throw std::invalid_argument("the blocks are unfit");
    if (!gpu_bytes) return stage_host_part(blocks);
    call_method(others.attr("on_gpus"), "download", blocks[0].slice(0, gpu_bytes));
    std::vector<Region> rest = blocks;
    rest[0] = rest[0].slice(gpu_bytes, rest[0].size - gpu_bytes);
    stage_host_part(rest);
  }
  void stage_host_part(const std::vector<Region>& blocks) {
    packing.copy_to(blocks);
    if (others) call_method(others, "stage_tables", blocks);
    std::memcpy(blocks.back().data + packing.buffer_sizes.back(), index.data(), index.size());
  }
  // From here on the payload is only the rest. Tells whether the whole tree is shared.
  bool leave_on_gpus(bool are_shared) {
    own_sizes[0] -= std::exchange(gpu_bytes, 0);
    return is_shared = are_shared && packing.copies_nothing();
  }
  void add_shared(std::vector<Buffer>& buffers) override {
    buffers.insert(buffers.end() - 1, packing.shared.begin(), packing.shared.end());
  }
  bool shares_all_data() const override { return is_shared; }
  void finish(bool) override {
    if (packing.shared.empty() || nb::cast<bool>(description(false).layout.attr("mutable"))) return;
    for (const size_t i : packing.shared_arrays) numpy::freeze(packing.arrays()[i], true);
  }

  Packing packing;
  Sizes own_sizes;
  uint64_t gpu_bytes = 0;
  bool is_shared = false;
  std::string index;  // with its size after it
  nb::object described, others;
};

struct TreeEncoder {
  // Each takes Python's word once, and remembers it. A dtype that is not plain has no bytes.
  nb::bytes type_of(PyArray_Descr* dtype, bool is_scalar) {
    const nb::handle own(reinterpret_cast<PyObject*>(dtype));
    const auto ask = [&] {  // the dtype is kept, since the key has its address
      return std::pair(nb::borrow(own),
                       nb::cast<nb::bytes>(call(encode_type, own, nb::bool_(is_scalar))));
    };
    if (PyDataType_HASFIELDS(dtype)) return ask().second;  // its names can be changed
    std::string key(reinterpret_cast<const char*>(&dtype), sizeof dtype);
    return types.find(key += is_scalar, ask).second;
  }
  // Such a root is of one of Python's or NumPy's own types, which never go.
  nb::object description_of(nb::handle type, uint64_t leaves, uint64_t size, uint64_t index_size) {
    const uint64_t key[] = {size, leaves, index_size, reinterpret_cast<uintptr_t>(type.ptr())};
    return descriptions.find({reinterpret_cast<const char*>(key), sizeof key}, [&] {
      return checked<Description>(
          call(describe, type, nb::int_(leaves), nb::int_(size), nb::int_(index_size)));
    });
  }

  nb::object encode_type, describe, make_others;
  Memo<std::pair<nb::object, nb::bytes>> types;
  Memo<nb::object> descriptions;
};

// A node, and the annotations of the nodes in it.
struct Document {
  msgpack::Writer node, annotations;
  uint64_t nodes = 0, annotation_count = 0;

  void write_annotations(msgpack::Writer& out) const {
    out.array(annotation_count), out.bytes += annotations.bytes;
  }
};

// One tree on its way to a payload.
class Walk {
 public:
  Walk(TreeEncoder& encoder, nb::handle context, nb::handle progress)
      : encoder_(encoder), context_(context), progress_(progress) {
    root_.bytes.reserve(256), pending_.reserve(32), path_.reserve(8);
  }
  Walk(TreeEncoder& encoder, nb::handle others) : Walk(encoder, {}, {}) {
    others_ = nb::borrow(others);
    shares_ = nb::cast<bool>(others.attr("shares"));
  }

  TreePayload encode(nb::handle value) {
    nb::object error;
    try {
      node(value, 0, kOfRoot);
    } catch (const nb::python_error& thrown) {
      if (!thrown.matches(attribute_of("bridge.errors", "BridgeError"))) throw;
      error = nb::borrow(thrown.value());
    }
    if (error) {  // Python code must not run inside a handler, as `Session::run` explains
      call(attribute_of("bridge.codecs.tree_writer", "add_path"), error, path());
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
    using Tables = std::vector<Packing::Other>;
    const Tables tables = others_ ? nb::cast<Tables>(call_method(others_, "tables")) : Tables();
    sharing_.share = [&](const std::byte* data, uint64_t size) {
      return nb::cast<std::optional<Region>>(
          call_method(others_, "share", reinterpret_cast<uintptr_t>(data), size));
    };
    const auto [gpu_bytes, gpu_buffers, gpu_leaves] =
        on_gpus_.empty() ? GpuPlacement()
                         : nb::cast<GpuPlacement>(call_method(others_, "place_on_gpus"));
    TreePayload payload(Packing(std::move(arrays_), tables, sharing_, kMaxBuffers - gpu_buffers));
    payload.index = index(payload.packing, gpu_bytes, gpu_leaves);
    payload.is_shared =
        !gpu_bytes && payload.packing.copies_nothing() && !payload.packing.shared.empty();
    payload.own_sizes = payload.packing.buffer_sizes;
    payload.own_sizes[0] += payload.gpu_bytes = gpu_bytes;
    payload.own_sizes.back() += payload.index.size();
    uint64_t size = 0;
    for (const uint64_t buffer : payload.own_sizes) size += buffer;
    for (const Region& buffer : payload.packing.shared) size += buffer.size;
    const uint64_t leaves = type_of_.size() + tables.size();
    payload.others = others_;
    const nb::object type = nb::borrow(value.type());
    const uint64_t index_size = payload.index.size();
    payload.described =
        others_ ? checked<Description>(call_method(others_, "describe", type, leaves, size,
                                                   index_size, payload.shares_all_data()))
                : encoder_.description_of(type, leaves, size, index_size);
    return payload;
  }

 private:
  struct Step {
    size_t keys;  // where its dict's keys start in `pending_`, or kNoKeys
    size_t position;
  };
  static constexpr size_t kNoKeys = SIZE_MAX;

  // How an object that has been written is referred to when it is met again.
  enum class Again { kRewritten, kByTensor, kBySameNode };

  struct Written {
    nb::object object;  // so that its address is not reused
    Again again;
    uint64_t number;                  // of its tensor, or else of its value
    std::optional<uint64_t> in_root;  // its node's number, unless only details have it
  };

  using Axes = std::vector<int64_t>;
  using GpuLeaves = std::vector<std::tuple<uint64_t, Axes, std::optional<Axes>>>;
  using GpuPlacement = std::tuple<uint64_t, size_t, GpuLeaves>;  // as `place_on_gpus` says

  nb::handle others() {
    if (!others_) others_ = call(encoder_.make_others, context_, progress_);
    return others_;
  }

  [[noreturn]] static void refuse(const char* error, const std::string& message) {
    PyErr_Clear();
    PyErr_SetString(attribute_of("bridge.errors", error).ptr(), message.c_str());
    throw nb::python_error();
  }

  nb::list path() const {
    nb::list keys;
    for (const auto [first, position] : path_)
      keys.append(first == kNoKeys ? nb::int_(position) : pending_[first + position]);
    return keys;
  }

  void node(nb::handle x, uint32_t depth, Py_ssize_t references) {
    value(x, depth, references);
    ++document_.nodes;
  }

  // A node is one value, and each of its annotations makes one more.
  void value(nb::handle x, uint32_t depth, Py_ssize_t references) {
    write(x, depth, references);
    ++values_;
  }

  void write(nb::handle x, uint32_t depth, Py_ssize_t references) {
    if (++nodes_ % kNodesBetweenChecks == 0) check_size();
    PyObject* const object = x.ptr();
    if (PyUnicode_CheckExact(object) && PyUnicode_GET_LENGTH(object) < kLeastRepeatedLength)
      return text(object);
    if (PyFloat_CheckExact(object)) return root_.real(PyFloat_AS_DOUBLE(object));
    if (PyBool_Check(object)) return root_.boolean(object == Py_True);
    if (PyLong_CheckExact(object)) return integer(x);
    if (object == Py_None) return root_.nil();
    const bool may_recur = is_in_recurring_tuple_ || Py_REFCNT(object) > references;
    if (PyTuple_CheckExact(object)) return tuple(x, depth, may_recur);
    if (may_recur) return write_once(x, depth);
    write_whole(x, depth);
  }

  // A tuple is written each time that it is met, so its items may be met again too.
  void tuple(nb::handle x, uint32_t depth, bool may_recur) {
    const bool was_in_one = std::exchange(is_in_recurring_tuple_, may_recur);
    sequence("tuple", x, depth);
    is_in_recurring_tuple_ = was_in_one;
  }

  void write_once(nb::handle x, uint32_t depth) {
    if (const auto found = written_.find(x.ptr()); found != written_.end())
      return refer_to(found->second, depth);
    const Again again = write_whole(x, depth);
    if (again == Again::kRewritten) return;
    const uint64_t number = again == Again::kByTensor ? arrays_.size() - 1 : values_;
    const auto in_root = details_ ? std::nullopt : std::optional(document_.nodes);
    written_.emplace(x.ptr(), Written{nb::borrow(x), again, number, in_root});
  }

  void refer_to(Written& earlier, uint32_t depth) {
    if (earlier.again == Again::kByTensor) {
      ++shaped_;
      return root_.natural(earlier.number);
    }
    if (earlier.in_root || details_) return same(earlier);
    // Other languages read no details, so the root has to have it too.
    write_whole(earlier.object, depth);
    ++values_;
    annotate("same", [&] {
      same(earlier);
      ++values_;
    });
    earlier.in_root = document_.nodes;
  }

  void same(const Written& earlier) {
    has_repeats_ = true;
    tag("same", 2);
    earlier.in_root ? root_.natural(*earlier.in_root) : root_.nil();
    root_.natural(earlier.number);
  }

  Again write_whole(nb::handle x, uint32_t depth) {
    PyObject* const object = x.ptr();
    if (PyDict_CheckExact(object)) {
      dict(x, depth);
    } else if (PyList_CheckExact(object)) {
      sequence("list", x, depth);
    } else if (PyArray_CheckExact(object) && array(nb::borrow(x), false)) {
      return Again::kByTensor;
    } else if (PyUnicode_CheckExact(object)) {
      text(object);
    } else if (PyBytes_CheckExact(object)) {
      binary(view_of(nb::borrow<nb::bytes>(x)));
      if (PyBytes_GET_SIZE(object) < kLeastRepeatedLength) return Again::kRewritten;
    } else if (PyArray_IsScalar(object, Number) || PyArray_IsScalar(object, Bool)) {
      array(owned(PyArray_FromScalar(object, nullptr)), true);
      return Again::kRewritten;
    } else {
      return other(x, depth);
    }
    return Again::kBySameNode;
  }

  // `Others.simplify` lists the answers.
  Again other(nb::handle x, uint32_t depth) {
    const auto answer = nb::cast<nb::tuple>(call(others().attr("simplify"), x));
    const auto form = nb::cast<std::string_view>(answer[0]);
    if (form == "annotated") {
      const nb::handle plain = PyTuple_GetItem(answer.ptr(), 2);
      const nb::handle detail = PyTuple_GetItem(answer.ptr(), 3);
      if (!detail) throw nb::python_error();
      annotated(nb::cast<std::string_view>(answer[1]), plain, detail, depth);
      return nb::cast<bool>(answer[4]) ? Again::kBySameNode : Again::kRewritten;
    }
    if (form == "node") {
      const auto encoded = nb::cast<nb::bytes>(answer[1]);
      admit(encoded.size());
      root_.bytes += view_of(encoded);
      return Again::kRewritten;
    }
    if (form == "on_gpu") on_gpus_.push_back(arrays_.size());
    if (form == "tensor" || form == "on_gpu") {
      const bool is_scalar = nb::cast<bool>(answer[3]);
      tensor(answer[1], nb::cast<nb::bytes>(answer[2]), is_scalar, nb::cast<bool>(answer[4]));
      return is_scalar ? Again::kRewritten : Again::kByTensor;
    }
    tag("ordered", 2);
    const size_t keys = push_all(answer[1]), values = push_all(answer[2]);
    entries(keys, values, depth), ++document_.nodes;
    node(answer[3], depth + 1, kOfAnswer);
    return Again::kBySameNode;
  }

  void annotated(std::string_view name, nb::handle plain, nb::handle detail, uint32_t depth) {
    if (++annotating_ > kMaxAnnotationDepth) refuse_depth();
    value(plain, depth, kOfAnswer);
    annotate(name, [&] { node(detail, depth, kOfAnswer); });
    --annotating_;
  }

  // Annotates the node that has just been written.
  template <typename WriteDetail>
  void annotate(std::string_view name, WriteDetail write_detail) {
    Document outer = std::exchange(document_, {});
    ++details_;
    write_detail();
    --details_;
    const Document inner = std::exchange(document_, std::move(outer));
    msgpack::Writer& out = document_.annotations;
    out.array(4), out.natural(document_.nodes), out.text(name);
    inner.write_annotations(out), out.bytes += inner.node.bytes;
    ++document_.annotation_count;
  }

  [[noreturn]] static void refuse_depth() {
    refuse("BadRequest",
           "nested over " + std::to_string(kMaxTreeDepth) + " levels deep, or in itself");
  }

  void tag(std::string_view name, uint64_t fields) { root_.array(1 + fields), root_.text(name); }

  void check_size() {
    checked_bytes_ = text_bytes_;
    call_method(others(), "check", std::max<uint64_t>(root_.bytes.size(), text_bytes_));
  }

  // Before that many more are copied.
  void admit(uint64_t bytes) {
    text_bytes_ += bytes;
    if (text_bytes_ - checked_bytes_ >= kBytesBetweenChecks) check_size();
  }

  void binary(std::string_view bytes) {
    admit(bytes.size());
    root_.binary(bytes);
  }

  void text(PyObject* object) {
    admit(static_cast<uint64_t>(PyUnicode_GET_LENGTH(object)));
    // Asking for the UTF-8 of any other would leave a copy in it for as long as it lives.
    if (PyUnicode_IS_COMPACT_ASCII(object)) {
      return root_.text({static_cast<const char*>(PyUnicode_DATA(object)),
                         static_cast<size_t>(PyUnicode_GET_LENGTH(object))});
    }
    const auto encoded = nb::steal<nb::bytes>(PyUnicode_AsUTF8String(object));
    if (encoded.is_valid()) return root_.text(view_of(encoded));
    if (!PyErr_ExceptionMatches(PyExc_UnicodeError)) throw nb::python_error();
    const std::string cause = nb::str(nb::python_error().value()).c_str();
    refuse("BadRequest", "a tree's strings must be valid Unicode: " + cause);
  }

  void integer(nb::handle x) {
    int overflows = 0;
    const long long value = PyLong_AsLongLongAndOverflow(x.ptr(), &overflows);
    if (overflows) return void(other(x, 0));
    tag("int", 1), root_.integer(value);
  }

  bool array(nb::object x, bool is_scalar) {
    const nb::bytes type = encoder_.type_of(PyArray_DESCR(numpy::as_array(x)), is_scalar);
    if (type.size()) tensor(std::move(x), type, is_scalar, shares_);
    return type.size();
  }

  void tensor(nb::object x, const nb::bytes& type, bool is_scalar, bool may_share) {
    if (may_share) sharing_.arrays.push_back(arrays_.size());
    if (type.ptr() != last_type_.ptr()) {
      last_type_ = type;
      const auto [entry, is_new] =
          numbers_.try_emplace(std::string(view_of(type)), numbers_.size());
      if (is_new) types_ += entry->first;
      last_number_ = entry->second;
    }
    root_.natural(arrays_.size());
    arrays_.push_back(std::move(x));
    type_of_.push_back(last_number_);
    shaped_ += !is_scalar;
  }

  // A container's items wait in `pending_`, since Python code may change it during the walk.
  size_t push_all(nb::handle sequence) {
    if (!PyList_Check(sequence.ptr()) && !PyTuple_Check(sequence.ptr())) throw nb::cast_error();
    const size_t first = pending_.size();
    PyObject** const items = PySequence_Fast_ITEMS(sequence.ptr());
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence.ptr()); ++i)
      pending_.push_back(nb::borrow(items[i]));
    return first;
  }

  void items(size_t first, size_t count, size_t keys, uint32_t depth) {
    if (depth >= kMaxTreeDepth) refuse_depth();
    root_.array(count);
    path_.push_back({keys, 0});
    for (size_t i = 0; i < count; path_.back().position = ++i)
      node(pending_[first + i], depth + 1, kOfItem);
    path_.pop_back();
  }

  void sequence(std::string_view name, nb::handle x, uint32_t depth) {
    const size_t first = push_all(x);
    tag(name, 1);
    items(first, pending_.size() - first, kNoKeys, depth);
    pending_.resize(first);
  }

  void dict(nb::handle x, uint32_t depth) {
    const size_t keys = pending_.size(), count = static_cast<size_t>(PyDict_GET_SIZE(x.ptr()));
    pending_.resize(keys + 2 * count);
    PyObject *key, *value;
    Py_ssize_t position = 0;
    for (size_t i = keys; PyDict_Next(x.ptr(), &position, &key, &value); ++i)
      pending_[i] = nb::borrow(key), pending_[i + count] = nb::borrow(value);
    entries(keys, keys + count, depth);
  }

  void entries(size_t keys, size_t values, uint32_t depth) {
    const size_t count = values - keys, shaped = shaped_;
    if (pending_.size() - values != count) refuse("BadRequest", "it changed while it was read");
    tag("dict", 2);
    items(keys, count, keys, depth);
    if (shaped_ != shaped) refuse("UnsupportedType", "a tensor cannot be a key");
    items(values, count, keys, depth);
    pending_.resize(keys);
  }

  // The root comes last, so that trees of one structure have the same bytes before it.
  std::string index(const Packing& packing, uint64_t gpu_bytes, const GpuLeaves& gpu_leaves) {
    const auto& arrays = packing.arrays();
    const bool has_tables = !packing.other_offsets.empty();
    msgpack::Writer out;
    out.bytes.reserve(96 + types_.size() + 12 * arrays.size() + root_.bytes.size());
    const auto numbers = [&](const auto* first, size_t count) {
      out.array(count);
      // A stride is negative only on an axis of one element.
      for (size_t i = 0; i < count; ++i) out.integer(std::abs(static_cast<int64_t>(first[i])));
    };
    const auto axes = [&](nb::handle x, auto values_of) {
      PyArrayObject* const own = numpy::as_array(x);
      numbers(values_of(own), static_cast<size_t>(PyArray_NDIM(own)));
    };
    const bool has_annotations = document_.annotation_count > 0;
    size_t strided = packing.reordered.size();
    for (const auto& leaf : gpu_leaves) strided += std::get<2>(leaf).has_value();
    // Visits each tensor in order, with its placement if it is on a GPU.
    const auto each_tensor = [&](auto visit) {
      for (size_t i = 0, next = 0; i < arrays.size(); ++i)
        visit(i, next < on_gpus_.size() && on_gpus_[next] == i ? &gpu_leaves.at(next++) : nullptr);
    };
    out.map(1u + 4u * !arrays.empty() + (strided > 0) + has_tables + has_annotations +
            has_repeats_);
    if (!arrays.empty()) {
      out.text("types"), out.array(numbers_.size()), out.bytes += types_;
      out.text("type_of"), numbers(type_of_.data(), type_of_.size());
      out.text("offsets"), out.array(arrays.size());
      each_tensor([&](size_t i, const auto* on_gpu) {
        out.natural(on_gpu ? std::get<0>(*on_gpu) : gpu_bytes + packing.offsets[i]);
      });
      out.text("shapes"), out.array(arrays.size());
      each_tensor([&](size_t i, const auto* on_gpu) {
        on_gpu ? numbers(std::get<1>(*on_gpu).data(), std::get<1>(*on_gpu).size())
               : axes(arrays[i], [](auto* own) { return PyArray_DIMS(own); });
      });
    }
    if (strided) out.text("strides"), out.map(strided);
    for (size_t i = 0; i < gpu_leaves.size(); ++i) {
      if (const auto& strides = std::get<2>(gpu_leaves[i]))
        out.natural(on_gpus_.at(i)), numbers(strides->data(), strides->size());
    }
    for (const size_t i : packing.reordered)
      out.natural(i), axes(arrays[i], [](auto* own) { return PyArray_STRIDES(own); });
    if (has_tables) {
      const nb::object tables =
          call_method(others_, "place_tables", packing.other_offsets, packing.are_others_shared);
      out.text("tables"), out.bytes += view_of(nb::cast<nb::bytes>(tables));
    }
    if (has_annotations) out.text("annotations"), document_.write_annotations(out);
    if (has_repeats_) out.text("has_repeats"), out.boolean(true);
    out.text("root"), out.bytes += root_.bytes;
    for (uint64_t size = out.bytes.size(), i = 0; i < 8; ++i)
      out.bytes.push_back(static_cast<char>(size >> 8 * i));
    return std::move(out.bytes);
  }

  TreeEncoder& encoder_;
  const nb::handle context_, progress_;
  nb::object others_;  // made when it is first needed
  bool shares_ = false;
  Packing::Sharing sharing_;
  Document document_;  // the tree's, or that of the detail of an annotation
  msgpack::Writer& root_ = document_.node;
  uint32_t annotating_ = 0;
  uint32_t details_ = 0;  // that are being written, one inside another
  uint64_t values_ = 0;   // that have been written, in the root and in details
  std::unordered_map<PyObject*, Written> written_;  // those that may be met again
  bool is_in_recurring_tuple_ = false;
  bool has_repeats_ = false;
  std::vector<nb::object> pending_, arrays_;
  std::vector<Step> path_;  // to the node in hand. An exception leaves it, and `pending_`.
  std::vector<uint64_t> type_of_;
  std::vector<size_t> on_gpus_;  // the tensors for which `arrays_` has only an empty array
  std::string types_;
  std::map<std::string, uint64_t> numbers_;  // of the types
  nb::object last_type_;
  uint64_t last_number_ = 0, nodes_ = 0;
  uint64_t text_bytes_ = 0;     // of strings and bytes
  uint64_t checked_bytes_ = 0;  // what that was when last checked
  size_t shaped_ = 0;           // tensors that are not NumPy's scalars
};

}  // namespace

void bind_tree_encoder(nb::module_& module) {
  nb::class_<TreePayload, DescribedPayload>(module, "TreePayload")
      .def_prop_ro("layout", [](TreePayload& self) { return self.description(false).layout; })
      .def_prop_ro("fields", [](const TreePayload&) -> Any { return nb::none(); })
      .def_prop_ro("sizes", &TreePayload::sizes)
      .def_prop_ro("on_gpus", [](TreePayload& self) -> Any { return self.others.attr("on_gpus"); })
      .def("leave_on_gpus", &TreePayload::leave_on_gpus)
      .def("write_to", [](const TreePayload& self, nb::handle pieces) {
        call(attribute_of("bridge.codecs.tree_writer", "write_pieces"), pieces,
             nb::cast(self.packing.parts()), self.others ? self.others : nb::none(),
             nb::cast(self.packing.buffer_sizes), bytes_of(self.index));
      });

  nb::class_<TreeEncoder>(module, "TreeEncoder")
      .def("__init__",
           [](TreeEncoder* self, nb::typed<nb::callable, nb::bytes(Any, bool)> encode_type,
              nb::typed<nb::callable, Description(Any, int, int, int)> describe,
              nb::typed<nb::callable, Any(Any, Any)> make_others) {
             numpy::load();
             new (self) TreeEncoder{encode_type, describe, make_others, {}, {}};
           })
      .def(
          "encode",
          [](TreeEncoder& self, nb::handle value, nb::handle context, nb::handle progress) {
            return Walk(self, context, progress).encode(value);
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "encode_with",
          [](TreeEncoder& self, nb::handle value, nb::handle others) {
            return Walk(self, others).encode(value);
          },
          nb::arg().none(), nb::arg());
}

}  // namespace bridge::python
