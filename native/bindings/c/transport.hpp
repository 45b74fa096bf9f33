// Requests to a worker, from any thread, that never hang. Each borrows a socket from a pool, and is
// sent again if that loses its connection.
#pragma once

#include <zmq.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "encoding.hpp"
#include "endpoint.hpp"
#include "error.hpp"

namespace bridge::client {

class Deadline {
 public:
  explicit Deadline(double timeout_s);  // negative for none
  double left_s() const;

  // Repeats `attempt(wait_s)` in short slices until it gives something, or throws a time-out.
  template <typename Attempt>
  auto until(const std::string& what, Attempt attempt) const {
    while (true) {
      if (auto result = attempt(std::min(left_s(), kSliceS))) return result;
      if (left_s() <= 0) throw Error(BRIDGE_TIMED_OUT, "timed out waiting for " + what);
    }
  }

  static constexpr double kSliceS = 0.25;

 private:
  double end_s_;
};

using Piece = std::optional<std::string_view>;

struct Reply {
  std::string result;
  std::shared_ptr<zmq_msg_t> frame;
  std::string_view piece() const;
};

// Once a request has an id, sending it again is a retry.
class Transport {
 public:
  Transport(Endpoint endpoint, const bridge_settings& settings);
  ~Transport();

  // `wait_s` is how long the request may wait in the worker.
  template <typename Request>
  Reply exchange(Request& request, Piece piece = {}, double wait_s = 0) {
    const Deadline deadline(timeout_s_ + wait_s);
    send_owed(deadline);
    return until_answered(request, [&] { return encode(request); }, piece, deadline);
  }

  template <typename Request>
  auto ask(Request&& request, Piece piece = {}, double wait_s = 0) {
    return decode<typename std::decay_t<Request>::Result>(exchange(request, piece, wait_s).result);
  }

  // Nothing if its wait runs out.
  template <typename Request>
  std::optional<typename Request::Result> poll(Request request, double wait_s) {
    request.wait_s = wait_s;
    try {
      return ask(request, {}, wait_s);
    } catch (const Error& error) {
      if (error.status != BRIDGE_TIMED_OUT) throw;
      return std::nullopt;
    }
  }

  // For a request that lets go of something, and that does no harm if it comes twice. It waits only
  // briefly, and never fails. With no answer, it goes again before the next request.
  template <typename Request>
  void notify(const Request& request) noexcept {
    quietly([&] { send_or_owe(to_owe(request)); });
  }

  void renew_lease() noexcept;  // it waits only briefly

  // Has the worker undo a request. It does not wait.
  void abandon(const wire::Request& request) noexcept;

  void close();
  void check_open() const;
  void check(const Deadline& deadline) const;  // throws once the worker is overdue
  Deadline patience() const { return Deadline(timeout_s_); }
  bool is_inherited() const;  // by a forked child
  Error gone(const std::string& what) const;

  const Endpoint endpoint;
  wire::Request identity;  // in every request; these two are set before there is a second thread
  std::string arena = "unknown";
  std::atomic<uint64_t> changes{0};  // connections lost or made: either may hide a restart
  mutable std::atomic<bool> is_gone{false};

 private:
  using Socket = std::unique_ptr<void, int (*)(void*)>;
  Socket open(int type);
  Socket borrow(const Deadline& deadline);
  Socket shake_hands(const Deadline& deadline);
  using Encode = std::function<std::string()>;
  using Owed = std::shared_ptr<std::function<void(const Deadline&)>>;

  template <typename Request>
  Owed to_owe(const Request& request) {
    return std::make_shared<Owed::element_type>([this, request](const Deadline& deadline) {
      Request own = request;
      until_answered(own, [&] { return encode(own); }, {}, deadline);
    });
  }
  void send_or_owe(const Owed& owed);
  void send_owed(const Deadline& deadline);
  Reply until_answered(wire::Request& request, const Encode& encoded, Piece piece,
                       const Deadline& deadline);
  std::optional<std::pair<wire::Reply, Reply>> receive(void* socket, uint64_t id,
                                                       const Deadline& deadline);
  void identify(wire::Request& request);
  void cancel_on(void* socket, uint64_t id);
  void give_back(Socket socket);

  const double timeout_s_;
  const int pid_;
  std::string client_key_, worker_key_;
  void* context_;
  std::atomic<uint64_t> last_id_{0};
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::vector<Socket> idle_;
  std::vector<Owed> owed_;
};

}  // namespace bridge::client
