// The table segment: the one copy of the handle table, shared by the worker and its clients.
//
//   header | slots | blocks | names | channels | caches | an area for each client
//
// A handle lists one or more buffers, each a range of a block. It never refers to another handle.
//
// Nothing here is a lock or a reference count. Every change is one store or one compare-and-swap of
// a state, so a process killed at any instruction leaves nothing half done.
//
//   slot   Free -> Lent    worker: hands a client the right to seal it
//          Lent -> Open    client: seal, after writing the body
//          Lent -> Pending client: seal, while a GPU stream has yet to write the data
//          Pending -> Open that client, once the stream has
//          Open or Pending -> Closed  anyone: close
//          any  -> Free    worker; a lent slot only once its client can no longer write to it
//   block  Free -> Lent    worker: loan
//          Lent -> Open    client: claim, after pinning it
//          Lent -> Free    worker: revoke
//          Open -> Open    its borrower: renew, once it has no handle and no pin
//          Open -> Lent    worker: hand over a block that it has filled
//          Open -> Free    worker: reclaim, once it has no handle and no pin
//
// The worker may move an open block's bytes to disk. It marks the block away, and goes on only if
// it then finds no pin. An importer pins it, and goes on only if it then finds no such mark.
//
// Lending and renewing raise the state's generation, so a stale id never matches.
// `tests/model` checks these steps on a weak memory model; change the two together.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "os/os.hpp"
#include "table/endings.hpp"
#include "table/queue.hpp"

namespace bridge {

static_assert(Atomic::is_always_lock_free, "words are shared between processes");

// Names one use of a slot, a block or a channel: index (24 bits), generation (40 bits).
// Zero is never an id.
using Id = uint64_t;
using SlotId = Id;
using HandleId = Id;  // of a sealed slot
using BlockId = Id;
using ChannelId = Id;
constexpr int kGenerationBits = 40;
constexpr uint64_t kGenerationMask = (uint64_t{1} << kGenerationBits) - 1;
constexpr uint32_t index_of(Id id) { return static_cast<uint32_t>(id >> kGenerationBits); }
constexpr Id make_id(uint32_t index, uint64_t generation) {
  return uint64_t{index} << kGenerationBits | (generation & kGenerationMask);
}

enum class Status : uint8_t { kFree, kLent, kOpen, kClosed, kPending };

// A state holds a status (8 bits), the area it is lent to (16 bits) and a generation (40 bits).
constexpr uint64_t make_state(Id id, Status status, uint32_t area = 0) {
  return uint64_t{static_cast<uint8_t>(status)} << 56 | uint64_t{area} << kGenerationBits |
         (id & kGenerationMask);
}
constexpr Status status_of(uint64_t state) { return static_cast<Status>(state >> 56); }

constexpr bool is_live(uint64_t state, HandleId handle) {
  return state == make_state(handle, Status::kOpen) ||
         state == make_state(handle, Status::kPending);
}

// In place of an area, a closed state says why the handle was closed, and whether by the worker.
constexpr uint64_t closed_state(HandleId handle, Ending ending, bool by_worker) {
  return make_state(handle, Status::kClosed, static_cast<uint32_t>(ending) << 1 | by_worker);
}
constexpr Ending ending_in(uint64_t closed) {
  return static_cast<Ending>(closed >> (kGenerationBits + 1) & 0x7f);
}

constexpr Id next_id(uint32_t index, uint64_t state) {
  const uint64_t generation = (state + 1) & kGenerationMask;
  return make_id(index, generation ? generation : 1);
}

constexpr uint64_t kBlockAlignment = 64;
constexpr uint64_t kPageAlignedFrom = 64 << 10;  // a block of this size starts at a page boundary
constexpr uint64_t block_bytes(uint64_t size) {
  return size ? (size + kBlockAlignment - 1) & -kBlockAlignment : kBlockAlignment;
}

// The exponent of the power of two that a block fits. Small blocks are all of one class.
constexpr int size_class(uint64_t bytes) {
  return bytes <= 1024 ? 10 : 64 - __builtin_clzll(bytes - 1);
}

// The host arena and the worker's GPU allocations are segments of one range of offsets. The host
// arena is segment 0.
constexpr int kSegmentBits = 46;
constexpr uint32_t kSegments = 1024;
constexpr uint32_t segment_of(uint64_t offset) {
  return static_cast<uint32_t>(offset >> kSegmentBits);
}
constexpr uint64_t segment_start(uint32_t segment) { return uint64_t{segment} << kSegmentBits; }

// One bit for each segment.
struct SegmentSet {
  Atomic words[kSegments / 64];

