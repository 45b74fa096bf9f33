// The inline route: the bytes travel in ZeroMQ frames. Everything here copies tensor data.
#pragma once

#include "transport.hpp"
#include "value.hpp"

namespace bridge::client {

struct Received {
  std::unique_ptr<View> view;
  uint64_t call = 0;                          // that is now this client's to answer
  std::optional<wire::Release> release = {};  // that makes a kept item this client's
  ChannelId channel = 0;                      // of its claim
  ClaimId claim = 0;

  explicit operator bool() const { return bool(view); }
};

struct Inline {
  Transport& transport;
  uint64_t piece_bytes;

  wire::Ref upload(const Outgoing& value, const std::string& reason, bool transient,
                   double wait_s) const;
  // Takes an `import` or a `receive`. The view is a private copy.
  template <typename Request>
  Received download(Request request, const std::string& reason, double wait_s) const;
};

}  // namespace bridge::client
