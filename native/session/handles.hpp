// The steps on a handle: seal, open and close. Each is thread-safe, and only `await_ready` waits.
#pragma once

#include "session/events.hpp"
#include "session/region.hpp"

namespace bridge {

// Thrown before anything has changed.
struct NoSlots : std::runtime_error {
  explicit NoSlots(uint64_t needed) : std::runtime_error("too few slots"), count(needed) {}
  uint64_t count;
};

// One of the handle's blocks is on disk, or on its way there. Thrown before anything has changed.
struct Spilled : std::runtime_error {
  explicit Spilled(HandleId its) : std::runtime_error("the handle is on disk"), handle(its) {}
  HandleId handle;
};

// What an export's caller decides about its handle.
struct Lifetime {
  double ttl_s = -1;       // negative for none
  uint64_t producer = 0;   // the session that it counts as from; zero for this client's own
  bool transient = false;  // it is about to be sent or named, and ends with its producer if not
  uint32_t cache = 0;      // that it is to be an entry of, if its descriptor has a key
  bool yields = false;     // to any entry that the key has
};

struct Opened {
  std::vector<Buffer> buffers;
  Descriptor descriptor;
};

class Handles {
 public:
  explicit Handles(Attachment& attachment) : attachment_(attachment) {}

  // Makes the buffers a handle. A pending one is then made ready, or else closed.
  HandleId seal(const std::vector<Buffer>& buffers, const Descriptor& descriptor,
                const Lifetime& lifetime, const Trace& trace, Status status = Status::kOpen);
  HandleId next_handle(uint64_t slots);  // that `seal` gives, if no other thread seals first
  void make_ready(HandleId handle);

  // Pins all of a handle's buffers, read-only. Nothing if it is neither open nor pending.
  // Throws Spilled.
  std::optional<Opened> open(HandleId handle, bool as_item = false);
  // Waits a while for a handle to stop being pending. Gives kOpen, kPending or kClosed.
  // Nobody may read a DeviceBlock from `open` before this has given kOpen.
  Status await_ready(HandleId handle, uint64_t timeout_ns) const;
  // Reports the import of a handle that `open` gave. With `take` it also closes the handle, and
  // returns false if someone else closed it first.
  bool finish_import(HandleId handle, std::string_view layout, bool take, const Trace& trace);
  // Reports an import that closes nothing, such as a view's copy. Dropped if the ring is full.
  void report_import(HandleId handle, std::string_view layout, const Trace& trace);
  // Reports that a group has lost an item. Dropped if the ring is full, though it is still counted.
  void report_drop(HandleId handle, uint64_t group_key, const char* reason);
  // Whether nothing else holds the blocks of a closed item that only this client has received.
  bool take_over(const Opened& item);

  // Both are true for the one caller that closed it. The second is for a step that cannot be
  // retried, and works even while the ring is full.
  bool close(HandleId handle, Ending ending);
  bool close_regardless(HandleId handle, Ending ending);

  bool is_open(HandleId handle) const;  // or pending
  bool is_persisted(HandleId handle) const;

 private:
  // These need the attachments' mutex.
  bool set_closed(HandleId handle, Ending ending, std::string_view layout);
  void count_drops(HandleId handle, uint64_t place, Ending ending, std::string_view layout);

  Attachment& attachment_;
};

}  // namespace bridge
