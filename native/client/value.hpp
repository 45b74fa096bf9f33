// A caller's value on its way out, checked, and the refs and views that callers get.
#pragma once

#include "attachment.hpp"
#include "bridge.h"
#include "copy.hpp"
#include "msgpack.hpp"

namespace bridge::client {

const char* name_of(bridge_kind kind);
bridge_kind kind_named(const std::string& name);
bool is_id(std::string_view text);

// Borrows the caller's data. The table trusts what is sealed, so everything is checked here.
struct Outgoing {
  explicit Outgoing(const bridge_value& value);

  // Copies bytes [from, from + count) of the packed form.
  void copy_to(std::byte* destination, uint64_t from, uint64_t count, bool cold) const;

  bridge_kind kind;
  uint64_t size = 0;
  std::vector<StridedView> parts;
  std::vector<int64_t> strides;  // in bytes; none for row-major
  Fields layout;                 // but for its route and strides
  Fields details;
  double ttl_s;  // negative for none
  bool is_named;
};

class Ref : public bridge_ref {
 public:
  explicit Ref(std::string_view encoded);
  Ref(const std::string& id, const Descriptor& descriptor);
  Ref(const Ref&) = delete;

 private:
  std::string map_, id_, route_, dtype_;
  std::vector<int64_t> shape_;
};

class View : public bridge_view {
 public:
  explicit View(Region region, std::unique_ptr<Ref> ref = nullptr, std::string form = "table");
  View(const View&) = delete;

  // Whether a tensor with that layout has to be copied for a caller with these flags.
  static bool needs_packing(Packed layout, int flags);

  // Takes on a tensor's strides, or copies it if they will not do.
  void arrange(Packed layout, int flags);
  void note_fallback(std::string reason);
  struct DLManagedTensorVersioned* to_dlpack() const;

 private:
  void point_at(Region region);

  Region region_;
  std::unique_ptr<Ref> ref_;
  std::string form_, fallback_;
  std::vector<int64_t> strides_;
};

}  // namespace bridge::client
