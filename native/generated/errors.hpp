// Generated from bridge/errors.py by `python -m codegen`. Do not edit it.
// clang-format off
#pragma once

#include "bridge.h"

namespace bridge {

struct ErrorCode {
  bridge_status status;
  const char* code;
};
constexpr ErrorCode kErrorCodes[] = {
    {BRIDGE_INTERNAL_ERROR, "internal_error"},
    {BRIDGE_ZERO_COPY_UNAVAILABLE, "zero_copy_unavailable"},
    {BRIDGE_INVALID_KIND, "invalid_zero_copy_kind"},
    {BRIDGE_HANDLE_NOT_FOUND, "zero_copy_handle_not_found"},
    {BRIDGE_TOO_LARGE, "max_bytes_exceeded"},
    {BRIDGE_CAPACITY_EXCEEDED, "capacity_exceeded"},
    {BRIDGE_UNSUPPORTED_TYPE, "unsupported_type"},
    {BRIDGE_BAD_REQUEST, "bad_request"},
    {BRIDGE_WORKER_UNAVAILABLE, "worker_unavailable"},
    {BRIDGE_NOT_AUTHORIZED, "not_authorized"},
    {BRIDGE_CHANNEL_CLOSED, "channel_closed"},
    {BRIDGE_REQUEST_FAILED, "request_failed"},
    {BRIDGE_TIMED_OUT, "timed_out"},
    {BRIDGE_STORAGE_ERROR, "storage_error"},
};

}  // namespace bridge
