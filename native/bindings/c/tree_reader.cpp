#include <algorithm>

#include "dtypes.hpp"
#include "packing.hpp"
#include "text.hpp"
#include "tree.hpp"

namespace bridge::client {
namespace {

using msgpack::object;

void expect(bool condition, const char* fault) {
  if (!condition) throw bad_request(std::string("the handle does not hold a valid tree: ") + fault);
}

// An absent array is an empty one.
std::vector<object> items_of(const object* array) {
  return array ? array->as<std::vector<object>>() : std::vector<object>();
}

const object& required(const object& map, const char* name) {
  const object* field = field_of(map, name);
  expect(field, "its index lacks a field");
  return *field;
}

std::string checked_text(const object& text) {
  auto copy = text.as<std::string>();
  return count_characters(copy, "a text in the tree"), copy;
}

std::optional<std::string> optional_text(const object& map, const char* name) {
  const object* field = field_of(map, name);
  return field && !field->is_nil() ? std::optional(checked_text(*field)) : std::nullopt;
}

uint64_t product(uint64_t a, int64_t b) {
  expect(b >= 0 && !__builtin_mul_overflow(a, b, &a) && a <= INT64_MAX, "a size is out of range");
  return a;
}

// Sets its packed size, and the bytes that its elements span.
void measure(Leaf& leaf) {
  wire::Layout& layout = leaf.layout;
  expect(layout.shape.size() <= kMaxDimensions, "a tensor has too many dimensions");
  const uint64_t item = layout.size_bytes = item_bytes(*layout.dtype);
  for (const int64_t extent : layout.shape) layout.size_bytes = product(layout.size_bytes, extent);
  leaf.size = layout.size_bytes;
  if (!leaf.size) leaf.offset = 0, layout.strides.reset();
  if (!layout.strides) return;
  expect(layout.strides->size() == layout.shape.size(), "strides do not fit their shape");
  leaf.size = item;
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    const auto steps = static_cast<uint64_t>(layout.shape[axis] - 1);
    leaf.size = product(leaf.size + product(steps, (*layout.strides)[axis]), 1);
  }
}

std::vector<Leaf> read_tensors(const object& index) {
  const auto types = items_of(field_of(index, "types")),
             shapes = items_of(field_of(index, "shapes"));
  const auto type_of = items_of(field_of(index, "type_of"));
  const auto offsets = items_of(field_of(index, "offsets"));
  expect(shapes.size() == type_of.size() && offsets.size() == type_of.size(), "its lists differ");
  std::vector<Leaf> tensors(type_of.size());
  for (size_t number = 0; number < tensors.size(); ++number) {
    expect(type_of[number].as<size_t>() < types.size(), "a tensor has no type");
    const object& type = types[type_of[number].as<size_t>()];
    wire::Layout& layout = tensors[number].layout;
    layout.kind = "dlpack", layout.dtype = checked_text(required(type, "dtype"));
    layout.framework = optional_text(type, "framework");
    shapes[number].convert(layout.shape), offsets[number].convert(tensors[number].offset);
  }
  if (const object* strides = field_of(index, "strides")) {
    for (auto& [number, own] : strides->as<std::map<size_t, std::vector<int64_t>>>()) {
      expect(number < tensors.size(), "strides belong to no tensor");
      tensors[number].layout.strides = std::move(own);
    }
  }
  std::for_each(tensors.begin(), tensors.end(), measure);
  return tensors;
}

std::vector<Leaf> read_tables(const object& index) {
  std::vector<Leaf> tables;
  for (const object& table : items_of(field_of(index, "tables"))) {
    Leaf& leaf = tables.emplace_back();
    required(table, "offset").convert(leaf.offset),
        required(table, "size_bytes").convert(leaf.size);
    leaf.layout.kind = "arrow", leaf.layout.size_bytes = leaf.size;
    leaf.layout.form = optional_text(table, "form").value_or("table");
    leaf.layout.framework = optional_text(table, "framework");
  }
  return tables;
}

class NodeReader {
 public:
  explicit NodeReader(Tree& tree) : tree_(tree) {}

  // A node must not move afterwards, since it may point into itself.
  void read(const object& from, Node& node) {
    read_plain(from, node);
    ended_.push_back(&node.original());
  }

 private:
  void read_plain(const object& from, Node& node) {
    switch (from.type) {
      case object_type::NIL: return;
      case object_type::BOOLEAN:
        node.kind = BRIDGE_NODE_BOOL, node.integer = from.via.boolean;
        return;
      case object_type::FLOAT32:
      case object_type::FLOAT64: node.kind = BRIDGE_NODE_FLOAT, node.number = from.via.f64; return;
      case object_type::STR:
      case object_type::BIN:
        node.kind = from.type == object_type::STR ? BRIDGE_NODE_TEXT : BRIDGE_NODE_BYTES;
        node.text = node.kind == BRIDGE_NODE_TEXT ? checked_text(from) : from.as<std::string>();
        node.bytes = {node.text.c_str(), node.text.size()};
        return;
      case object_type::ARRAY: return read_tagged(items_of(&from), node);
      default: return point(node, BRIDGE_NODE_TENSOR, tree_.tensors, from);
    }
  }

