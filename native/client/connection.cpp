#include "connection.hpp"

#include <unistd.h>

#include <cinttypes>
#include <random>

namespace bridge::client {
namespace {

// The worker copies a piece on its one thread, so larger ones would hold other clients up.
constexpr uint64_t kPieceBytes = 4 << 20;
constexpr double kGpuWaitS = 30;

uint64_t random_number() {
  std::random_device source;
  return uint64_t{source()} << 32 | source();
}

Error not_found(const std::string& id) {
  return {BRIDGE_HANDLE_NOT_FOUND, "no open handle '" + id.substr(0, 80) +
                                       "': it was closed, taken or replaced, it " +
                                       "expired, or it belongs to another worker"};
}

// Waits for room in slices, so that the last refusal is the one that the caller sees.
template <typename Attempt>
auto with_room(const Deadline& deadline, Attempt attempt) {
  while (true) {
    const Deadline slice(std::min(deadline.left_s(), 4 * Deadline::kSliceS));
    try {
      return attempt(slice.left_s());
    } catch (const Error& error) {
      const bool is_hopeless = slice.left_s() > 0;
      if (error.status != BRIDGE_CAPACITY_EXCEEDED || is_hopeless || deadline.left_s() <= 0) throw;
    }
  }
}

}  // namespace

std::string hex(uint64_t number) {
  char text[17];
  snprintf(text, sizeof text, "%016" PRIx64, number);
  return text;
}

Connection::Connection(const char* endpoint, const bridge_settings& settings)
    : transport(Endpoint::parse(endpoint), settings) {
  const Reply welcome = transport.call({"hello", Fields().flag("stays", true)});
  const Packed switches = welcome["switches"];
  transport.arena = welcome["arena"].text();
  max_bytes_ = welcome["max_bytes"].number();
  pieces.piece_bytes = std::min(welcome["max_frame_bytes"].number(), kPieceBytes);
  enabled_ = !settings.disabled && switches["enabled"];
  dlpack_ = bool(switches["dlpack"]), arrow_ = bool(switches["arrow"]);
  strict_ = settings.strict || switches["strict"];
  no_fallback_ = settings.no_fallback || !switches["allow_fallback"];
  try {
    const Deadline deadline = transport.patience();
    if (enabled_ && !transport.endpoint.path.empty())
      attachment = transport.endpoint.attach([&] { transport.check(deadline); });
  } catch (const Error&) {  // a passing stall must not make this client copy for good
    throw;
  } catch (const OtherBuild&) {
    unattached_ = "other_build";
  } catch (const std::exception& error) {
    attach_error_ = error.what();
  }
  if (attachment) {
    if (hex(attachment->arena_id()) != transport.arena) throw transport.gone("was just replaced");
    post = std::make_unique<Post>(attachment);
    transport.identity.text("token", attachment->seat().token);
    return;
  }
  transport.identity.text("session", hex(random_number()) + hex(random_number()))
      .number("pid", static_cast<uint64_t>(getpid()));
  if (const int32_t rank = process_rank(); rank >= 0)
    transport.identity.number("rank", static_cast<uint64_t>(rank));
  transport.call({"ping"});
  lease_ = thread_without_signals([this, s = welcome["lease_s"].real() / 4] { keep_lease(s); });
}

void Connection::keep_lease(double interval_s) {
  const std::chrono::duration<double> interval(interval_s);
  for (std::unique_lock lock(mutex_); !ending_.wait_for(lock, interval, [&] { return ended_; });) {
    lock.unlock();
    transport.notify({"ping"});
    lock.lock();
  }
}

bool Connection::is_connected() const {
  try {
    transport.check_open();
    if (attachment) attachment->require_worker();
  } catch (const std::exception&) {
    return false;
  }
  return !transport.is_gone;
}

void Connection::shut_down() {
  if (transport.is_inherited()) return;
  if (const std::lock_guard lock(mutex_); std::exchange(ended_, true)) return;
  ending_.notify_all();
  if (lease_.joinable()) lease_.join(), transport.notify({"bye"});
  transport.close();
  if (attachment) attachment->leave();
}

std::string Connection::id_of(Ticket handle) const { return transport.arena + hex(handle); }

Ticket Connection::handle_of(const std::string& id) const {
  return id.compare(0, 16, transport.arena) ? 0 : std::stoull(id.substr(16), nullptr, 16);
}

Trace Connection::start_trace(std::string reason) const {
  static std::atomic<uint64_t> last{random_number()};
  return {now_ns(), ++last & INT64_MAX, std::move(reason)};
}

// Policy

std::string Connection::obstacle(bridge_kind kind) const {
  if (!enabled_) return "disabled";
  if (kind == BRIDGE_ARROW && !arrow_) return "arrow_disabled";
  if (kind != BRIDGE_ARROW && kind != BRIDGE_ANY && !dlpack_) return "dlpack_disabled";
  return attachment ? "" : unattached_;
}

std::string Connection::obstacle(const Opened& opened) const {
  if (!std::holds_alternative<Region>(opened.bytes)) return "to_host";
  return obstacle(kind_named(Packed(opened.descriptor.layout)["kind"].text()));
}

void Connection::check_fallback(const std::string& reason) const {
  if (!strict_ && !no_fallback_) return;
  throw Error(BRIDGE_ZERO_COPY_UNAVAILABLE,
              "a copy is needed (" + (reason == "not_attached" ? attach_error_ : reason) +
                  "), and " + (strict_ ? "strict is set" : "fallbacks are not allowed"),
              reason);
}

void Connection::check_size(uint64_t size) const {
  if (size <= max_bytes_) return;
  throw Error(BRIDGE_TOO_LARGE, "the data takes " + std::to_string(size) +
                                    " bytes, and max_bytes is " + std::to_string(max_bytes_));
}

// Exports

Region Connection::borrow(bridge_kind kind, uint64_t size, bool staging, const Deadline& deadline) {
  auto region = run([&] { return attachment->borrow(size, staging); });
  while (!region) {  // a restart takes back the loans that are not yet claimed
    const Reply lent = with_room(deadline, [&](double wait_s) {
      Fields fields;
      fields.text("kind", name_of(kind)).number("size_bytes", size).flag("staged", staging);
      Request loan("loan", fields.real("wait_s", wait_s));
      return transport.call(loan, {}, wait_s);
    });
    region = attachment->claim(lent["block"].number(), size, staging);
  }
  return std::move(*region);
}

std::unique_ptr<View> Connection::allocate(uint64_t size, const Deadline& deadline) {
  check_size(size);
  const bridge_kind kind = dlpack_ ? BRIDGE_DLPACK : BRIDGE_ARROW;
  const std::string reason = obstacle(kind);
  if (reason.empty()) return std::make_unique<View>(borrow(kind, size, false, deadline));
  check_fallback(reason);
  auto view = std::make_unique<View>(Region::allocate(size));
  view->note_fallback(reason);
  return view;
}

std::unique_ptr<Ref> Connection::put(const Outgoing& value, bool transient,
                                     const Deadline& deadline) {
  check_size(value.size);
  if (transient && value.is_named) throw bad_request("name: an item of a channel cannot have one");
  if (const std::string reason = obstacle(value.kind); !reason.empty()) {
    check_fallback(reason);
    const Fields more = Fields().text("reason", reason).flag("transient", transient);
    return with_room(deadline, [&](double wait_s) { return pieces.upload(value, more, wait_s); });
  }
  const Trace trace = start_trace();
  Fields layout = value.layout;
  if (value.is_named) layout.raw("name", Packed(value.details.encoded())["name"].encoded());
  std::optional<Region> region;
  if (value.parts.size() == 1)
    region = attachment->locate(value.parts[0].lowest(), value.parts[0].span());
  if (region) {
    layout.text("route", "shared");
    if (!value.strides.empty()) layout.numbers("strides", value.strides);
  } else if (strict_) {
    throw Error(BRIDGE_ZERO_COPY_UNAVAILABLE,
                "the data is not in the arena, and strict is set; use bridge_allocate", "strict");
  } else {
    region = borrow(value.kind, value.size, true, deadline);
    value.copy_to(region->data, 0, value.size, region->pin->is_cold());
  }
  const Descriptor text{layout.encoded(), value.details.encoded()};
  const Sealing sealing{text.layout, text.details, value.ttl_s,
                        0,           trace,        transient || value.is_named};
  Ticket handle = 0;
  while (!handle) {
    try {
      handle = run([&] { return attachment->seal(*region, sealing); });
    } catch (const NoSlots&) {
      const uint64_t count = slots_for(text.layout.size() + text.details.size());
      const auto slots =
          transport.call({"reserve", Fields().number("slots", count)})["slots"].numbers();
      attachment->add_slots({slots.begin(), slots.end()});
    }
  }
  region.reset();
  auto ref = std::make_unique<Ref>(id_of(handle), text);
  if (value.is_named) transport.call({"publish", Fields().text("ref", ref->id)});
  return ref;
}

// Imports

std::unique_ptr<View> Connection::get(const std::string& id_or_name, bridge_kind kind, int flags,
                                      const std::function<void(const View&)>& check) {
  if (is_id(id_or_name)) return open(id_or_name, kind, flags, check);
  while (true) {
    const auto found = transport.poll({"lookup", Fields().text("name", id_or_name)}, 0);
    if (!found) throw not_found(id_or_name);
    try {
      return open((*found)["ref"]["ref"].text(), kind, flags, check);
    } catch (const Error& error) {  // that version may just have been replaced
      if (error.status != BRIDGE_HANDLE_NOT_FOUND) throw;
    }
  }
}

std::unique_ptr<View> Connection::open(const std::string& id, bridge_kind kind, int flags,
                                       const std::function<void(const View&)>& check) {
  std::string reason = obstacle(kind);
  if (reason.empty()) {
    Trace trace = start_trace();
    const Ticket handle = handle_of(id);
    const auto opened = run([&] { return attachment->open(handle); });
    if (!opened) throw not_found(id);
    const Packed layout(opened->descriptor.layout);
    if (const std::string stored = layout["kind"].text(); kind && stored != name_of(kind))
      throw Error(BRIDGE_INVALID_KIND, "handle " + id + " holds " + stored + " data", stored);
    if ((reason = obstacle(*opened)).empty()) {
      if (View::needs_packing(layout, flags)) check_fallback(trace.reason = "layout");
      auto view = std::make_unique<View>(std::get<Region>(opened->bytes),
                                         std::make_unique<Ref>(id, opened->descriptor),
                                         layout["form"].text("table"));
      view->arrange(layout, flags);
      if (check) check(*view);
      const auto finish = [&] {
        return attachment->finish_import(handle, layout.encoded(), flags & BRIDGE_TAKE, trace);
      };
      if (!run(finish)) throw not_found(id);
      return view;
    }
  }
  check_fallback(reason);
  const Fields fields = Fields().text("ref", id).text_if("kind", name_of(kind));
  auto view = pieces.download({"import", fields}, reason, kGpuWaitS).view;
  if (check) check(*view);
  // Only now, so that nothing is lost with a reply.
  if (flags & BRIDGE_TAKE) transport.call({"close", Fields().text("ref", id).flag("take", true)});
  return view;
}

std::unique_ptr<Ref> Connection::lookup(const std::string& name, const char* newer_than,
                                        const Deadline& deadline) {
  const Request request("lookup", Fields().text("name", name).text_if("newer_than", newer_than));
  const auto found = deadline.until("a handle named '" + name + "'",
                                    [&](double wait_s) { return transport.poll(request, wait_s); });
  return std::make_unique<Ref>((*found)["ref"].encoded());
}

void Connection::close(const std::string& id_or_name) {
  if (attachment && is_id(id_or_name)) {
    run([&] { return attachment->close(handle_of(id_or_name), now_ns()); });
  } else {
    transport.call({"close", Fields().text("ref", id_or_name)});
  }
}

}  // namespace bridge::client
