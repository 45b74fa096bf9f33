// A process's direct access to the arena and the table: claim, seal, open, close.
// The worker uses the same class on behalf of clients that are not attached.
//
// Every method is thread-safe. They share one process-wide mutex, which is never held across a
// wait or a call out, so finalizers and DLPack deleters may run at any point of the caller's code.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <variant>
#include <vector>

#include "control.hpp"
#include "region.hpp"
#include "ring.hpp"

namespace bridge {

// These three are thrown before anything has changed. After RingFull, any request empties the ring.
struct RingFull : std::runtime_error {
  RingFull() : std::runtime_error("the note ring is full") {}
};
struct NoSlots : std::runtime_error {
  NoSlots() : std::runtime_error("this client has too few slots") {}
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

class Attachment;

// Pinned bytes in one of the GPU segments. `gpu/memory.hpp` gives them an address.
struct DeviceBlock {
  std::shared_ptr<Pin> pin;
  uint64_t start;  // an offset, as in the table
  uint64_t size;

  const std::shared_ptr<Attachment>& attachment() const;
};

struct Opened {
  std::variant<Region, DeviceBlock> bytes;
  Descriptor descriptor;
  uint32_t holder;  // as in its slot
};

// What telemetry is told about a call.
struct Trace {
  uint64_t started_ns = 0;
  uint64_t correlation = 0;
  std::string reason;  // why it had to copy, or why the handle was closed
};

struct Sealing {
  std::string_view layout, details;
  double ttl_s;
  uint64_t producer;  // zero for this seat's own session
  Trace trace;
  bool transient = false;  // it is about to be sent or named, and ends with its producer if not
};

class Attachment : public std::enable_shared_from_this<Attachment> {
 public:
  // The caller keeps both descriptors. The seat's socket closes when the last Region has gone.
  static std::shared_ptr<Attachment> create(int control_fd, int arena_fd, Seat seat,
                                            std::string socket_path);
  static std::vector<std::shared_ptr<Attachment>> all();
  ~Attachment();

  uint64_t arena_id() const { return control_.geometry().arena_id; }
  int arena_fd() const { return arena_fd_.get(); }
  const std::string& socket_path() const { return socket_path_; }
  const Seat& seat() const { return seat_; }

  // Throws Detached if the worker has gone. So do seal, open and close.
  void require_worker() const;

  // Takes over a loan, as writable memory. Nothing if the worker has revoked it.
  // `staging` says that it is for an export's copy, not for an array.
  std::optional<Region> claim(Ticket block, uint64_t size, bool staging);
  std::optional<DeviceBlock> claim_on_device(Ticket block, uint64_t size, bool staging);

  // The same with no request: a recent block of this client's that nothing holds any more, or else
  // one from its shelves. Nothing if there is neither.
  using SegmentList = std::vector<uint32_t>;
  std::optional<Region> borrow(uint64_t size, bool staging);
  std::optional<DeviceBlock> renew_on_device(uint64_t size, uint64_t block_size, bool staging,
                                             const SegmentList& segments);

  // Slots come from this client's shelf, or else by request.
  void add_slots(const std::vector<Ticket>& slots);
  bool can_seal(uint64_t descriptor_bytes);

  // Pins the block that holds these bytes, if they lie in a kept mapping of this arena in this
  // process. The caller keeps them alive for as long as it keeps the result.
  std::optional<Region> locate(const std::byte* data, uint64_t size);
  std::optional<DeviceBlock> locate_on_device(uint64_t start, uint64_t size);

  // Makes the bytes a handle. A pending one is then made ready, or else abandoned, which closes it.
  // `abandon` returns false, and has done nothing, while the ring is full.
  Ticket seal(const Region& region, const Sealing& sealing);
  Ticket seal(const DeviceBlock& block, const Sealing& sealing, State state);
  void make_ready(Ticket handle);
  bool abandon(Ticket handle);

  // Pins a handle's bytes, read-only. Nothing if the handle is neither open nor pending.
  std::optional<Opened> open(Ticket handle) { return open(handle, false); }

  // Waits a while for a handle to stop being pending. Gives kOpen, kPending or kClosed.
  // Nobody may read a DeviceBlock from `open` before this has given kOpen.
  State await_ready(Ticket handle, uint64_t timeout_ns) const;

  // Reports the import of a handle that `open` gave. With `take` it also closes the handle, and
  // returns false if someone else closed it first.
  bool finish_import(Ticket handle, std::string_view layout, bool take, const Trace& trace);

  // Reports an import that closes nothing, such as a view's copy. Dropped if the ring is full.
  void report_import(Ticket handle, std::string_view layout, const Trace& trace);

  // True for the one caller that closed it.
  bool close(Ticket handle, uint64_t started_ns);

  // While the tap is on, each thread keeps a copy of the notes that it writes, with their arenas.
  using Tapped = std::vector<std::pair<uint64_t, Note>>;
  static inline std::atomic<bool> tap{false};
  static Tapped take_tapped();

