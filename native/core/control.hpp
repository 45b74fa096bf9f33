// The control segment: the one copy of the handle table, shared by the worker and its clients.
//
//   header | slots | blocks | names | channels | a board for each client (shelves, ring, pins)
//
// Nothing here is a lock or a shared count. Every change is one store or one swap of a word, so a
// process killed at any instruction leaves nothing half done.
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
// Lending and renewing raise the word's generation, so a stale ticket never matches.
// `tests/model` checks these steps on a weak memory model; change the two together.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "os.hpp"
#include "queue.hpp"

namespace bridge {

static_assert(Word::is_always_lock_free, "words are shared between processes");

// Names one use of a slot or a block: index (24 bits), generation (40 bits).
// A handle is the ticket of a sealed slot. Zero is never a ticket.
using Ticket = uint64_t;
constexpr int kGenerationBits = 40;
constexpr uint64_t kGenerationMask = (uint64_t{1} << kGenerationBits) - 1;
constexpr uint32_t index_of(Ticket ticket) {
  return static_cast<uint32_t>(ticket >> kGenerationBits);
}
constexpr Ticket make_ticket(uint32_t index, uint64_t generation) {
  return uint64_t{index} << kGenerationBits | (generation & kGenerationMask);
}

enum class State : uint8_t { kFree, kLent, kOpen, kClosed, kPending };

// A word holds a state (8 bits), the board it is lent to (16 bits) and a generation (40 bits).
constexpr uint64_t make_word(Ticket ticket, State state, uint32_t board = 0) {
  return uint64_t{static_cast<uint8_t>(state)} << 56 | uint64_t{board} << kGenerationBits |
         (ticket & kGenerationMask);
}
constexpr State state_of(uint64_t word) { return static_cast<State>(word >> 56); }

constexpr bool is_live(uint64_t word, Ticket handle) {
  return word == make_word(handle, State::kOpen) || word == make_word(handle, State::kPending);
}

constexpr uint64_t closed_word(Ticket handle, bool by_worker) {
  return make_word(handle, State::kClosed, by_worker);
}

constexpr Ticket next_ticket(uint32_t index, uint64_t word) {
  const uint64_t generation = (word + 1) & kGenerationMask;
  return make_ticket(index, generation ? generation : 1);
}

constexpr uint64_t kBlockAlignment = 64;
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
  Word words[kSegments / 64];

  bool has(uint32_t segment) const { return words[segment / 64].load() >> segment % 64 & 1; }
  void set(uint32_t segment, bool value) {
    const uint64_t bit = uint64_t{1} << segment % 64;
    value ? words[segment / 64].fetch_or(bit) : words[segment / 64].fetch_and(~bit);
  }
};

// A descriptor too long for one slot continues in the `text` of further lent slots, chained by
// `next`. Those stay Lent and are freed with their handle.
struct SlotBody {
  Ticket block;
  Ticket next;
  uint64_t start;  // the bytes that a reader may touch, as an arena offset and a length
  uint64_t span;
  uint64_t producer;  // the session that exported it
  double ttl_s;       // negative for none
  uint16_t holder;    // one more than its producer's board, if that may still have a view of it
  uint16_t layout_bytes;
  uint32_t details_bytes;
  char text[168];
};

// The body is stored as atomic words because a reader may race with the slot's next tenant.
// Such a reader finds out by re-reading `word`.
struct Slot {
  Word word;
  Word body[sizeof(SlotBody) / 8];
  Word place, call;  // see `queue.hpp`
  Word due;          // the worker's deadline for it, as a double that is negative for an orphan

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
  };
  Word word;
  Word offset;
  Word size;
  Word flags;
  Word importers;  // a bit for each board that has opened it since it was lent, modulo 64

  // For whoever pins it, before making a hold that its borrower could not know of: a second handle,
  // or a pin that comes from another pin. These are bits that an open word does not otherwise use.
  // An `aliased` hold is one that the receiver of an item on this block could not know of either.
  static constexpr uint64_t kUnrenewable = uint64_t{1} << kGenerationBits,
                            kAliased = 2 * kUnrenewable;
  void forbid_renewal(bool aliased = true) {
    const uint64_t bits = kUnrenewable | aliased * kAliased;
    if ((word.load() & bits) != bits) word.fetch_or(bits);
  }

  // The same for one who has no pin yet, and so may be too late. It must not mark a later loan,
  // whose word has its board in those bits.
  void forbid_renewal_of(Ticket loan) {
    constexpr uint64_t bits = kUnrenewable | kAliased;
    const uint64_t marked = make_word(loan, State::kOpen) | bits;
    for (uint64_t seen = word.load(); seen != marked && (seen | bits) == marked;) {
      if (word.compare_exchange_weak(seen, marked)) return;
    }
  }
};

// Slots or blocks that are lent in advance. The worker adds, and either side may take.
struct Shelf {
  static constexpr uint32_t kSize = 1024;
  alignas(64) Word put;
  Word low;  // the client wakes the worker as it gets down to this many
  Word taken;
  Word tickets[kSize];

  uint64_t count() const { return put.load() - taken.load(); }
  void add(Ticket ticket) {
    tickets[put.load() % kSize].store(ticket, std::memory_order_relaxed);
    put.store(put.load() + 1);
  }