  bool has(uint32_t segment) const { return words[segment / 64].load() >> segment % 64 & 1; }
  void set(uint32_t segment, bool value) {
    const uint64_t bit = uint64_t{1} << segment % 64;
    value ? words[segment / 64].fetch_or(bit) : words[segment / 64].fetch_and(~bit);
  }
};

// One of a handle's buffers: the bytes of a block that a reader may touch.
struct BufferEntry {
  BlockId block;
  uint64_t offset : 48;  // from the start of the block, so it holds wherever the block is
  uint64_t holder : 16;  // one more than its producer's area, if that may still have a view of it
  uint64_t size;

  bool fits(uint64_t block_size) const {
    return offset <= block_size && size <= block_size - offset;
  }
};
static_assert(sizeof(BufferEntry) == 24);

// A handle's content is its buffer entries, then the texts of its descriptor. What is too long for
// one slot continues in the `text` of further lent slots, chained by `next`. Those stay Lent and
// are freed with their handle.
struct SlotBody {
  SlotId next;
  uint64_t producer;  // the session that exported it
  double ttl_s;       // negative for none
  uint64_t buffers : 11, layout_bytes : 13, details_bytes : 27, key_bytes : 13;
  char text[192];
};

// The body is stored as atomic words because a reader may race with the slot's next handle.
// Such a reader finds out by re-reading `state`.
struct Slot {
  Atomic state;
  Atomic body[sizeof(SlotBody) / 8];
  Atomic place, call;  // see `queue.hpp`
  Atomic due;          // the worker's deadline for it, as a double that is negative for an orphan

  uint64_t request_call() const {
    const uint64_t found = call.load();
    return kind_of(found) == Placed::kReply ? found : 0;
  }
  SlotBody load() const;
  void store(const SlotBody& value);
};
static_assert(sizeof(Slot) == 256);

struct Block {
  enum Flag : uint64_t {
    kCold = 1,     // as lent, it lacks pages
    kSized = 2,    // its claimer has set `size`
    kStaging = 4,  // an export is copying into it
    kUsed = 8,     // it has been imported since the worker last cleared this
    kClean = 16,   // it was read from its copy on disk, and has not been writable to anyone since
  };
  Atomic state;
  Atomic offset;
  Atomic size;
  Atomic flags;
  Atomic importers;  // a bit for each area that has opened it since it was lent, modulo 64
  Atomic file, position, checksum;  // of its copy on disk, for the next worker

  // In an open state. A spilled block is away too, and has no `offset` any more.
  static constexpr uint64_t kAway = uint64_t{4} << kGenerationBits, kSpilled = 2 * kAway;

  // For whoever pins it, before making a hold that its borrower could not know of: a second handle,
  // or a pin that comes from another pin. These are bits that an open state does not otherwise use.
  // An `aliased` hold is one that the receiver of an item on this block could not know of either.
  static constexpr uint64_t kUnrenewable = uint64_t{1} << kGenerationBits,
                            kAliased = 2 * kUnrenewable;
  void forbid_renewal(bool aliased = true) {
    const uint64_t bits = kUnrenewable | aliased * kAliased;
    if ((state.load() & bits) != bits) state.fetch_or(bits);
  }

  // The same for one who has no pin yet, and so may be too late. It must not mark a later loan,
  // whose state has its area in those bits.
  void forbid_renewal_of(BlockId loan) {
    constexpr uint64_t bits = kUnrenewable | kAliased;
    if ((state.load() & bits) != bits) mark(loan, bits);
  }