  bool marks_wanted() const { return control_.marks_wanted().load(std::memory_order_relaxed); }

  // Shows the worker that this client has opened a GPU segment, or closed it again.
  void count_mapping(uint32_t segment, bool opened);
  bool wants_mapping(uint32_t segment) const;

  // Tells the worker that this client makes no more calls. Its pins stay.
  void leave();

  // Call just before fork(), on the forking thread. The child gets `seat` and a copy of the pins
  // on host memory; a GPU is unusable there.
  void prepare_fork(Seat seat);

  // Any other child is severed: its calls throw Detached until it takes a seat. It may do that, and
  // its views stay valid meanwhile, only where `children_keep_views` was set.
  static inline std::atomic<bool> children_keep_views{false};
  bool is_severed() const { return severed_; }
  void take_seat(Seat seat);

  // The same bytes through the writable kept mapping, or through a new Mapping, their `owner`.
  static Region writable(const Region& region);
  static Region remap(const Region& region, Access access);

 private:
  friend class Pin;
  friend class Post;
  struct Held {
    Ticket block;
    uint64_t size;
    uint64_t count;
    bool unsealed = false;  // it is this client's loan, and has had no handle yet
    bool owned = false;     // this client received it with no other holder, and has not sealed it
  };
  struct Loan {
    Ticket block, handle;
    uint64_t offset, size;
  };
  using Lock = std::lock_guard<std::mutex>;
  static std::mutex& mutex();
  static std::vector<Attachment*>& registered();  // under the mutex

  Attachment(int control_fd, int arena_fd, Seat seat, std::string socket_path);

  bool has_room() const;
  void ring_bell();  // wakes the worker even if it is only waiting for its next tick
  void ring(Bell& bell);
  uint64_t offset_of(const std::byte* address) const;
  Ticket seal(const Pin* pin, uint64_t start, uint64_t span, const Sealing& sealing, State state);
  bool close(Ticket handle, const Trace& trace);
  void release(const Pin& pin);
  std::optional<Opened> open(Ticket handle, bool as_item);
  bool close_regardless(Ticket handle, const char* reason);  // even if the ring is full

  // Whether nothing else holds the block of a closed item that only this client has received.
  bool take_over(const Opened& item);

  // The rest need the mutex.
  bool claim_into(Pin& pin, Ticket block, uint64_t size, bool staging);
  bool renew(Pin& pin, uint64_t size, bool staging, const SegmentList& segments);
  void begin_loan(Pin& pin, Ticket block);
  void note_sealed(const Pin& pin, Ticket handle);
  Ticket take_from(Shelf& shelf);
  bool gather_slots(uint64_t count);
  bool mark(Ticket block);
  void unmark(Ticket block);
  void hold(Pin& pin, Ticket block);
  bool hold_as_in(const Attachment& holder, Pin& pin, uint64_t start, uint64_t size);
  bool swap_to_closed(Ticket handle);
  void post(NoteType type, Ticket ticket, const Trace& trace, std::string_view layout);
  void write_note(NoteType type, Ticket ticket, const Trace& trace, std::string_view layout);
  void signal(Board::Signal signal);
  void signal_left();
  void wake_worker();  // if it is asleep

  bool pins_host_memory() const;
  bool keeps_pins_for_child() const;
  void copy_pins_to(uint32_t board);
  void sit_in(Seat seat);

  static void forget_thread_id();
  static void before_fork();
  static void after_fork_in_parent();
  static void after_fork_in_child();

  Control control_;
  UniqueFd arena_fd_;
  Mapping readable_;
  Mapping writable_;
  std::string socket_path_;
  Seat seat_;
  std::atomic<bool> severed_{false};  // a forked child with no board of its own
  UniqueFd from_child_, to_parent_;   // see `fork.cpp`
  bool left_ = false;
  bool ranked_ = false;
  uint32_t forks_ = 0;             // between the process that attached and this one
  std::map<uint64_t, Held> held_;  // by the block's offset; one entry for each bit on the board
  std::map<uint32_t, uint32_t> mappings_;  // by segment
  std::vector<Loan> recent_;               // oldest first
  std::vector<Ticket> slots_;
  std::map<std::thread::id, Seat> heirs_;
};

// One count on a pinned block.
class Pin {
 public:
  explicit Pin(std::shared_ptr<Attachment> attachment) : attachment_(std::move(attachment)) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() {
    if (block_) attachment_->release(*this);
  }

  bool is_cold() const { return cold_; }  // it is a new loan, and lacks pages

 private:
  friend class Attachment;
  friend struct DeviceBlock;
  std::shared_ptr<Attachment> attachment_;
  Ticket block_ = 0;
  uint64_t offset_ = 0;
  uint64_t size_ = 0;
  uint32_t forks_ = 0;
  bool cold_ = false;
  mutable bool lingers_ = false;
};

inline const std::shared_ptr<Attachment>& DeviceBlock::attachment() const {
  return pin->attachment_;
}

}  // namespace bridge
