// A process's direct access to the arena and the table: claim, seal, open, close.
// The worker uses the same class on behalf of clients that are not attached.
//
// Every method is thread-safe. They share one process-wide mutex, which is never held across a
// wait or a call out, so finalizers and DLPack deleters may run at any point of the caller's code.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "control.hpp"
#include "region.hpp"
#include "ring.hpp"

namespace bridge {

// These two are thrown before anything has changed. After RingFull, any request empties the ring.
struct RingFull : std::runtime_error {
  RingFull() : std::runtime_error("the note ring is full") {}
};
struct Detached : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What the worker grants on the attach socket. The worker's own seat has no socket and reports no
// transfers, since it publishes them itself.
struct Seat {
  UniqueFd socket;
  uint32_t board = 0;
  uint64_t session = 0;
  std::string token;
};

struct Opened {
  Region region;
  Descriptor descriptor;
};

class Attachment : public std::enable_shared_from_this<Attachment> {
 public:
  // The caller keeps both descriptors. The seat's socket closes when the last Region has gone.
  static std::shared_ptr<Attachment> create(int control_fd, int arena_fd, Seat seat,
                                            std::string socket_path);
  static std::vector<std::shared_ptr<Attachment>> all();
  ~Attachment();

  uint64_t arena_id() const { return control_.geometry().arena_id; }
  const std::string& socket_path() const { return socket_path_; }
  const Seat& seat() const { return seat_; }

  // Throws Detached if the worker has gone. So do seal, open and close.
  void require_worker() const;

  // Takes over a loan, as writable memory. Nothing if the worker has revoked it.
  std::optional<Region> claim(Ticket block);

  // Pins the block that holds these bytes, if they lie in a kept mapping of this arena in this
  // process. The caller keeps them alive for as long as it keeps the result.
  std::optional<Region> locate(const std::byte* data, uint64_t size);

  // Makes `region` a handle, named by slots[0]. Uses slots_for(descriptor) lent slots.
  void seal(const std::vector<Ticket>& slots, const Region& region, const Descriptor& descriptor,
            double ttl_s, uint64_t producer, uint64_t started_ns);

  // Pins a handle's bytes, read-only. Nothing if the handle is not open.
  std::optional<Opened> open(Ticket handle);

  // Reports the import of a handle that `open` gave. With `take` it also closes the handle, and
  // returns false if someone else closed it first.
  bool finish_import(Ticket handle, std::string_view layout, bool take, uint64_t started_ns);

  // Reports that a view had to be copied. Dropped if the ring is full.
  void report_copy(Ticket handle, std::string_view layout, std::string_view reason,
                   uint64_t started_ns);

  // True for the one caller that closed it.
  bool close(Ticket handle, uint64_t started_ns);

  // Tells the worker that this client makes no more calls. Its pins stay.
  void leave();

  // Call just before fork(), on the forking thread. The child gets `seat` and a copy of the pins.
  // With no seat it shares this one's socket, and the parent keeps today's pins for good.
  void prepare_fork(std::optional<Seat> seat);

  // The same bytes through the writable kept mapping, or through a new copy-on-write mapping.
  static Region writable(const Region& region);
  static Region copy_on_write(const Region& region);

 private:
  friend class Pin;
  struct Held {
    Ticket block;
    uint64_t size;
    uint64_t count;
  };

  Attachment(int control_fd, int arena_fd, Seat seat, std::string socket_path);

  uint64_t offset_of(const std::byte* address) const;
  void release(uint64_t block_offset);

  // The rest need the mutex.
  bool mark(Ticket block);
  void unmark(Ticket block);
  void hold(Pin& pin, Ticket block);
  bool swap_to_closed(Ticket handle);
  bool has_room() const;
  void post(NoteType type, Ticket ticket, uint64_t started_ns, std::string_view layout = {},
            std::string_view reason = {});
  void signal(Board::Signal signal);
  void wake_worker();

  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  Control control_;
  UniqueFd arena_fd_;
  Mapping readable_;
  Mapping writable_;
  std::string socket_path_;
  Seat seat_;
  bool severed_ = false;  // a forked child with no board of its own
  bool left_ = false;
  std::map<uint64_t, Held> held_;  // by the block's offset; one entry for each bit on the board
  std::map<std::thread::id, std::optional<Seat>> heirs_;
};

// One count on a pinned block.
class Pin {
 public:
  explicit Pin(std::shared_ptr<Attachment> attachment) : attachment_(std::move(attachment)) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() {
    if (block_) attachment_->release(offset_);
  }

 private:
  friend class Attachment;
  std::shared_ptr<Attachment> attachment_;
  Ticket block_ = 0;
  uint64_t offset_ = 0;
};

}  // namespace bridge
