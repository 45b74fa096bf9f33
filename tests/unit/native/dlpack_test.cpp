// Compiles only if both of Bridge's copies of DLPack's structs agree with the real `dlpack.h`.
#include "bindings/dlpack.hpp"

#include <stddef.h>
#include <stdint.h>

namespace in_bridge_h {
#include "bridge.h"  // first, or it would leave its own structs out
}

#include DLPACK_HEADER

using namespace bridge::dlpack;

#define SAME_SIZE(Theirs, Ours)                                                     \
  static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours), \
                #Ours " differs")
#define SAME_FIELD(Theirs, theirs, Ours, ours)                      \
  static_assert(offsetof(Theirs, theirs) == offsetof(Ours, ours) && \
                    sizeof(Theirs{}.theirs) == sizeof(Ours{}.ours), \
                #Ours "." #ours " differs")
#define SAME_IN_BOTH(Theirs, theirs, Ours, ours) \
  SAME_FIELD(Theirs, theirs, Ours, ours);        \
  SAME_FIELD(Theirs, theirs, in_bridge_h::Theirs, theirs)

SAME_SIZE(DLTensor, Tensor);
SAME_SIZE(DLTensor, in_bridge_h::DLTensor);
SAME_IN_BOTH(DLTensor, data, Tensor, data);
SAME_IN_BOTH(DLTensor, device.device_type, Tensor, device_type);
SAME_IN_BOTH(DLTensor, device.device_id, Tensor, device_id);
SAME_IN_BOTH(DLTensor, ndim, Tensor, ndim);
SAME_IN_BOTH(DLTensor, dtype.code, Tensor, dtype.code);
SAME_IN_BOTH(DLTensor, dtype.bits, Tensor, dtype.bits);
SAME_IN_BOTH(DLTensor, dtype.lanes, Tensor, dtype.lanes);
SAME_IN_BOTH(DLTensor, shape, Tensor, shape);
SAME_IN_BOTH(DLTensor, strides, Tensor, strides);
SAME_IN_BOTH(DLTensor, byte_offset, Tensor, byte_offset);

SAME_SIZE(DLManagedTensor, Legacy);
SAME_FIELD(DLManagedTensor, dl_tensor, Legacy, tensor);
SAME_FIELD(DLManagedTensor, manager_ctx, Legacy, context);
SAME_FIELD(DLManagedTensor, deleter, Legacy, deleter);

SAME_SIZE(DLManagedTensorVersioned, Versioned);
SAME_SIZE(DLManagedTensorVersioned, in_bridge_h::DLManagedTensorVersioned);
SAME_IN_BOTH(DLManagedTensorVersioned, version.major, Versioned, major);
SAME_IN_BOTH(DLManagedTensorVersioned, version.minor, Versioned, minor);
SAME_IN_BOTH(DLManagedTensorVersioned, manager_ctx, Versioned, context);
SAME_IN_BOTH(DLManagedTensorVersioned, deleter, Versioned, deleter);
SAME_IN_BOTH(DLManagedTensorVersioned, flags, Versioned, flags);
SAME_IN_BOTH(DLManagedTensorVersioned, dl_tensor, Versioned, tensor);

static_assert(kMajor == DLPACK_MAJOR_VERSION && kMinor <= DLPACK_MINOR_VERSION);
static_assert(kCpu == kDLCPU && kCuda == kDLCUDA && kRocm == kDLROCM);
static_assert(kReadOnly == DLPACK_FLAG_BITMASK_READ_ONLY &&
              kCopied == DLPACK_FLAG_BITMASK_IS_COPIED);
static_assert(kPadded == DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED);
