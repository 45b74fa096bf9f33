// A process's steps on channels, calls and names. The worker takes the same ones for clients that
// are not attached. Thread-safe. Nothing waits but the `await` methods.
//
// They throw EventRingFull and Detached before they have changed anything.
#pragma once

#include "session/handles.hpp"

namespace bridge {

// The text is the cause: "finished" or "deleted".
struct ChannelClosed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The text is the cause: "discarded", "dropped" or "died".
struct CallEnded : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TooManyCalls : std::runtime_error {
  TooManyCalls()
      : std::runtime_error("a client may await " + std::to_string(kCallsEach) + " replies") {}
};

// A channel, and for a receiver its group: an index in the low 16 bits, under its generation.
struct Port {
  ChannelId channel = 0;
  uint64_t group = 0;
};

enum class Claim { kLost, kShared, kOwn };

// Pinned, but not yet anyone's. Whoever claims it may write to it, so nobody may read it before.
struct Item {
  HandleId handle;
  Opened opened;
  Port port;        // none for a reply
  uint64_t cursor;  // as it was found
  uint64_t call;    // a request's or a reply's, or else zero
  bool is_failure;
  uint64_t started_ns;
  bool is_returned = false;    // it is a receipt, and `cursor` has only its number
  Claim claim = Claim::kLost;  // once it is won
};

class ChannelOps {
 public:
  explicit ChannelOps(Attachment& attachment);

  // The handle was sealed as transient. False if the channel is full.
  bool send(ChannelId channel, HandleId handle, uint64_t call);
  std::optional<Item> peek(Port port);

  // `answers` also claims a request's call, for that session, or with zero for this client's own.
  // With a trace, the import is reported. Claiming an item again gives the same answer.
  Claim claim(Item& item, bool answers, uint64_t session, const Trace* trace);

  // Makes a new transient handle of the item's bytes its receipt. For the worker, before it claims.
  void keep(HandleId receipt, const Item& item);

  // Closes a transient handle unless it has been sent.
  void discard(HandleId handle);

  uint64_t open_call();  // throws TooManyCalls
  std::optional<Item> peek_reply(uint64_t call, HandleId request);
  void hang_up(uint64_t call, HandleId request);  // closes whatever of the two is left

  // False if nobody waits for it any more. With kDropped there is no handle.
  bool answer(uint64_t call, uint64_t session, CallState status, HandleId handle);

  // Each returns when a new attempt is worthwhile, on a signal, or after that long.
  void await_room(ChannelId channel, uint64_t timeout_ns);
  void await_item(Port port, uint64_t timeout_ns);
  void await_reply(uint64_t call, HandleId request, uint64_t timeout_ns);

  // The handle that a name has now, given the place of an earlier one. Zero if that is out of date.
  Id resolve(uint64_t place) const;

 private:
  Queue& open_queue(ChannelId channel) const;
  void require_room() const;
  bool is_full(ChannelId channel, uint64_t number);
  bool pass(ChannelId channel, Queue::Group& group, uint64_t cursor, const char* reason);
  void retire(ChannelId channel, uint64_t number, const char* reason);
  void close(HandleId handle, const char* reason);
  bool is_unshared(const Item& item) const;
  std::optional<Item> open(HandleId handle);
  uint64_t claimed(uint64_t call, uint64_t session) const;
  std::pair<Id, uint64_t> oldest_returned(Port port) const;  // and its number

  template <typename Ready>
  void await(EventCount& count, uint64_t timeout_ns, Ready ready);

  Attachment& attachment_;
  const Table& table_;
  std::atomic<bool> spins_{false};
};

}  // namespace bridge
