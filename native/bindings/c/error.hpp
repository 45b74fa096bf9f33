// What the client throws. `api.cpp` turns it into a status.
#pragma once

#include <stdexcept>
#include <string>

#include "bridge.h"

namespace bridge::client {

struct Error : std::runtime_error {
  Error(bridge_status status, const std::string& message, std::string reason = {})
      : std::runtime_error(message), status(status), reason(std::move(reason)) {}
  bridge_status status;
  std::string reason;
};

inline Error bad_request(const std::string& message) { return {BRIDGE_BAD_REQUEST, message}; }

// For a step that lets go of something, which the worker does anyway when this client goes.
template <typename Step>
void quietly(Step step) noexcept {
  try {
    step();
  } catch (const std::exception&) {
  }
}

}  // namespace bridge::client
