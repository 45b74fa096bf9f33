#include "tree_decoder.hpp"

#include <algorithm>

#include "generated/limits.hpp"
#include "msgpack.hpp"

namespace bridge::python {
namespace {

using msgpack::Token;

constexpr size_t kRecentPlans = 16, kMostPlanBytes = 256 << 10, kMostKeyBytes = 32;
constexpr Py_ssize_t kMostRepeatedItems = 1024;
// Objects take at most some twenty times the bytes that they were made from.
constexpr size_t kLeastWeighedBytes = 192 << 10;

void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

std::string_view index_in(const Region& last) {
  require(last.size >= 8, "it has no index");
  const uint64_t end = last.size - 8;
  uint64_t size = 0;
  for (uint64_t i = 0; i < 8; ++i) size |= std::to_integer<uint64_t>(last.data[end + i]) << 8 * i;
  if (size > end) {
    throw std::invalid_argument("its index takes " + std::to_string(size) + " bytes of " +
                                std::to_string(last.size));
  }
  return {reinterpret_cast<const char*>(last.data + end - size), size};
}

std::string_view encoded_index(const std::vector<Region>& buffers) {
  return checking([&] { return index_in(buffers.at(buffers.size() - 1)); });
}

nb::object text_of(std::string_view bytes) {
  return owned(PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), {}));
}

// Hashing tuples that repeat each other without limit would take for ever, or overflow the stack.
bool is_quick_to_hash(PyObject* value, Py_ssize_t& items_left) {
  if (!PyTuple_Check(value)) return true;
  items_left -= PyTuple_GET_SIZE(value);
  if (items_left < 0) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
    if (!is_quick_to_hash(PyTuple_GET_ITEM(value, i), items_left)) return false;
  }
  return true;
}

// Gives the values that nodes stand for.
class Assembler {
 public:
  struct Parts {
    std::vector<nb::object> tensors, tables;
    nb::object rebuild;
    bool has_repeats;
    std::vector<nb::object> values;  // in the order in which they were made, if it has repeats
  };

  Assembler(TreeDecoder& decoder, Parts& parts, std::string_view annotations, std::string_view root,
            uint32_t nesting = 0)
      : decoder_(decoder),
        parts_(parts),
        reader_(root),
        annotations_(annotations),
        nesting_(nesting) {
    require(nesting <= kMaxAnnotationDepth, "its annotations are nested too deeply");
    stack_.reserve(32);
    if (annotations.empty()) return;
    require(annotations_.next().type == Token::kArray, "its annotations are no array");
    next_annotation();
  }

  nb::object root(uint32_t depth = 0) {
    nb::object value = node(depth);
    require(reader_.is_at_end(), "its index has bytes after its end");
    require(annotated_ == kNone, "an annotation has no node");
    return value;
  }

 private:
  static constexpr uint64_t kNone = UINT64_MAX;

  nb::object node(uint32_t depth) { return annotate(plain(depth), depth); }

  nb::object annotate(nb::object value, uint32_t depth) {
    remember(value);
    for (; annotated_ == nodes_; next_annotation()) {
      const Token name = annotations_.next();
      require(name.type == Token::kText, "an annotation has no name");
      const std::string_view inner = annotations_.skip(), detail = annotations_.skip();
      nb::object made = Assembler(decoder_, parts_, inner, detail, nesting_ + 1).root(depth);
      value = name.bytes == "same" ? std::move(made)
                                   : call(parts_.rebuild, decoder_.key(name.bytes), value, made);
      remember(value);
    }
    return ++nodes_, value;
  }

  void remember(const nb::object& value) {
    if (parts_.has_repeats) parts_.values.push_back(value);
  }

  nb::object same() {
    reader_.skip();  // its node's number, which is for readers that ignore annotations
    const uint64_t number = expect(Token::kNatural).number;
    require(number < parts_.values.size(), "a node repeats a value that it lacks");
    const nb::object& value = parts_.values[number];
    Py_ssize_t items_left = kMostRepeatedItems;
    require(is_quick_to_hash(value.ptr(), items_left), "a node repeats a large tuple");
    return value;
  }

