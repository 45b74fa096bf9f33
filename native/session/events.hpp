// Tells the worker what this client has done, through its event ring, and wakes the worker.
#pragma once

#include <stdexcept>

#include "table/event_ring.hpp"

namespace bridge {

class Attachment;

// Thrown before anything has changed. Any request to the worker empties the ring.
struct EventRingFull : std::runtime_error {
  EventRingFull() : std::runtime_error("the event ring is full") {}
};

// What telemetry is told about an operation.
struct Trace {
  uint64_t started_ns = 0;
  uint64_t correlation = 0;
  std::string reason;  // why it had to copy, or why the handle was closed
  bool is_marked = false;
  bool is_hit = false;  // it imports a built value, so its event may be dropped
};

// The methods that write need the attachments' mutex.
class EventWriter {
 public:
  explicit EventWriter(const Attachment& attachment) : attachment_(attachment) {}

  bool has_room() const;  // for a drop, and the two events that a step writes after it
  void require_room() const {
    if (!has_room()) throw EventRingFull();
  }
  void write(EventType type, Id id, const Trace& trace, std::string_view layout);
  // The same, except in the worker, which publishes its own transfers.
  void write_transfer(EventType type, HandleId handle, const Trace& trace, std::string_view layout);
  void write_release(BlockId block);  // never fails

  void signal(ClientArea::Signal signal) const;
  void wake_worker() const;  // even if it is only waiting for its next tick
  void notify(EventCount& count, Wake wake = Wake::kAll) const;
  void after_fork();

  // While `keeps_copies` is set, each thread keeps the events that it writes, with their arena's
  // id, for this process's own telemetry handlers.
  using Copies = std::vector<std::pair<uint64_t, ClientEvent>>;
  static inline std::atomic<bool> keeps_copies{false};
  static Copies take_copies();

 private:
  EventRing ring() const;
  void wake_worker_if_asleep() const;

  const Attachment& attachment_;
  bool has_rank_ = false;
};

}  // namespace bridge
