#include "channel.hpp"

namespace bridge::client {
namespace {

constexpr size_t kMaxErrorBytes = 4096;

uint64_t to_ns(double seconds) { return static_cast<uint64_t>(seconds * 1e9); }

Fields about(uint64_t call) { return Fields().text("call", hex(call)); }

void drop(Connection& link, uint64_t call) {
  if (!call) return;
  if (!link.post) return link.transport.notify({"reply", about(call)});
  quietly([&] { link.post->answer(call, 0, CallState::kDropped, 0); });
}

// Nothing if the wait runs out.
Received fetch(Connection& link, Fields fields, double wait_s) {
  const std::string reason = link.obstacle(BRIDGE_ANY);
  link.check_fallback(reason);
  try {
    return link.pieces.download({"receive", fields.flag("keep", true)}, reason, wait_s);
  } catch (const Error& error) {
    if (error.status != BRIDGE_TIMED_OUT) throw;
    return {};
  }
}

// Nothing if another receiver has won it.
std::unique_ptr<View> take(Connection& link, Item& item, bool answers, int flags) {
  const auto claim = [&](const Trace* trace) {
    return link.run([&] { return link.post->claim(item, answers, 0, trace); });
  };
  const std::string id = link.id_of(item.handle);
  if (!link.obstacle(item.opened).empty()) {  // an import by requests needs the handle open still
    try {
      auto view = link.get(id, BRIDGE_ANY, 0);
      return claim(nullptr) == Claim::kLost ? nullptr : std::move(view);
    } catch (const Error& error) {
      if (error.status != BRIDGE_HANDLE_NOT_FOUND) throw;
      return nullptr;
    }
  }
  const Packed layout(item.opened.descriptor.layout);
  Trace trace = link.start_trace();
  if (View::needs_packing(layout, flags)) link.check_fallback(trace.reason = "layout");
  const Claim won = claim(&trace);
  if (won == Claim::kLost) return nullptr;
  try {
    const Region& region = std::get<Region>(item.opened.bytes);
    auto view = std::make_unique<View>(won == Claim::kOwn ? Attachment::writable(region) : region,
                                       std::make_unique<Ref>(id, item.opened.descriptor),
                                       layout["form"].text("table"));
    view->arrange(layout, flags);
    return view;
  } catch (const std::exception&) {
    if (answers) drop(link, item.call);
    throw;
  }
}

// Takes a step on the table, and if that gives nothing, waits and takes it once more.
template <typename Step, typename Await>
auto patiently(Connection& link, double wait_s, Step step, Await await) {
  auto result = link.run(step);
  if (result || wait_s <= 0) return result;
  await(to_ns(wait_s));
  return link.run(step);
}

}  // namespace

Channel::Channel(std::shared_ptr<Connection> link, const std::string& name,
                 const bridge_channel_options& options)
    : connection(std::move(link)), name_("channel '" + name + "'"), is_grouped_(options.group) {
  options_.text("name", name).text_if("group", options.group).text_if("overflow", options.overflow);
  if (options.depth) options_.number("depth", options.depth);
  open();
}

Channel::~Channel() {
  for (const Received& item : unconfirmed_) drop(*connection, item.call);
  connection->transport.notify({"leave", Fields().number("channel", member_)});
}

void Channel::open() {
  const Reply port = connection->transport.call({"open", options_});
  member_ = port["channel"].number(), queue_ = port["queue"].number();
  group_ = port["group"].number();
}

template <typename Step>
auto Channel::as_member(Step step) {
  const uint64_t member = member_;
  try {
    return step(Fields().number("channel", member));
  } catch (const Error& error) {
    const bool has_lost = error.reason == "lapsed";
    if (error.status != BRIDGE_CHANNEL_CLOSED || (error.reason != "left" && !has_lost)) throw;
    if (member == member_) {  // this process was stopped for longer than its lease
      open();
      connection->transport.notify({"leave", Fields().number("channel", member)});
    }
    if (has_lost)
      throw Error(error.status, error.what() + std::string(". The channel is open again"),
                  "lapsed");
  }
  return step(Fields().number("channel", member_));
}

std::optional<Reply> Channel::ask(const char* op, const Fields& more, double wait_s) {
  return as_member(
      [&](Fields own) { return connection->transport.poll({op, own.add(more)}, wait_s); });
}

uint64_t Channel::send(Ticket handle, bool as_request, const Deadline& deadline) {
  return *deadline.until("room in " + name_,
                         [&](double wait_s) { return try_send(handle, as_request, wait_s); });
}

std::optional<uint64_t> Channel::try_send(Ticket handle, bool as_request, double wait_s) {
  Connection& link = *connection;
  if (!link.post) {
    const Fields fields = Fields().text("ref", link.id_of(handle)).flag("request", as_request);
    const auto sent = ask("send", fields, wait_s);
    if (!sent) return std::nullopt;
    return std::stoull((*sent)["call"].text("0"), nullptr, 16);
  }
  const uint64_t call = as_request ? link.run([&] { return link.post->open_call(); }) : 0;
  if (as_request && !call) throw Error(BRIDGE_CAPACITY_EXCEEDED, "a client may await 1024 replies");
  try {
    if (patiently(
            link, wait_s, [&] { return link.post->send(queue_, handle, call); },
            [&](uint64_t ns) { link.post->await_room(queue_, ns); })) {
      return call;
    }
  } catch (const std::exception&) {
    if (call) link.post->hang_up(call, 0);
    throw;
  }
  if (call) link.post->hang_up(call, 0);
  return std::nullopt;
}

Received Channel::receive(bool serve, int flags, const Deadline& deadline) {
  return deadline.until("an item from " + name_,
                        [&](double wait_s) { return try_receive(serve, flags, wait_s); });
}

Received Channel::receive_by_request(bool serve, double wait_s) {
  Connection& link = *connection;
  while (true) {
    Received item;
    if (const std::lock_guard lock(mutex_); !unconfirmed_.empty()) {
      item = std::move(unconfirmed_.back());
      unconfirmed_.pop_back();
    }
    if (!item)
      item = as_member([&](Fields own) { return fetch(link, own.flag("serve", serve), wait_s); });
    try {
      if (item.release) link.transport.call(*item.release);
      if (!serve) drop(link, std::exchange(item.call, 0));
      return item;
    } catch (const Error& error) {
      if (error.status == BRIDGE_HANDLE_NOT_FOUND) continue;  // after a lapse, it went elsewhere
      const std::lock_guard lock(mutex_);
      unconfirmed_.push_back(std::move(item));
      throw;
    }
  }
}

Received Channel::try_receive(bool serve, int flags, double wait_s) {
  Connection& link = *connection;
  if (!link.post) return receive_by_request(serve, wait_s);
  if (!group_) group_ = ask("join").value()["group"].number();
  const Port port{queue_, group_};
  while (auto item = patiently(
             link, std::exchange(wait_s, 0), [&] { return link.post->peek(port); },
             [&](uint64_t ns) { link.post->await_item(port, ns); })) {
    const uint64_t call = serve || !is_grouped_ ? item->call : 0;
    if (auto view = take(link, *item, call, flags)) {
      if (!serve) drop(link, call);
      return {std::move(view), serve ? call : 0};
    }
  }
  return {};
}

Message::Message(std::shared_ptr<Connection> link, const bridge_value& value,
                 const Deadline& deadline)
    : connection_(std::move(link)),
      handle_(connection_->handle_of(connection_->put(Outgoing(value), true, deadline)->id)) {}

Message::~Message() {
  Connection& link = *connection_;
  if (link.post) {
    if (!is_sent_) quietly([&] { link.close(link.id_of(handle_)); });
    if (call_) link.post->hang_up(call_, handle_);
  } else {
    const Fields unused = Fields().text("ref", link.id_of(handle_)).flag("unused", true);
    if (!is_sent_) link.transport.notify({"close", unused});
    if (call_) link.transport.notify({"cancel", about(call_)});
  }
}

void Message::send(Channel& channel, bool as_request, const Deadline& deadline) {
  if (is_sent_ || channel.connection != connection_)
    throw bad_request("the message has been sent already, or is another client's");
  call_ = channel.send(handle_, as_request, deadline);
  is_sent_ = true;
}

void Message::answer(uint64_t call) {
  Connection& link = *connection_;
  if (link.post) {
    link.run([&] { return link.post->answer(call, 0, CallState::kReplied, handle_); });
  } else {
    link.transport.call({"reply", about(call).text("ref", link.id_of(handle_))});
  }
  is_sent_ = true;
}

std::unique_ptr<View> Message::await(int flags, const Deadline& deadline) {
  if (!call_) throw bad_request("the message is no request that awaits a reply");
  auto reply = deadline.until("a reply", [&](double wait_s) { return try_await(flags, wait_s); });
  call_ = 0;
  return std::move(reply.view);
}

Received Message::try_await(int flags, double wait_s) {
  Connection& link = *connection_;
  if (!link.post) {
    Received reply = fetch(link, about(call_), wait_s);
    if (reply.release) link.transport.notify(*reply.release);
    return reply;
  }
  auto item = patiently(
      link, wait_s, [&] { return link.post->peek_reply(call_, handle_); },
      [&](uint64_t ns) { link.post->await_reply(call_, handle_, ns); });
  if (item && item->is_failure) {
    const Region& text = std::get<Region>(item->opened.bytes);
    throw Error(BRIDGE_REQUEST_FAILED, {reinterpret_cast<char*>(text.data), text.size}, "failed");
  }
  return {item ? take(link, *item, false, flags) : nullptr};
}

Call::~Call() {
  if (!is_answered_) drop(*connection_, call_);
}

bool Call::is_awaited() const {
  if (is_answered_) throw bad_request("this request has been answered already");
  return call_;
}

void Call::reply(const bridge_value& value, const Deadline& deadline) {
  if (is_awaited()) Message(connection_, value, deadline).answer(call_);
  is_answered_ = true;
}

void Call::fail(std::string text) {
  size_t end = std::min(text.size(), kMaxErrorBytes);
  while (end && (text[end] & 0xc0) == 0x80) --end;  // not inside a character
  text.resize(end);
  if (is_awaited()) connection_->transport.call({"reply", about(call_).text("error", text)});
  is_answered_ = true;
}

}  // namespace bridge::client