  void next_annotation() {
    if (annotations_.is_at_end()) return void(annotated_ = kNone);
    const Token entry = annotations_.next(), number = annotations_.next();
    require(entry.type == Token::kArray && entry.number == 4 && number.type == Token::kNatural &&
                number.number != kNone,
            "an annotation is malformed");
    annotated_ = number.number;
  }

  nb::object plain(uint32_t depth) {
    const Token token = reader_.next();
    switch (token.type) {
      case Token::kNil: return nb::none();
      case Token::kBoolean: return nb::bool_(token.number != 0);
      case Token::kReal: return nb::float_(token.real);
      case Token::kText: return is_in_keys_ ? decoder_.key(token.bytes) : text_of(token.bytes);
      case Token::kBinary: return bytes_of(token.bytes);
      case Token::kNatural: return numbered(parts_.tensors, token.number);
      case Token::kArray: return tagged(token.number, depth);
      default: throw unknown();
    }
  }

  nb::object tagged(uint64_t size, uint32_t depth) {
    if (size < 2) throw unknown();
    const std::string_view tag = expect(Token::kText).bytes;
    if (size == 2 && tag == "int") return integer();
    if (size == 3 && tag == "dict") return dict(depth);
    if (size == 2 && tag == "list") return list(depth);
    if (size == 2 && tag == "tuple") return owned(PyList_AsTuple(list(depth).ptr()));
    if (size == 2 && tag == "table") return numbered(parts_.tables, expect(Token::kNatural).number);
    if (size == 3 && tag == "ordered") return ordered(depth);
    if (size == 3 && tag == "same") return same();
    if (size != 3 || tag != "complex") throw unknown();
    const double real = expect(Token::kReal).real;
    return owned(PyComplex_FromDoubles(real, expect(Token::kReal).real));
  }

  nb::object integer() {
    const Token token = reader_.next();
    if (token.type == Token::kNatural) return nb::int_(token.number);
    if (token.type == Token::kNegative) return nb::int_(static_cast<int64_t>(token.number));
    if (token.type != Token::kBinary) throw unknown();
    return call(attribute_of("bridge.codecs.tree_index", "long_integer"), bytes_of(token.bytes));
  }

  uint64_t count(uint32_t depth) {
    if (depth >= kMaxTreeDepth) {
      throw std::invalid_argument("it is nested deeper than " + std::to_string(kMaxTreeDepth) +
                                  " levels");
    }
    return expect(Token::kArray).number;
  }

  nb::object list(uint32_t depth) {
    const size_t first = stack_.size(), size = count(depth);
    while (stack_.size() < first + size) stack_.push_back(node(depth + 1));
    nb::object items =
        owned(into_python([&] { return PyList_New(static_cast<Py_ssize_t>(size)); }));
    for (size_t i = 0; i < size; ++i)
      PyList_SET_ITEM(items.ptr(), i, stack_[first + i].release().ptr());
    stack_.resize(first);
    return items;
  }

  nb::object dict(uint32_t depth) {
    const size_t first = stack_.size(), size = count(depth);
    const bool was_in_keys = std::exchange(is_in_keys_, true);
    while (stack_.size() < first + size) stack_.push_back(node(depth + 1));
    is_in_keys_ = was_in_keys;
    require(count(depth) == size, "a dict's keys and values differ in number");
    nb::object entries = nb::dict();
    for (size_t i = first; i < first + size; ++i) {
      const nb::object value = node(depth + 1);
      if (into_python([&] { return PyDict_SetItem(entries.ptr(), stack_[i].ptr(), value.ptr()); }))
        throw nb::python_error();
    }
    stack_.resize(first);
    return entries;
  }

  nb::object ordered(uint32_t depth) {
    if (expect(Token::kArray).number != 3 || expect(Token::kText).bytes != "dict") throw unknown();
    nb::object entries = call(attribute_of("collections", "OrderedDict"), dict(depth));
    ++nodes_;
    if (const nb::object metadata = node(depth + 1); !metadata.is_none())
      entries.attr("_metadata") = metadata;
    return entries;
  }

  static nb::object numbered(const std::vector<nb::object>& leaves, uint64_t number) {
    require(number < leaves.size(), "a node names a leaf that it lacks");
    return leaves[number];
  }

  Token expect(Token::Type type) {
    const Token token = reader_.next();
    if (token.type != type) throw unknown();
    return token;
  }

  static std::invalid_argument unknown() { return std::invalid_argument("it has an unknown node"); }

