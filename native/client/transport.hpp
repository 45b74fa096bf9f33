// Requests to a worker, from any thread, that never hang. Each borrows a socket from a pool, and is
// sent again if that loses its connection.
#pragma once

#include <zmq.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "endpoint.hpp"
#include "error.hpp"
#include "msgpack.hpp"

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

struct Request {
  Request(const char* op, Fields more = {}) : fields(std::move(more.text("op", op))) {}
  Fields fields;
  uint64_t id = 0;  // once it has one, sending it is a retry
};

struct Reply {
  std::string header;
  std::shared_ptr<zmq_msg_t> frame;

  Packed operator[](std::string_view key) const { return Packed(header)["result"][key]; }
  std::string_view piece() const;
};

class Transport {
 public:
  Transport(Endpoint endpoint, const bridge_settings& settings);
  ~Transport();

  // `wait_s` is how long the request may wait in the worker.
  Reply call(Request& request, std::optional<std::string_view> piece = {}, double wait_s = 0);
  Reply call(Request&& request) { return call(request); }

  // Nothing if its wait runs out.
  std::optional<Reply> poll(Request request, double wait_s);

  // For a request that lets go of something. It waits only briefly, and never fails.
  void notify(Request request) noexcept;

  // Has the worker undo a request. It does not wait, and says so again before the next request.
  void abandon(const Request& request) noexcept;

  void close();
  void check_open() const;
  void check(const Deadline& deadline) const;  // throws once the worker is overdue
  Deadline patience() const { return Deadline(timeout_s_); }
  bool is_inherited() const;  // by a forked child
  Error gone(const std::string& what) const;

  const Endpoint endpoint;
  Fields identity;  // in every request; these two are set before there is a second thread
  std::string arena = "unknown";
  std::atomic<uint64_t> changes{0};  // connections lost or made: either may hide a restart
  mutable std::atomic<bool> is_gone{false};

 private:
  using Socket = std::unique_ptr<void, int (*)(void*)>;
  Socket open(int type);
  Socket borrow(const Deadline& deadline);
  Socket shake_hands(const Deadline& deadline);
  Reply exchange(Request& request, std::optional<std::string_view> piece, const Deadline& deadline);
  void cancel_abandoned(const Deadline& deadline);
  std::optional<Reply> receive(void* socket, uint64_t id, const Deadline& deadline);
  void give_back(Socket socket);
  std::string encode(const Request& request, bool is_retry) const;

  const double timeout_s_;
  const int pid_;
  std::string client_key_, worker_key_;
  void* context_;
  std::atomic<uint64_t> last_id_{0};
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  std::vector<Socket> idle_;
  std::vector<uint64_t> abandoned_;
};

}  // namespace bridge::client