  // False unless it is still open as that loan.
  bool mark(BlockId loan, uint64_t bits) {
    for (uint64_t seen = state.load(); is_open_as(seen, loan);) {
      if (state.compare_exchange_weak(seen, seen | bits)) return true;
    }
    return false;
  }
  static constexpr bool is_open_as(uint64_t seen, BlockId loan) {
    return (seen & ~(kUnrenewable | kAliased | kAway | kSpilled)) ==
           make_state(loan, Status::kOpen);
  }
};
static_assert(sizeof(Block) == 64);

// Only the worker writes it.
struct NameEntry {
  Atomic handle;
  Atomic persisted;  // the handle that `file` has, which a client must ask the worker to close
  Atomic file;
};

struct CacheCounts {
  Atomic hits, misses, evictions;
  Atomic has_versions;  // the worker sets it before the first that is not an entry
};

// Slots or blocks that are lent in advance. The worker adds, and either side may take.
struct FreeList {
  static constexpr uint32_t kSize = 1024;
  alignas(64) Atomic put;
  Atomic low;  // the client wakes the worker as it gets down to this many
  Atomic taken;
  Atomic ids[kSize];

  uint64_t count() const { return put.load() - taken.load(); }
  void add(Id id) {
    ids[put.load() % kSize].store(id, std::memory_order_relaxed);
    put.store(put.load() + 1);
  }

  // Zero if it is empty. Also tells whether that has just brought it down to `low`.
  std::pair<Id, bool> take() {
    for (uint64_t next = taken.load(), end; next != (end = put.load());) {
      const Id id = ids[next % kSize].load(std::memory_order_relaxed);
      if (taken.compare_exchange_weak(next, next + 1)) return {id, end - next - 1 == low.load()};
    }
    return {};
  }
};

// The head of a client's area. Only that client and the worker touch it.
struct ClientArea {
  enum Signal : uint64_t {
    kRescan = 1,           // a release went unreported because the ring was crowded
    kUnreportedClose = 2,  // a close did
    kLeft = 4,             // the client has disconnected, though it may still hold views
  };
  alignas(64) Atomic written;  // ring position, moved by the client
  Atomic signals;
  Atomic closing;     // the handle that it last set out to close, in case its event never comes
  Atomic left;        // stays set, unlike the signal
  Atomic process;     // once it has left: the key of its process, which may live on
  Atomic lingering;   // exports that have sealed their staging block, and have yet to unpin it
  Atomic pid;         // set by a forked child, whose socket was opened by its parent
  Atomic rank;        // one more than its `process_rank`, from its first event on
  SegmentSet mapped;  // the GPU segments that it has open
  alignas(64) Atomic read;  // ring position, moved by the worker

  static constexpr uint32_t kFreeLists = 8;
  alignas(64) Atomic free_list_bytes[kFreeLists];  // the size of each one's blocks, or zero
  FreeList slots;
  FreeList blocks[kFreeLists];

  EventCount bell;  // for the thread that turns a wake-up into a readable descriptor
  EventCount replies;
  Atomic calls[kCallsEach];  // any client may claim and answer these
};

struct Geometry {
  uint64_t arena_id;
  uint64_t entries;  // slots, and as many blocks
  uint64_t areas;
};

// What a handle says about its data. The table does not interpret the texts.
struct Descriptor {
  std::string layout;   // short, and repeated in telemetry
  std::string details;  // the owner, the metadata and whatever else may be long
  std::string key{};    // of the entry of a cache

  uint64_t size() const { return layout.size() + details.size() + key.size(); }
};

struct SlotContent {
  uint64_t producer;
  double ttl_s;
  std::vector<BufferEntry> buffers;
  Descriptor descriptor;
  std::vector<Id> extensions;
};

constexpr uint32_t kServiceStopped = 0x40000000;
constexpr uint64_t kRingBytes = 256 << 10;
constexpr uint64_t kMaxLayoutBytes = 4096;

uint64_t layout_hash();  // of the code that reads and writes the table

struct OtherBuild : std::invalid_argument {
  OtherBuild() : std::invalid_argument("the worker is of another build of Bridge") {}
};

// One process's mapping of the segment. Safe to use from any thread.
class Table {
 public:
  static UniqueFd create(const Geometry& geometry);

  // Throws OtherBuild if the segment has another layout.
  explicit Table(int fd);

  const Geometry& geometry() const { return geometry_; }
  bool in_range(Id id) const { return index_of(id) < geometry_.entries; }

