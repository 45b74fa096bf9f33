// An item that this client must acknowledge, or else return to its group.
#pragma once

#include "connection.hpp"

namespace bridge::client {

class HeldClaim {
 public:
  // With no `claim`, it holds nothing. `member` is this client's number in the channel.
  HeldClaim(std::shared_ptr<Connection> connection, uint64_t member, ChannelId channel,
            ClaimId claim)
      : connection_(std::move(connection)), member_(member), channel_(channel), claim_(claim) {}
  ~HeldClaim();

  void acknowledge();

 private:
  template <typename Request>
  Request request() const;
  bool is_deleted() const;

  const std::shared_ptr<Connection> connection_;
  const uint64_t member_;
  const ChannelId channel_;
  ClaimId claim_;
};

}  // namespace bridge::client