  void point(Node& node, bridge_node_kind kind, const std::vector<Leaf>& leaves,
             const object& number) const {
    expect(number.as<size_t>() < leaves.size(), "a node names a leaf that is not there");
    node.kind = kind, node.tree = tree_.memory.get(), node.leaf = &leaves[number.as<size_t>()];
  }

  void read_tagged(const std::vector<object>& parts, Node& node) {
    expect(parts.size() > 1, "a node is too short");
    const auto tag = parts[0].as<std::string>();
    if (tag == "ordered") return read_ordered(parts, node);
    if (tag == "same") return repeat(parts[1].as<size_t>(), node);
    if (tag == "table") return point(node, BRIDGE_NODE_ARROW, tree_.tables, parts[1]);
    if (tag == "list" || tag == "tuple") {
      node.kind = BRIDGE_NODE_LIST, node.count = read_all(parts[1], node.items);
    } else if (tag == "dict") {
      node.kind = BRIDGE_NODE_DICT, node.count = read_all(parts[1], node.keys);
      expect(parts.size() > 2 && read_all(parts[2], node.items) == node.count,
             "a key has no value");
    } else {
      expect(tag == "int" || tag == "complex", "a node is of no known kind");
      const object& number = parts[1];
      const bool fits =
          number.type == object_type::NEGATIVE_INTEGER ||
          (number.type == object_type::POSITIVE_INTEGER && number.via.u64 <= INT64_MAX);
      node.kind = tag == "int" && fits ? BRIDGE_NODE_INT : BRIDGE_NODE_OTHER;
      if (node.kind == BRIDGE_NODE_INT) number.convert(node.integer);
    }
  }

  void read_ordered(const std::vector<object>& parts, Node& node) {
    read(parts[1], node);
    if (parts.size() > 2) read(parts[2], tree_.unlisted.emplace_back());
  }

  void repeat(size_t number, Node& node) const {
    expect(number < ended_.size(), "a node repeats one that is not there");
    const Node& earlier = *ended_[number];
    static_cast<bridge_node&>(node) = earlier;
    node.repeated = &earlier;
  }

  size_t read_all(const object& array, std::vector<Node>& nodes) {
    const std::vector<object> items = items_of(&array);
    nodes.resize(items.size());
    for (size_t number = 0; number < items.size(); ++number) read(items[number], nodes[number]);
    return items.size();
  }

  Tree& tree_;
  std::vector<const Node*> ended_;  // by their numbers
};

}  // namespace

Tree::Tree(const View& view) {
  if (!view.ref || view.ref->kind != BRIDGE_TREE) {
    throw Error(BRIDGE_INVALID_KIND, "the view is not of a tree",
                view.ref && view.ref->kind ? name_of(view.ref->kind) : "");
  }
  memory = view.another_hold();
  uint64_t index_bytes;
  expect(view.size >= sizeof index_bytes, "it has no index");
  const char* const end = static_cast<const char*>(view.data) + view.size - sizeof index_bytes;
  std::memcpy(&index_bytes, end, sizeof index_bytes);
  expect((index_bytes = le64toh(index_bytes)) <= view.size - sizeof index_bytes, "it has no index");
  parse({end - index_bytes, index_bytes}, "the tree's index", kMaxTreeDepth + kMaxAnnotationDepth,
        [&](const object& index) {
          tensors = read_tensors(index), tables = read_tables(index);
          NodeReader(*this).read(required(index, "root"), *this);
        });
  for (const auto* leaves : {&tensors, &tables}) {
    for (const Leaf& own : *leaves)
      expect(own.offset <= view.size && own.size <= view.size - own.offset,
             "a leaf passes its end");
  }
}

const Node& Node::get(const std::string& key) const {
  if (repeated) return repeated->get(key);
  if (kind != BRIDGE_NODE_DICT) throw bad_request("key: the node is not a dict");
  for (size_t number = 0; number < keys.size(); ++number) {
    if (keys[number].kind == BRIDGE_NODE_TEXT && keys[number].original().text == key)
      return items[number];
  }
  throw bad_request("key: the dict has no '" + key.substr(0, 80) + "'");
}

std::pair<const Node*, const Node*> Node::at(size_t index) const {
  if (repeated) return repeated->at(index);
  if (index >= items.size()) {
    throw bad_request("index: the node has " + std::to_string(items.size()) + " items, and so no " +
                      std::to_string(index));
  }
  return {keys.empty() ? nullptr : &keys[index], &items[index]};
}

std::unique_ptr<View> Node::view(int flags) const {
  if (repeated) return repeated->view(flags);
  if (!leaf) throw bad_request("the node is neither a tensor nor Arrow data");
  return View::of_leaf(*tree, leaf->offset, leaf->size, leaf->layout, flags);
}

}  // namespace bridge::client
