#include "inline.hpp"

#include <cstring>

namespace bridge::client {
namespace {

constexpr uint64_t kEagerBytes = 64 << 10;  // more is sent only once the worker has room for it

// A transfer in pieces ends with its worker, so it starts over on the next.
template <typename Transfer>
auto whole(Transport& transport, Request& first, Transfer transfer) {
  while (true) {
    const uint64_t changes = transport.changes;
    try {
      return transfer();
    } catch (const Error& error) {
      if (error.status == BRIDGE_BAD_REQUEST && changes != transport.changes) continue;
      if (error.status == BRIDGE_WORKER_UNAVAILABLE) transport.abandon(first);
      throw;
    } catch (const std::bad_alloc&) {
      transport.abandon(first);
      throw;
    }
  }
}

Fields place_in(const Reply& first, uint64_t offset) {
  return Fields().number("transfer", first["transfer"].number()).number("offset", offset);
}

}  // namespace

std::unique_ptr<Ref> Inline::upload(const Outgoing& value, Fields more, double wait_s) const {
  if (value.ttl_s >= 0) more.real("ttl_s", value.ttl_s);
  Request request("export", more.add(value.layout).add(value.details).real("wait_s", wait_s));
  const Region buffer = Region::allocate(std::min(value.size, piece_bytes));
  const auto piece_at = [&](uint64_t offset) {
    const uint64_t count = std::min(buffer.size, value.size - offset);
    value.copy_to(buffer.data, offset, count, false);
    return std::string_view(reinterpret_cast<const char*>(buffer.data), count);
  };
  return whole(transport, request, [&] {
    const bool is_small = value.size <= std::min(kEagerBytes, piece_bytes);
    const Reply first = transport.call(request, is_small ? piece_at(0) : "", wait_s);
    Reply last = first;
    for (uint64_t offset = 0; !last["ref"]; offset += buffer.size) {
      Request write("write", place_in(first, offset));
      last = transport.call(write, piece_at(offset));
    }
    return std::make_unique<Ref>(last["ref"].encoded());
  });
}

Received Inline::download(Request request, const std::string& reason, double wait_s) const {
  request.fields.number("piece_bytes", piece_bytes).text("reason", reason).real("wait_s", wait_s);
  return whole(transport, request, [&] {
    const Reply first = transport.call(request, {}, wait_s);
    auto ref = std::make_unique<Ref>(first["ref"].encoded());
    Region region = Region::allocate(ref->size);
    Reply last = first;
    for (uint64_t offset = 0;; last = transport.call({"read", place_in(first, offset)})) {
      const std::string_view piece = last.piece();
      std::memcpy(region.slice(offset, piece.size()).data, piece.data(), piece.size());
      if ((offset += piece.size()) == region.size) break;
    }
    auto view = std::make_unique<View>(region, std::move(ref), first["form"].text("table"));
    view->note_fallback(reason);
    Received received{std::move(view), std::stoull(first["call"].text("0"), nullptr, 16)};
    if (const Packed receipt = first["receipt"])
      received.release.emplace("release",
                               Fields().text("receipt", receipt.text()).flag("take", true));
    return received;
  });
}

}  // namespace bridge::client
