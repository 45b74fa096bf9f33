#include "transport.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <system_error>

#include "generated/errors.hpp"

namespace bridge::client {
namespace {

constexpr int kSliceMs = 100;  // how often a wait looks for a dead worker
constexpr double kLeastWaitS = 2;
constexpr int kMostSockets = 8192;  // of one client: one for each call that overlaps another
constexpr int kHandshakes = 3;      // that fail, before the keys are blamed rather than a restart

double now_s() { return static_cast<double>(now_ns()) / 1e9; }

bool is_ready(void* socket, short events, int wait_ms) {
  zmq_pollitem_t item{socket, 0, events, 0};
  return zmq_poll(&item, 1, wait_ms) > 0;
}

void set(void* socket, int option, int value) {
  zmq_setsockopt(socket, option, &value, sizeof value);
}

bool send(void* socket, std::string_view frame, int flags) {
  while (zmq_send(socket, frame.data(), frame.size(), flags | ZMQ_DONTWAIT) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// Of a message that has arrived.
std::shared_ptr<zmq_msg_t> next_frame(void* socket) {
  std::shared_ptr<zmq_msg_t> frame(new zmq_msg_t, [](zmq_msg_t* m) { zmq_msg_close(m), delete m; });
  zmq_msg_init(frame.get());
  while (zmq_msg_recv(frame.get(), socket, 0) < 0 && errno == EINTR) {
  }
  return frame;
}

std::string_view bytes_of(zmq_msg_t* frame) {
  return {static_cast<const char*>(zmq_msg_data(frame)), zmq_msg_size(frame)};
}

Error error_of(const wire::Failure& failure) {
  bridge_status status = BRIDGE_INTERNAL_ERROR;
  for (const ErrorCode& known : kErrorCodes) {
    if (failure.code == known.code) status = known.status;
  }
  const std::string& reason = failure.reason.empty() ? failure.stored_kind : failure.reason;
  return {status, failure.message, failure.lost ? "lapsed" : reason};
}

// libzmq aborts if it has none for its own threads.
void require_descriptors() {
  UniqueFd spare[8];
  for (UniqueFd& fd : spare) {
    fd.reset(::open("/dev/null", O_RDONLY | O_CLOEXEC));
    if (!fd) throw std::system_error(errno, std::generic_category(), "connecting");
  }
}

}  // namespace

Deadline::Deadline(double timeout_s) : end_s_(timeout_s < 0 ? INFINITY : now_s() + timeout_s) {
  if (std::isnan(timeout_s)) throw bad_request("timeout_s: expected seconds, got NaN");
}

double Deadline::left_s() const { return std::max(end_s_ - now_s(), 0.0); }

std::string_view Reply::piece() const { return frame ? bytes_of(frame.get()) : ""; }

Transport::Transport(Endpoint where, const bridge_settings& settings)
    : endpoint(std::move(where)),
      timeout_s_(settings.timeout_s < 0    ? INFINITY
                 : settings.timeout_s == 0 ? 30
                                           : std::max(settings.timeout_s, kLeastWaitS)),
      pid_(getpid()) {
  if (endpoint.path.empty() && (settings.client_key || settings.worker_key)) {
    for (const char* key : {settings.client_key, settings.worker_key}) {
      if (uint8_t decoded[32]; !key || std::strlen(key) != 40 || !zmq_z85_decode(decoded, key))
        throw bad_request("client_key and worker_key: expected 40 characters of Z85 in each");
    }
    client_key_ = settings.client_key;
    worker_key_ = settings.worker_key;
  }
  require_descriptors();
  if (!(context_ = zmq_ctx_new())) throw std::system_error(errno, std::generic_category());
  zmq_ctx_set(context_, ZMQ_MAX_SOCKETS, kMostSockets);
}

Transport::~Transport() {
  idle_.clear();
  while (zmq_ctx_term(context_) != 0 && errno == EINTR) {
  }
}

void Transport::abandon(const wire::Request& request) noexcept {
  quietly([&] {
    if (!request.id || is_inherited()) return;
    wire::Cancel cancel;
    cancel.request = request.id;
    const std::lock_guard lock(mutex_);
    owed_.push_back(to_owe(cancel));
    if (!idle_.empty()) cancel_on(idle_.back().get(), request.id);
  });
}

void Transport::renew_lease() noexcept {
  quietly([&] {
    const Deadline deadline(kLeastWaitS);
    send_owed(deadline);
    (*to_owe(wire::Ping()))(deadline);
  });
}

void Transport::send_or_owe(const Owed& owed) {
  try {
    const Deadline deadline(kLeastWaitS);
    send_owed(deadline);
    (*owed)(deadline);
  } catch (const Error& error) {
    if (error.status != BRIDGE_WORKER_UNAVAILABLE || is_gone) return;
    const std::lock_guard lock(mutex_);
    owed_.push_back(owed);
  }
}

void Transport::send_owed(const Deadline& deadline) {
  if (is_inherited()) return;
  for (std::unique_lock lock(mutex_); !owed_.empty();) {
    const Owed owed = owed_.front();
    lock.unlock();
    try {
      (*owed)(deadline);
    } catch (const Error& error) {
      if (error.status == BRIDGE_WORKER_UNAVAILABLE) throw;
    }
    lock.lock();
    owed_.erase(std::remove(owed_.begin(), owed_.end(), owed), owed_.end());
  }
}

void Transport::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  idle_.clear();
}

bool Transport::is_inherited() const { return getpid() != pid_; }

void Transport::check_open() const {
  if (closed_) throw gone("is out of reach: this client has disconnected");
}

Error Transport::gone(const std::string& what) const {
  is_gone = true;
  return {BRIDGE_WORKER_UNAVAILABLE, "the worker at " + endpoint.url + " " + what};
}

void Transport::check(const Deadline& deadline) const {
  check_open();
  if (deadline.left_s() <= 0)
    throw Error(BRIDGE_WORKER_UNAVAILABLE, "the worker at " + endpoint.url + " did not answer");
}

void Transport::identify(wire::Request& request) {
  const uint64_t id = request.id;
  request = identity;
  request.id = id ? id : ++last_id_;
  if (id) request.retry = arena;
}

void Transport::cancel_on(void* socket, uint64_t id) {
  wire::Cancel cancel;
  identify(cancel);
  cancel.request = id;
  send(socket, encode(cancel), 0);
}

Reply Transport::until_answered(wire::Request& request, const Encode& encoded, Piece piece,
                                const Deadline& deadline) {
  if (is_inherited()) throw gone("is out of reach: a forked child must connect for itself");
  for (;; ++changes) {
    check(deadline);
    identify(request);
    const std::string header = encoded();
    Socket socket = borrow(deadline);
    if (!socket || !send(socket.get(), header, piece ? ZMQ_SNDMORE : 0) ||
        (piece && !send(socket.get(), *piece, 0))) {
      continue;
    }
    std::optional<std::pair<wire::Reply, Reply>> reply;
    try {
      reply = receive(socket.get(), request.id, deadline);
    } catch (const Error&) {
      cancel_on(socket.get(),
                request.id);  // the same socket, so that it cannot overtake the request
      give_back(std::move(socket));
      throw;
    }
    if (!reply) continue;
    give_back(std::move(socket));
    if (!reply->first.error) return std::move(reply->second);
    const Error error = error_of(*reply->first.error);
    if (error.status == BRIDGE_WORKER_UNAVAILABLE || error.status == BRIDGE_NOT_AUTHORIZED)
      throw gone("has exited, and another has its place: connect again");
    throw error;
  }
}

std::optional<std::pair<wire::Reply, Reply>> Transport::receive(void* socket, uint64_t id,
                                                                const Deadline& deadline) {
  while (true) {
    if (!is_ready(socket, ZMQ_POLLIN, kSliceMs)) {
      if (!is_ready(socket, ZMQ_POLLOUT, 0)) return std::nullopt;
      check(deadline);
      continue;
    }
    const auto first = next_frame(socket);
    auto header = decode<wire::Reply>(bytes_of(first.get()));
    Reply reply{std::move(header.result.bytes), nullptr};
    for (zmq_msg_t* last = first.get(); zmq_msg_more(last); last = reply.frame.get())
      reply.frame = next_frame(socket);
    if (header.id == id)
      return std::pair(std::move(header), std::move(reply));  // others were given up
  }
}

void Transport::give_back(Socket socket) {
  const std::lock_guard lock(mutex_);
  if (!closed_) idle_.push_back(std::move(socket));
}

Transport::Socket Transport::open(int type) {
  Socket socket(zmq_socket(context_, type), zmq_close);
  if (const int error = errno; !socket) {
    require_descriptors();  // libzmq gives the same error for that limit as for its own
    if (error != EMFILE) throw std::system_error(error, std::generic_category(), "zmq_socket");
    throw Error(BRIDGE_CAPACITY_EXCEEDED, "this client is at its limit of " +
                                              std::to_string(kMostSockets) + " ZeroMQ sockets");
  }
  set(socket.get(), ZMQ_LINGER, 0);
  return socket;
}

Transport::Socket Transport::borrow(const Deadline& deadline) {
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    Socket socket = std::move(idle_.back());
    idle_.pop_back();
    return socket;
  }
  ++changes;
  for (int tries = 0; tries < kHandshakes; ++tries) {
    if (Socket socket = shake_hands(deadline)) return socket;
  }
  if (!endpoint.path.empty()) return {nullptr, zmq_close};
  throw Error(BRIDGE_NOT_AUTHORIZED,
              "the worker at " + endpoint.url + " refused this client_key and worker_key");
}

Transport::Socket Transport::shake_hands(const Deadline& deadline) {
  require_descriptors();
  std::string url;
  try {
    url = endpoint.probe();
  } catch (const Error&) {
    is_gone = true;
    throw;
  }
  Socket events = open(ZMQ_PAIR), socket = open(ZMQ_DEALER);
  void* const raw = socket.get();
  // With the first two, the socket is writable exactly while its first connection is up.
  set(raw, ZMQ_IMMEDIATE, 1);
  set(raw, ZMQ_RECONNECT_IVL, -1);
  set(raw, ZMQ_SNDHWM, 0);
  set(raw, ZMQ_HANDSHAKE_IVL, 0);
  set(raw, ZMQ_IPV6, 1);
  set(raw, ZMQ_TCP_KEEPALIVE, 1);
  set(raw, ZMQ_TCP_KEEPALIVE_IDLE, kKeepAliveIdleS);
  set(raw, ZMQ_TCP_KEEPALIVE_INTVL, kKeepAliveIdleS / kKeepAliveProbes);
  set(raw, ZMQ_TCP_KEEPALIVE_CNT, kKeepAliveProbes);
  if (char own[41]; !client_key_.empty()) {
    if (zmq_curve_public(own, client_key_.c_str())) throw bad_request("this libzmq has no CURVE");
    zmq_setsockopt(raw, ZMQ_CURVE_PUBLICKEY, own, 41);
    zmq_setsockopt(raw, ZMQ_CURVE_SECRETKEY, client_key_.c_str(), 41);
    zmq_setsockopt(raw, ZMQ_CURVE_SERVERKEY, worker_key_.c_str(), 41);
  }
  const std::string name = "inproc://" + std::to_string(++last_id_);
  zmq_socket_monitor(raw, name.c_str(),
                     ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CLOSED);
  zmq_connect(events.get(), name.c_str());
  uint16_t event = zmq_connect(raw, url.c_str()) == 0 ? 0 : ZMQ_EVENT_CLOSED;
  while (!event && !closed_ && deadline.left_s() > 0) {
    if (is_ready(events.get(), ZMQ_POLLIN, kSliceMs))
      std::memcpy(&event, zmq_msg_data(next_frame(events.get()).get()), sizeof event);
  }
  zmq_socket_monitor(raw, nullptr, 0);  // or ZeroMQ's thread would wait to tell it more
  check(deadline);
  if (event != ZMQ_EVENT_HANDSHAKE_SUCCEEDED) return {nullptr, zmq_close};
  is_ready(raw, ZMQ_POLLOUT, kSliceMs);
  set(raw, ZMQ_LINGER, 1000);  // lets a last `cancel` out
  return socket;
}

}  // namespace bridge::client