  // Non-zero while the worker wants a byte on an attach socket for the next event.
  Atomic& asleep() const;
  std::atomic<uint32_t>& liveness() const;  // see `store/liveness_futex.hpp`
  Atomic& marks_wanted() const;             // non-zero while a subscriber listens to marks
  Atomic& room_wanted() const;  // non-zero while an export waits, so that nobody renews a block
  Atomic& areas_used() const;   // one more than the highest ever opened
  Atomic& slots_used() const;   // and so for these
  Atomic& blocks_used() const;
  Atomic& queues_used() const;
  Atomic& levels_used() const;      // of the caches' index
  Atomic& last_generation() const;  // the highest of any slot or block that has been freed
  SegmentSet& unwanted() const;     // the GPU segments that the worker would like to free
  Slot& slot(Id id) const { return slots_[index_of(id)]; }
  Block& block(Id id) const { return blocks_[index_of(id)]; }
  ClientArea& area(uint32_t index) const;
  std::byte* ring(uint32_t area) const;
  Atomic& pins(uint32_t area, uint32_t block_index) const;  // the word with that block's bit
  static uint64_t pin_bit(uint32_t block_index) { return uint64_t{1} << block_index % 64; }

  Queue& queue(ChannelId channel) const { return queues_[index_of(channel) % kQueues]; }
  NameEntry& name(uint64_t place) const { return names_[where_of(place) % kNames]; }
  Atomic& call(uint64_t id) const { return caller(id).calls[where_of(id) % kCallsEach]; }
  EventCount& replies(uint64_t id) const { return caller(id).replies; }

  // A number that rises once the worker has given back any page of that range of the arena, and
  // before it lends that page again. It may rise for other pages too.
  uint64_t page_releases(uint64_t offset, uint64_t size) const;
  void count_page_release(uint64_t offset, uint64_t size) const;

  // The worker raises a name's bucket whenever it gives that name to a handle.
  Atomic& name_bucket(uint64_t hash) const;
  EventCount& namings() const;

  // Wakes whoever listens. True if that includes the worker, which must be woken by its socket.
  bool notify(EventCount& count, Wake wake = Wake::kAll) const;

  CacheCounts& cache(uint32_t index) const { return caches_[index % kCaches]; }
  Atomic* cache_cells() const { return reinterpret_cast<Atomic*>(caches_ + kCaches); }

  RecentEndings& endings() const;
  Ending ending_of(HandleId handle) const;  // of one that is not open

  // The open handle in that slot, if it has that place. Otherwise zero.
  Id find(uint32_t index, uint64_t place) const;
  Id queued(ChannelId channel, uint64_t number) const;

  // Gives a transient handle a place, and unless it is zero a call. False if the handle has closed.
  bool place(HandleId handle, uint64_t place, uint64_t call) const;

  // The time at which an entry of a cache, or a named handle, was last used.
  void touch(HandleId handle, bool is_hit = false) const;
  uint64_t hits(HandleId handle) const { return hits_in(slot(handle).call.load()); }
  uint64_t last_use(HandleId handle) const {
    const uint64_t note = slot(handle).call.load();
    return kind_of(note) == Placed::kNot ? 0 : note & kTimeMask;
  }

  // Whether any area but that one pins the block through an import.
  bool is_imported(uint32_t block_index, uint32_t except_area) const;

  uint64_t offset_of(const void* entry) const {
    return static_cast<uint64_t>(static_cast<const std::byte*>(entry) - mapping_.data());
  }
  uint64_t area_offset(uint32_t index) const { return areas_offset_ + index * area_bytes_; }
  uint64_t area_bytes() const { return area_bytes_; }

  // Follows a slot's chain. Meaningful only if the slot's state is the same before and after.
  std::optional<SlotContent> read(HandleId handle, bool with_text = true) const;

  // Fills as many slots as `slots_for` says. Their states are the caller's to change.
  void write(const SlotId* slots, uint64_t producer, double ttl_s, const BufferEntry* buffers,
             size_t count, const Descriptor& descriptor) const;

 private:
  ClientArea& caller(uint64_t id) const {
    return area(static_cast<uint32_t>(where_of(id) / kCallsEach % geometry_.areas));
  }

  Mapping mapping_;
  Geometry geometry_;
  Slot* slots_;
  Block* blocks_;
  NameEntry* names_;
  Queue* queues_;
  CacheCounts* caches_;
  uint64_t areas_offset_;
  uint64_t area_bytes_;
};

// How many slots a handle takes.
constexpr uint64_t slots_for(uint64_t buffers, uint64_t descriptor_bytes) {
  return (buffers * sizeof(BufferEntry) + descriptor_bytes - 1) / sizeof(SlotBody::text) + 1;
}

}  // namespace bridge