  // Zero if it is empty. Also tells whether that has just brought it down to `low`.
  std::pair<Ticket, bool> take() {
    for (uint64_t next = taken.load(), end; next != (end = put.load());) {
      const Ticket ticket = tickets[next % kSize].load(std::memory_order_relaxed);
      if (taken.compare_exchange_weak(next, next + 1))
        return {ticket, end - next - 1 == low.load()};
    }
    return {};
  }
};

// The head of a client's area. Only that client and the worker touch it.
struct Board {
  enum Signal : uint64_t {
    kRescan = 1,   // a release went unreported because the ring was crowded
    kUnnoted = 2,  // a close did
    kLeft = 4,     // the client has disconnected, though it may still hold views
  };
  alignas(64) Word written;  // ring position, moved by the client
  Word signals;
  Word closing;           // the handle that it last set out to close, in case its note never comes
  Word left;              // stays set, unlike the signal
  Word lingering;         // exports that have sealed their staging block, and have yet to unpin it
  Word pid;               // set by a forked child, whose socket was opened by its parent
  Word rank;              // one more than its `process_rank`, from its first note on
  SegmentSet mapped;      // the GPU segments that it has open
  alignas(64) Word read;  // ring position, moved by the worker

  static constexpr uint32_t kBlockShelves = 8;
  alignas(64) Word shelf_bytes[kBlockShelves];  // the size of each one's blocks, or zero
  Shelf slots;
  Shelf blocks[kBlockShelves];

  Bell replies;
  Word calls[kCallsEach];  // any client may claim and answer these
};

struct Geometry {
  uint64_t arena_id;
  uint64_t entries;  // slots, and as many blocks
  uint64_t boards;
};

// What a handle says about its data. The table does not interpret the two texts.
struct Descriptor {
  std::string layout;   // short, and repeated in telemetry
  std::string details;  // labels and whatever else may be long
};

struct SlotContent {
  SlotBody head;
  Descriptor descriptor;
  std::vector<Ticket> extensions;
};

constexpr uint32_t kPulseStopped = 0x40000000;
constexpr uint64_t kRingBytes = 256 << 10;
constexpr uint64_t kMaxLayoutBytes = 4096;

struct OtherBuild : std::invalid_argument {
  OtherBuild() : std::invalid_argument("the worker is of another build of Bridge") {}
};

// One process's mapping of the segment. Safe to use from any thread.
class Control {
 public:
  static UniqueFd create(const Geometry& geometry);

  // Throws OtherBuild if the segment has another layout.
  explicit Control(int fd);

  const Geometry& geometry() const { return geometry_; }
  bool in_range(Ticket ticket) const { return index_of(ticket) < geometry_.entries; }

  // Non-zero while the worker wants a byte on an attach socket for the next note.
  Word& asleep() const;
  std::atomic<uint32_t>& pulse() const;  // see `worker/pulse.hpp`
  Word& marks_wanted() const;            // non-zero while a subscriber listens to marks
  Word& room_wanted() const;  // non-zero while an export waits, so that nobody renews a block
  Word& boards_used() const;  // one more than the highest ever opened
  Word& slots_used() const;   // and so for these
  Word& blocks_used() const;
  Word& queues_used() const;
  SegmentSet& unwanted() const;  // the GPU segments that the worker would like to free
  Slot& slot(Ticket ticket) const { return slots_[index_of(ticket)]; }
  Block& block(Ticket ticket) const { return blocks_[index_of(ticket)]; }
  Board& board(uint32_t index) const;
  std::byte* ring(uint32_t board) const;
  Word& pins(uint32_t board, uint32_t block_index) const;  // the word with that block's bit
  static uint64_t pin_bit(uint32_t block_index) { return uint64_t{1} << block_index % 64; }

  Queue& queue(Ticket channel) const { return queues_[index_of(channel) % kQueues]; }
  Word& name(uint64_t place) const { return names_[where_of(place) % kNames]; }
  Word& call(uint64_t id) const { return caller(id).calls[where_of(id) % kCallsEach]; }
  Bell& replies(uint64_t id) const { return caller(id).replies; }

  // The open handle in that slot, if it has that place. Otherwise zero.
  Ticket find(uint32_t index, uint64_t place) const;
  Ticket queued(Ticket channel, uint64_t number) const;

  // Gives a transient handle a place, and unless it is zero a call. False if the handle has closed.
  bool place(Ticket handle, uint64_t place, uint64_t call) const;

  // Whether any board but that one pins the block through an import.
  bool is_imported(uint32_t block_index, uint32_t except_board) const;

  uint64_t board_offset(uint32_t index) const { return boards_offset_ + index * board_bytes_; }
  uint64_t board_bytes() const { return board_bytes_; }

  // Follows a slot's chain. Meaningful only if the slot's word is the same before and after.
  std::optional<SlotContent> read(Ticket handle, bool with_text = true) const;

 private:
  Board& caller(uint64_t id) const {
    return board(static_cast<uint32_t>(where_of(id) / kCallsEach % geometry_.boards));
  }

  Mapping mapping_;
  Geometry geometry_;
  Slot* slots_;
  Block* blocks_;
  Word* names_;
  Queue* queues_;
  uint64_t boards_offset_;
  uint64_t board_bytes_;
};

// How many slots a descriptor of this many bytes takes.
constexpr uint64_t slots_for(uint64_t descriptor_bytes) {
  return descriptor_bytes ? (descriptor_bytes - 1) / sizeof(SlotBody::text) + 1 : 1;
}

}  // namespace bridge