  TreeDecoder& decoder_;
  Parts& parts_;
  msgpack::Reader reader_, annotations_;
  const uint32_t nesting_;
  uint64_t nodes_ = 0, annotated_ = kNone;  // how many have been read, and which is annotated next
  std::vector<nb::object> stack_;  // the keys and items of the containers that are being read
  bool is_in_keys_ = false;
};

uint64_t span_of(const TreePlan::Leaf& leaf) {
  const auto item_bytes = PyDataType_ELSIZE(reinterpret_cast<PyArray_Descr*>(leaf.dtype.ptr()));
  if (std::count(leaf.shape.begin(), leaf.shape.end(), 0)) return 0;
  npy_intp span = item_bytes, reach = 0;
  for (size_t axis = 0; axis < leaf.shape.size(); ++axis) {
    const npy_intp extent = leaf.shape[axis];
    const bool overflows = leaf.strides.empty()
                               ? __builtin_mul_overflow(span, extent, &span)
                               : __builtin_mul_overflow(extent - 1, leaf.strides[axis], &reach) ||
                                     __builtin_add_overflow(span, reach, &span);
    require(!overflows, "a tensor is too big");
  }
  return static_cast<uint64_t>(span);
}

using Axes = std::vector<npy_intp>;

// msgspec has checked that no number is negative.
TreePlan make_plan(const std::vector<std::pair<nb::object, bool>>& types,
                   const std::vector<uint64_t>& type_of, std::vector<Axes> shapes,
                   const std::vector<uint64_t>& offsets, std::map<uint64_t, Axes> strides,
                   const nb::bytes& annotations, bool has_repeats, Any rest) {
  numpy::load();
  require(type_of.size() == shapes.size() && offsets.size() == shapes.size(),
          "its lists of tensors differ in length");
  require(strides.empty() || strides.rbegin()->first < shapes.size(), "strides have no tensor");
  require(!annotations.size() || !rest.is_none(), "annotations need Python");
  TreePlan plan{{}, std::string(view_of(annotations)), has_repeats, std::move(rest)};
  plan.leaves.reserve(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    require(type_of[i] < types.size(), "a tensor has no type");
    const auto& [dtype, is_scalar] = types[type_of[i]];
    if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a dtype");
    auto& leaf = plan.leaves.emplace_back(
        TreePlan::Leaf{dtype, is_scalar, offsets[i], 0, std::move(shapes[i]), {}});
    if (const auto own = strides.find(i); own != strides.end()) {
      leaf.strides = std::move(own->second);
      require(leaf.strides.size() == leaf.shape.size(), "a tensor's strides do not fit its shape");
    }
    leaf.span = span_of(leaf);
  }
  return plan;
}

}  // namespace

std::vector<nb::object> TreePlan::leaves_in(const std::vector<Region>& buffers,
                                            uint64_t start) const {
  std::vector<nb::object> values;
  if (leaves.empty()) return values;
  // Empty leaves go in one more buffer, so that keeping one pins nothing.
  std::vector<std::pair<uint64_t, nb::object>> bases(buffers.size() + 1);  // start, and Region
  bases[0].first = start;
  for (size_t i = 0; i < buffers.size(); ++i) bases[i + 1].first = bases[i].first + buffers[i].size;
  values.reserve(leaves.size());
  for (const Leaf& leaf : leaves) {
    const auto is_after = [](uint64_t offset, const auto& base) { return offset < base.first; };
    const uint64_t offset = leaf.span ? leaf.offset : bases.back().first;
    if (offset < start) {
      values.push_back(nb::none());
      continue;
    }
    const auto base = std::upper_bound(bases.begin(), bases.end(), offset, is_after) - 1;
    const auto number = static_cast<size_t>(base - bases.begin());
    if (!base->second) {
      Region region = number < buffers.size() ? buffers[number] : Region::allocate(0);
      region.writable = buffers[0].writable;
      base->second = nb::cast(std::move(region));
    }
    const uint64_t at = offset - base->first, size = nb::inst_ptr<Region>(base->second)->size;
    require(at <= size && leaf.span <= size - at, "a tensor passes its end");
    nb::object array = numpy::make_array(leaf.dtype, leaf.shape, base->second, at, leaf.strides);
    if (leaf.is_scalar) array = owned(PyObject_GetItem(array.ptr(), nb::tuple().ptr()));
    values.push_back(std::move(array));
  }
  return values;
}

