// A process's steps on channels, calls and names. The worker takes the same ones for clients that
// are not attached. Thread-safe. Nothing waits but the `await` methods.
//
// Like Attachment's, they throw RingFull and Detached before they have changed anything.
#pragma once

#include "attachment.hpp"

namespace bridge {

// The text is the cause: "finished" or "deleted".
struct ChannelClosed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The text is the cause: "discarded", "dropped" or "died".
struct CallEnded : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A channel, and for a receiver its group: an index in the low 16 bits, under its generation.
struct Port {
  Ticket channel = 0;
  uint64_t group = 0;
};

enum class Claim { kLost, kShared, kOwn };

// Pinned, but not yet anyone's. Whoever claims it may write to it, so nobody may read it before.
struct Item {
  Ticket handle;
  Opened opened;
  Port port;        // none for a reply
  uint64_t cursor;  // as it was found
  uint64_t call;    // a request's or a reply's, or else zero
  bool is_failure;
  uint64_t started_ns;
  bool is_returned = false;    // it is a receipt, and `cursor` has only its number
  Claim claim = Claim::kLost;  // once it is won
};

class Post {
 public:
  explicit Post(std::shared_ptr<Attachment> attachment)
      : attachment_(std::move(attachment)), control_(attachment_->control_) {}

  // The handle was sealed as transient. False if the channel is full.
  bool send(Ticket channel, Ticket handle, uint64_t call);
  std::optional<Item> peek(Port port);

  // `answers` also claims a request's call, for that session, or with zero for this seat's own.
  // With a trace, the import is reported. Claiming an item again gives the same answer.
  Claim claim(Item& item, bool answers, uint64_t session, const Trace* trace);

  // Makes a new transient handle of the item's bytes its receipt. For the worker, before it claims.
  void keep(Ticket receipt, const Item& item);

  // Closes a transient handle unless it has been sent.
  void discard(Ticket handle);

  uint64_t open_call();  // zero if this board has no more
  std::optional<Item> peek_reply(uint64_t call, Ticket request);
  void hang_up(uint64_t call, Ticket request);  // closes whatever of the two is left

  // False if nobody waits for it any more. With kDropped there is no handle.
  bool answer(uint64_t call, uint64_t session, CallState state, Ticket handle);

  // Each returns when a new attempt is worthwhile, on a signal, or after that long.
  void await_room(Ticket channel, uint64_t timeout_ns);
  void await_item(Port port, uint64_t timeout_ns);
  void await_reply(uint64_t call, Ticket request, uint64_t timeout_ns);

  // The handle that a name has now, given the place of an earlier one. Zero if that is out of date.
  Ticket resolve(uint64_t place) const;

 private:
  Queue& open_queue(Ticket channel) const;
  void require_room() const;
  bool is_full(Ticket channel, uint64_t number);
  bool pass(Ticket channel, Queue::Group& group, uint64_t cursor, const char* reason);
  void retire(Ticket channel, uint64_t number, const char* reason);
  void close(Ticket handle, const char* reason);
  bool is_unshared(const Item& item) const;
  std::optional<Item> open(Ticket handle);
  uint64_t claimed(uint64_t call, uint64_t session) const;
  std::pair<Ticket, uint64_t> oldest_returned(Port port) const;  // and its number
  void ring(Bell& bell) { attachment_->ring(bell); }

  template <typename Ready>
  void await(Bell& bell, uint64_t timeout_ns, Ready ready);

  std::shared_ptr<Attachment> attachment_;
  const Control& control_;
  std::atomic<bool> spins_{false};
};

}  // namespace bridge
