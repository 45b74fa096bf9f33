// Reads and builds the bytes of a tree, as `protocol/data.md` describes them.
#pragma once

#include <deque>
#include <set>

#include "value.hpp"

namespace bridge::client {

struct Leaf {
  uint64_t offset, size;
  wire::Layout layout;
};

struct Node : bridge_node {
  Node() : bridge_node{} {}

  const Node& get(const std::string& key) const;
  std::pair<const Node*, const Node*> at(size_t index) const;  // the key, if any, and the value
  std::unique_ptr<View> view(int flags) const;
  const Node& original() const { return repeated ? *repeated : *this; }

  std::string text;
  std::vector<Node> keys, items;
  const View* tree = nullptr;
  const Leaf* leaf = nullptr;
  const Node* repeated = nullptr;  // an earlier one, which has its text, its items or its leaf
};

// Any peer may have written the bytes, so it checks all that it reads.
struct Tree : Node {
  explicit Tree(const View& view);

  std::unique_ptr<View> memory;
  std::vector<Leaf> tensors, tables;
  std::deque<Node> unlisted;  // the `_metadata` of ordered mappings, which later nodes may repeat
};

class TreeBuilder {
 public:
  TreeBuilder() : open_{{true}} {}

  void add_leaf(const char* key, const bridge_value& value);
  void add(const char* key, const bridge_node& node);
  void end();
  void finish(bridge_value& value);

 private:
  struct Container {
    bool is_dict;
    uint32_t count = 0;
    std::string keys{}, items{};  // encoded
    std::set<std::string> used_keys{};
  };

  void check_place(const char* key) const;
  void begin_item(const char* key);
  uint64_t append_data(const bridge_value& value, const Outgoing& checked);  // gives its offset
  std::string end_container();
  std::string encode_index(const std::string& root) const;

  std::vector<Container> open_;  // none once it is finished
  std::vector<Leaf> tensors_, tables_;
  std::vector<bridge_bytes> parts_;
  std::deque<std::string> owned_;  // what some of the parts point to
  uint64_t size_ = 0;
};

}  // namespace bridge::client
