#include "claim.hpp"

#include "text.hpp"

namespace bridge::client {

template <typename Request>
Request HeldClaim::request() const {
  Request made;
  made.claim = hex(channel_) + hex(claim_);
  return made;
}

HeldClaim::~HeldClaim() {
  if (claim_) quietly([&] { connection_->transport.notify(request<wire::Requeue>()); });
}

void HeldClaim::acknowledge() {
  if (!claim_) throw bad_request("this item has been acknowledged already");
  const auto asking = request<wire::Acknowledge>();
  const ClaimId claim = std::exchange(claim_, 0);
  if (connection_->session) {
    connection_->session->acknowledge(channel_, claim);
    return;
  }
  try {
    if (connection_->transport.ask(wire::Acknowledge(asking)).was_held) return;
  } catch (const Error&) {
    connection_->transport.notify(asking);
    throw;
  }
  if (is_deleted()) return;
  throw Error(BRIDGE_CHANNEL_CLOSED,
              "this client was silent for longer than its lease, so an item that it had claimed "
              "has gone to another receiver",
              "lapsed");
}

bool HeldClaim::is_deleted() const {
  wire::GetChannel asking;
  asking.channel = member_;
  try {
    connection_->transport.ask(asking);
  } catch (const Error& error) {
    return error.reason == "deleted";
  }
  return false;
}

}  // namespace bridge::client
