// A client's end of a channel, and of a call: in the table if it is attached, or else by requests.
#pragma once

#include "connection.hpp"

namespace bridge::client {

class Channel {
 public:
  Channel(std::shared_ptr<Connection> connection, const std::string& name,
          const bridge_channel_options& options);
  ~Channel();

  // Makes a request about this channel. Nothing if its wait runs out.
  std::optional<Reply> ask(const char* op, const Fields& more = {}, double wait_s = 0);

  // Gives the request's call, or zero.
  uint64_t send(Ticket handle, bool as_request, const Deadline& deadline);
  Received receive(bool serve, int flags, const Deadline& deadline);

  const std::shared_ptr<Connection> connection;

 private:
  void open();
  template <typename Step>
  auto as_member(Step step);
  std::optional<uint64_t> try_send(Ticket handle, bool as_request, double wait_s);
  Received try_receive(bool serve, int flags, double wait_s);
  Received receive_by_request(bool serve, double wait_s);

  const std::string name_;
  const bool is_grouped_;
  Fields options_;
  std::atomic<uint64_t> member_, queue_, group_;
  std::mutex mutex_;
  std::vector<Received> unconfirmed_;  // copies whose release got no answer, for the next receive
};

// An export that is yet to be sent, or a request that is yet to be answered.
class Message {
 public:
  Message(std::shared_ptr<Connection> connection, const bridge_value& value,
          const Deadline& deadline);
  ~Message();

  void send(Channel& channel, bool as_request, const Deadline& deadline);
  void answer(uint64_t call);
  std::unique_ptr<View> await(int flags, const Deadline& deadline);

 private:
  Received try_await(int flags, double wait_s);

  const std::shared_ptr<Connection> connection_;
  const Ticket handle_;
  bool is_sent_ = false;
  uint64_t call_ = 0;
};

// A request that this client must answer. An item that is no request has the call zero.
class Call {
 public:
  Call(std::shared_ptr<Connection> connection, uint64_t call)
      : connection_(std::move(connection)), call_(call) {}
  ~Call();

  void reply(const bridge_value& value, const Deadline& deadline);
  void fail(std::string text);

 private:
  bool is_awaited() const;

  const std::shared_ptr<Connection> connection_;
  const uint64_t call_;
  bool is_answered_ = false;
};

}  // namespace bridge::client
