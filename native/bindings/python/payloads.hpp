// What Python gives a session to export.
#pragma once

#include "numpy.hpp"
#include "session/session.hpp"
#include "variables.hpp"

namespace bridge::python {

// A `Layout` with its encoded descriptor, and with what a `Ref` repeats of it.
struct Description {
  Description(Any its_layout, const nb::bytes& encoded_layout, const nb::bytes& encoded_details);

  Descriptor descriptor;
  Any layout;
  nb::object kind, device, dtype, shape, size_bytes, route;
};

struct Options : ExportOptions {
  nb::str owner;
  nb::typed<nb::dict, nb::str, Any> metadata;
  std::optional<std::string> name;
  std::optional<bool> persist;  // nothing to leave the name as it is
};

Any make_ref(uint64_t arena_id, HandleId handle, const Description& description,
             const Options& options, bool is_shared);

class DescribedPayload : public Payload {
 public:
  virtual const Description& description(bool is_shared) = 0;
  virtual bool is_for_gpu() const = 0;  // its layout names one
  virtual void finish(bool /*is_shared*/) {}
  const Descriptor& describe(bool is_shared) final { return description(is_shared).descriptor; }
};

// How to export any array of one dtype, shape and strides. Python works it out.
struct ArrayPlan {
  Any layout, fields;
  Description staged;
  std::optional<Description> shared;  // nothing if it must be copied
  std::vector<int> axes;              // the order to copy them in; none for row-major
  bool is_mutable, is_for_gpu;
  Payload::Sizes sizes;
};

// Any tensor in host memory, seen as a NumPy array.
class ArrayPayload : public DescribedPayload {
 public:
  ArrayPayload(nb::handle x, nb::handle its_plan)
      : array(nb::borrow(x)),
        source(array),
        plan(*nb::inst_ptr<ArrayPlan>(its_plan)),
        plan_owner_(nb::borrow(its_plan)),
        elements_(numpy::elements_of(numpy::as_array(x), plan.axes)) {}

  std::string_view kind() const override { return "dlpack"; }
  const Sizes& sizes() const override { return plan.sizes; }
  bool is_mutable() const override { return plan.is_mutable; }
  bool is_for_gpu() const override { return plan.is_for_gpu; }
  std::optional<std::pair<const std::byte*, uint64_t>> in_place() override;
  bool is_sole_writer() override;
  void shared_as(const Region& read_only) override;
  void stage(const std::vector<Region>& blocks) override;
  const Description& description(bool is_shared) override {
    return is_shared ? *plan.shared : plan.staged;
  }
  void finish(bool is_shared) override;

  nb::object array;
  nb::object source;  // what the caller gave, which turns read-only if it is shared
  const ArrayPlan& plan;

 private:
  nb::object plan_owner_;
  StridedView elements_;
  Referrers referrers_ = Referrers::kUnknown;
  std::optional<Region> shared_;  // if the array has to move away from it
};

// Any other data: a `bridge.tensors.payload.BasePayload`.
class PythonPayload : public DescribedPayload {
 public:
  explicit PythonPayload(nb::handle payload);

  std::string_view kind() const override { return kind_; }
  bool makes_marks() const override { return nb::cast<bool>(payload_.attr("makes_marks")); }
  bool is_for_gpu() const override;
  bool is_sole_writer() override { return false; }
  const Sizes& sizes() const override { return sizes_; }
  std::optional<std::pair<const std::byte*, uint64_t>> in_place() override;
  void stage(const std::vector<Region>& blocks) override;
  void add_shared(std::vector<Buffer>& buffers) override;
  const Description& description(bool is_shared) override;

 private:
  nb::handle payload_;
  std::string kind_;
  Sizes sizes_;
  nb::object description_;
};

}  // namespace bridge::python
