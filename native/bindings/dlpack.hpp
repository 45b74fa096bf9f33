// The binary interface of DLPack 1.1, and tensors of ours that are handed out through it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace bridge::dlpack {

constexpr uint32_t kMajor = 1, kMinor = 1;
constexpr int32_t kCpu = 1, kCuda = 2, kRocm = 10;
constexpr uint64_t kReadOnly = 1, kCopied = 2, kPadded = 4;

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;  // in elements; null for row-major
  uint64_t byte_offset;
};

struct Legacy {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Tensor tensor;
};

// Where a tensor starts, and what keeps it there.
struct Memory {
  void* data;
  int32_t device_type;
  int32_t device_id;
  std::shared_ptr<void> owner;
};

// The caller frees the result through its deleter, once, from any thread.
template <typename Managed>
Managed* manage(Memory memory, DataType dtype, std::vector<int64_t> shape,
                std::vector<int64_t> strides) {
  struct Context {
    Managed managed;
    Memory memory;
    std::vector<int64_t> shape, strides;
  };
  auto* context = new Context{{}, std::move(memory), std::move(shape), std::move(strides)};
  context->managed.tensor = {context->memory.data,
                             context->memory.device_type,
                             context->memory.device_id,
                             static_cast<int32_t>(context->shape.size()),
                             dtype,
                             context->shape.data(),
                             context->strides.data(),
                             0};
  context->managed.context = context;
  context->managed.deleter = [](Managed* self) { delete static_cast<Context*>(self->context); };
  return &context->managed;
}

}  // namespace bridge::dlpack
