// A caller's value on its way out, checked, and the refs and views that callers get.
#pragma once

#include "bridge.h"
#include "copy/copy.hpp"
#include "encoding.hpp"
#include "session/session.hpp"

namespace bridge::client {

const char* name_of(bridge_kind kind);
bridge_kind kind_named(const std::string& name);

// Borrows the caller's data. The table trusts what is sealed, so everything is checked here.
struct Outgoing : Payload {
  explicit Outgoing(const bridge_value& value);

  // Copies bytes [from, from + count) of the packed form.
  void copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold) const;

  std::string_view kind() const override { return layout.kind; }
  const Sizes& sizes() const override { return sizes_; }
  std::optional<std::pair<const std::byte*, uint64_t>> in_place() override;
  void stage(const std::vector<Region>& blocks) override;
  const Descriptor& describe(bool is_shared) override;

  uint64_t size = 0;
  std::vector<StridedView> parts;
  std::vector<int64_t> strides;  // in bytes; none for row-major
  wire::Layout layout;           // of the packed form, until it is described as shared
  wire::Details details;
  double ttl_s;  // negative for none

 private:
  Sizes sizes_;
  Descriptor descriptor_;
};

wire::Ref ref_of(const std::string& id, const wire::Layout& layout, wire::Details details);

class Ref : public bridge_ref {
 public:
  explicit Ref(wire::Ref fields);
  Ref(const Ref&) = delete;

 private:
  wire::Ref fields_;
  std::string map_;
};

class View : public bridge_view {
 public:
  explicit View(Region region, std::unique_ptr<Ref> ref = nullptr, std::string form = "table");
  View(const View&) = delete;

  // Whether a handle in host memory has to be copied for a caller with these flags.
  static bool needs_copy(const Opened& opened, const wire::Layout& layout, int flags);
  static std::unique_ptr<View> of(const std::string& id, const Opened& opened,
                                  const wire::Layout& layout, int flags);
  // Of a part of a tree's bytes, which the layout describes.
  static std::unique_ptr<View> of_leaf(const View& tree, uint64_t offset, uint64_t size,
                                       const wire::Layout& layout, int flags);
  std::unique_ptr<View> another_hold() const;  // on a tree
  void record_fallback(std::string reason);
  void record_framework(const std::optional<std::string>& name);
  struct DLManagedTensorVersioned* to_dlpack() const;

 private:
  void point_at(Region region);
  void arrange(const wire::Layout& layout, int flags);  // takes on its strides, or else packs it

  Region region_;
  std::unique_ptr<Ref> ref_;
  std::string form_, fallback_, framework_;
  std::vector<int64_t> strides_;
};

}  // namespace bridge::client
