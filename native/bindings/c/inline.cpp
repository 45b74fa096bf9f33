#include "inline.hpp"

#include <cstring>

namespace bridge::client {
namespace {

// A transfer in pieces ends with its worker, so it starts over on the next.
template <typename Transfer>
auto whole(Transport& transport, wire::Request& first, Transfer transfer) {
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

template <typename Request>
Request piece_of(uint64_t transfer, uint64_t offset) {
  Request request;
  request.transfer = transfer, request.offset = offset;
  return request;
}

}  // namespace

wire::Ref Inline::upload(const Outgoing& value, const std::string& reason, bool transient,
                         double wait_s) const {
  const wire::Layout& layout = value.layout;
  wire::Export request;
  request.kind = layout.kind, request.dtype = layout.dtype, request.shape = layout.shape;
  request.size_bytes = layout.size_bytes, request.form = layout.form, request.name = layout.name;
  request.owner = value.details.owner, request.metadata = value.details.metadata;
  request.framework = layout.framework;
  request.reason = reason, request.transient = transient, request.wait_s = wait_s;
  if (value.ttl_s >= 0) request.ttl_s = value.ttl_s;
  const Region buffer = Region::allocate(std::min(value.size, piece_bytes));
  const auto piece_at = [&](uint64_t offset) {
    const uint64_t count = std::min(buffer.size, value.size - offset);
    value.copy_to(buffer.data, offset, count, false);
    return std::string_view(reinterpret_cast<const char*>(buffer.data), count);
  };
  return whole(transport, request, [&] {
    const bool is_small = value.size <= std::min<uint64_t>(kEagerBytes, piece_bytes);
    wire::Written written = transport.ask(request, is_small ? piece_at(0) : "", wait_s);
    for (uint64_t offset = 0; !written.ref; offset += buffer.size)
      written = transport.ask(piece_of<wire::Write>(written.transfer, offset), piece_at(offset));
    return *written.ref;
  });
}

template <typename Request>
Received Inline::download(Request request, const std::string& reason, double wait_s) const {
  request.piece_bytes = piece_bytes, request.reason = reason, request.wait_s = wait_s;
  return whole(transport, request, [&] {
    Reply reply = transport.exchange(request, {}, wait_s);
    const auto opened = decode<wire::Opened>(reply.result);
    const Region region = Region::allocate(opened.ref.bytes);
    for (uint64_t offset = 0;;) {
      const std::string_view piece = reply.piece();
      std::copy(piece.begin(), piece.end(),
                reinterpret_cast<char*>(region.slice(offset, piece.size()).data));
      if ((offset += piece.size()) == region.size) break;
      auto read = piece_of<wire::Read>(opened.transfer, offset);
      reply = transport.exchange(read);
    }
    Received received{
        std::make_unique<View>(region, std::make_unique<Ref>(opened.ref), opened.form),
        std::stoull(opened.call.value_or("0"), nullptr, 16)};
    received.view->record_fallback(reason);
    received.view->record_framework(opened.framework);
    if (opened.claim) {
      received.channel = std::stoull(opened.claim->substr(0, 16), nullptr, 16);
      received.claim = std::stoull(opened.claim->substr(16), nullptr, 16);
    }
    if (opened.receipt) {
      received.release.emplace().receipt = *opened.receipt;
      received.release->take = true;
    }
    return received;
  });
}

template Received Inline::download(wire::Import, const std::string&, double) const;
template Received Inline::download(wire::Receive, const std::string&, double) const;

}  // namespace bridge::client