std::pair<nb::object, std::string_view> TreeDecoder::plan_and_root(std::string_view index) {
  for (auto entry = recent_.begin(); entry != recent_.end(); ++entry) {
    const size_t size = entry->first.size();
    if (index.substr(0, size) != entry->first) continue;
    std::rotate(recent_.begin(), entry, entry + 1);
    return {recent_.front().second, index.substr(size)};
  }
  const nb::bytes copy = bytes_of(index);  // an error must not keep the block pinned
  const auto [plan, root] = nb::cast<std::pair<nb::object, nb::object>>(call(plan_, copy));
  const nb::object view = owned(PyMemoryView_FromObject(root.ptr()));
  const Py_buffer& part = *PyMemoryView_GET_BUFFER(view.ptr());
  const size_t start = reinterpret_cast<uintptr_t>(part.buf) -
                       reinterpret_cast<uintptr_t>(copy.c_str()),
               size = static_cast<size_t>(part.len);
  if (start > index.size() || size > index.size() - start || !nb::isinstance<TreePlan>(plan))
    throw nb::cast_error();
  if (start + size == index.size() && start <= kMostPlanBytes) {
    if (recent_.size() == kRecentPlans) recent_.pop_back();
    recent_.emplace(recent_.begin(), index.substr(0, start), plan);
  }
  return {plan, index.substr(start, size)};
}

nb::object TreeDecoder::decode(const std::vector<Region>& buffers, nb::handle finish,
                               uint64_t start) {
  const auto found = plan_and_root(encoded_index(buffers));
  const TreePlan& plan = *nb::inst_ptr<TreePlan>(found.first);
  if (!plan.rest.is_none() && !finish) return {};
  Assembler::Parts parts{
      checking([&] { return plan.leaves_in(buffers, start); }), {}, {}, plan.has_repeats, {}};
  if (!plan.rest.is_none()) {
    using Values = std::vector<nb::object>;
    std::tie(parts.tensors, parts.tables, parts.rebuild) =
        nb::cast<std::tuple<Values, Values, nb::object>>(
            call(finish, plan.rest, nb::cast(parts.tensors)));
  }
  return checking([&] { return Assembler(*this, parts, plan.annotations, found.second).root(); });
}

bool TreeDecoder::has_small_index(const std::vector<Region>& buffers) {
  return encoded_index(buffers).size() < kLeastWeighedBytes;
}

nb::object TreeDecoder::key(std::string_view bytes) {
  if (bytes.size() > kMostKeyBytes) return text_of(bytes);
  size_t hash = 0;
  for (const char byte : bytes) hash = hash * 33 + static_cast<unsigned char>(byte);
  nb::object& known = texts_[hash % texts_.size()];
  if (known && bytes == std::string_view(static_cast<const char*>(PyUnicode_DATA(known.ptr())),
                                         static_cast<size_t>(PyUnicode_GET_LENGTH(known.ptr())))) {
    return known;
  }
  nb::object decoded = text_of(bytes);
  if (PyUnicode_IS_COMPACT_ASCII(decoded.ptr())) known = decoded;
  return decoded;
}

void bind_tree_decoder(nb::module_& module) {
  module.attr("LEAST_WEIGHED_BYTES") = kLeastWeighedBytes;
  module.def("index_bytes",
             [](const std::vector<Region>& buffers) { return encoded_index(buffers).size(); });
  nb::class_<TreePlan>(module, "TreePlan");
  module.def("plan_tree", &make_plan, "types"_a, "type_of"_a, "shapes"_a, "offsets"_a, "strides"_a,
             "annotations"_a, "has_repeats"_a, "rest"_a.none());

  using Plan = nb::typed<nb::callable, nb::typed<nb::tuple, TreePlan, Any>(nb::bytes)>;
  nb::class_<TreeDecoder>(module, "TreeDecoder")
      .def(nb::init<Plan>())
      .def("decode",
           [](TreeDecoder& self, const std::vector<Region>& buffers,
              nb::typed<nb::callable, Any(Any, Any)> finish,
              uint64_t start) -> Any { return self.decode(buffers, finish, start); });
}

}  // namespace bridge::python
