// The inline route: the bytes travel in ZeroMQ frames. Everything here copies tensor data.
#pragma once

#include "transport.hpp"
#include "value.hpp"

namespace bridge::client {

struct Received {
  std::unique_ptr<View> view;
  uint64_t call = 0;                    // that is now this client's to answer
  std::optional<Request> release = {};  // that makes a kept item this client's

  explicit operator bool() const { return bool(view); }
};

struct Inline {
  Transport& transport;
  uint64_t piece_bytes;

  std::unique_ptr<Ref> upload(const Outgoing& value, Fields more, double wait_s) const;

  // Makes an `import` or a `receive`. The view is a private copy.
  Received download(Request request, const std::string& reason, double wait_s) const;
};

}  // namespace bridge::client
