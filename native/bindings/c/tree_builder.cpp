#include "packing.hpp"
#include "text.hpp"
#include "tree.hpp"

namespace bridge::client {
namespace {

using Packer = msgpack::packer<Output>;

template <typename... Items>
std::string packed(const Items&... items) {
  Output out;
  (Packer(out).pack(items), ...);
  return std::move(out.bytes);
}

std::string array_of(size_t count, const std::string& items) {
  Output out;
  Packer(out).pack_array(static_cast<uint32_t>(count));
  return out.bytes + items;
}

std::string encode_plain(const bridge_node& node) {
  if (node.kind == BRIDGE_NODE_TEXT || node.kind == BRIDGE_NODE_BYTES) {
    if (node.bytes.size > UINT32_MAX || (node.bytes.size && !node.bytes.data))
      throw bad_request("bytes: it is NULL, or over 4 GiB");
    const auto* const first = static_cast<const char*>(node.bytes.data);
    const std::vector<char> bytes(first, first + node.bytes.size);
    if (node.kind == BRIDGE_NODE_BYTES) return packed(bytes);
    const std::string text(bytes.begin(), bytes.end());
    return count_characters(text, "bytes"), packed(text);
  }
  Output out;
  switch (node.kind) {
    case BRIDGE_NODE_NONE: return packed(msgpack::type::nil_t());
    case BRIDGE_NODE_BOOL: return packed(node.integer != 0);
    case BRIDGE_NODE_INT: return array_of(2, packed("int", node.integer));
    case BRIDGE_NODE_FLOAT: return out.write_double(node.number), out.bytes;
    default: throw bad_request("kind: expected a plain value, a list or a dict");
  }
}

// A map of those fields, and of the leaf's framework if it has one.
template <typename... Fields>
std::string describe_leaf(const Leaf& leaf, const Fields&... fields) {
  Output out;
  const auto& framework = leaf.layout.framework;
  Packer(out).pack_map(sizeof...(fields) / 2 + framework.has_value());
  return out.bytes + packed(fields...) + (framework ? packed("framework", *framework) : "");
}

}  // namespace

void TreeBuilder::check_place(const char* key) const {
  if (open_.empty()) throw bad_request("the tree is finished");
  if (open_.back().is_dict != (key != nullptr))
    throw bad_request("key: a dict's item needs one, and a list's item has none");
  if (key && (count_characters(key, "key"), open_.back().used_keys.count(key)))
    throw bad_request("key: the dict has '" + std::string(key).substr(0, 80) + "' already");
}

void TreeBuilder::begin_item(const char* key) {
  Container& container = open_.back();
  if (key) container.used_keys.insert(key), container.keys += packed(key);
  ++container.count;
}

uint64_t TreeBuilder::append_data(const bridge_value& value, const Outgoing& checked) {
  static constexpr char kPadding[kTreeAlignment] = {};
  if (!checked.strides.empty()) {  // this copies tensor data
    std::string& dense = owned_.emplace_back(checked.size, '\0');
    checked.copy_to(reinterpret_cast<std::byte*>(dense.data()), 0, checked.size, false);
    parts_.push_back({dense.data(), dense.size()});
  } else if (value.parts) {
    parts_.insert(parts_.end(), value.parts, value.parts + value.part_count);
  } else {
    parts_.push_back({value.data, value.size});
  }
  parts_.push_back({kPadding, -checked.size % kTreeAlignment});
  return std::exchange(size_, size_ + checked.size + parts_.back().size);
}

void TreeBuilder::add_leaf(const char* key, const bridge_value& value) {
  check_place(key);
  if (value.kind == BRIDGE_TREE) throw bad_request("kind: a leaf is a tensor or Arrow data");
  const Outgoing checked(value);
  const bool is_table = value.kind == BRIDGE_ARROW;
  std::vector<Leaf>& leaves = is_table ? tables_ : tensors_;
  const uint64_t offset = append_data(value, checked);
  begin_item(key);
  open_.back().items +=
      is_table ? array_of(2, packed("table", leaves.size())) : packed(leaves.size());
  leaves.push_back({offset, checked.size, checked.layout});
}

void TreeBuilder::add(const char* key, const bridge_node& node) {
  check_place(key);
  if (node.kind != BRIDGE_NODE_LIST && node.kind != BRIDGE_NODE_DICT) {
    open_.back().items += encode_plain(node);
    return begin_item(key);
  }
  if (open_.size() == kMaxTreeDepth)
    throw bad_request("a tree nests at most " + std::to_string(kMaxTreeDepth) + " levels deep");
  begin_item(key);
  open_.push_back({node.kind == BRIDGE_NODE_DICT});
}

std::string TreeBuilder::end_container() {
  const Container ended = std::move(open_.back());
  open_.pop_back();
  const std::string items = array_of(ended.count, ended.items);
  return ended.is_dict ? array_of(3, packed("dict") + array_of(ended.count, ended.keys) + items)
                       : array_of(2, packed("list") + items);
}

void TreeBuilder::end() {
  if (open_.size() < 2) throw bad_request("no list or dict has been begun");
  const std::string ended = end_container();
  open_.back().items += ended;
}

std::string TreeBuilder::encode_index(const std::string& root) const {
  std::map<std::string, size_t> numbers;  // of the encoded types
  std::string types, type_of, shapes, offsets, tables;
  for (const Leaf& leaf : tensors_) {
    const auto [type, is_new] =
        numbers.try_emplace(describe_leaf(leaf, "dtype", *leaf.layout.dtype), numbers.size());
    if (is_new) types += type->first;
    type_of += packed(type->second);
    shapes += packed(leaf.layout.shape), offsets += packed(leaf.offset);
  }
  for (const Leaf& leaf : tables_) {
    tables += describe_leaf(leaf, "offset", leaf.offset, "size_bytes", leaf.size, "form",
                            leaf.layout.form);
  }
  Output out;
  Packer(out).pack_map(6);
  return out.bytes + packed("root") + root + packed("types") + array_of(numbers.size(), types) +
         packed("type_of") + array_of(tensors_.size(), type_of) + packed("shapes") +
         array_of(tensors_.size(), shapes) + packed("offsets") +
         array_of(tensors_.size(), offsets) + packed("tables") + array_of(tables_.size(), tables);
}

void TreeBuilder::finish(bridge_value& value) {
  if (open_.size() > 1) throw bad_request("a list or a dict has not been ended");
  if (!open_.empty()) {
    std::string& index = owned_.emplace_back(encode_index(end_container()));
    const uint64_t index_bytes = htole64(index.size());
    index.append(reinterpret_cast<const char*>(&index_bytes), sizeof index_bytes);
    parts_.push_back({index.data(), index.size()});
  }
  value.kind = BRIDGE_TREE, value.parts = parts_.data(), value.part_count = parts_.size();
}

}  // namespace bridge::client
