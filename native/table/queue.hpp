// The shared state of channels, calls and names. `session/channels.hpp` has the steps that clients
// take on them.
//
// A channel is one ring of cells, with a cursor for each group of receivers. Sending is one
// compare-and-swap of a cell, and receiving one compare-and-swap of the group's turn, after which
// anyone may move the cursor. Whoever moves the last cursor past an item closes it, unless it is in
// the channel's claims. A request also has a call: a state on its sender's area,
// where one compare-and-swap records who took it. `tests/model` checks these steps; change the two
// together.
#pragma once

#include <atomic>
#include <cstdint>

#include "generated/limits.hpp"
#include "os/os.hpp"
#include "table/claims.hpp"

namespace bridge {

// How many sleepers a change needs.
enum class Wake { kAll, kOne, kNone };

// Lets processes sleep until something changes: listen, look again, and then sleep on the state.
struct EventCount {
  static constexpr uint64_t kSleeper = uint64_t{1} << 32, kWorker = 2 * kSleeper;
  static constexpr uint64_t kPollers = kSleeper - 1, kListeners = kPollers | kSleeper | kWorker;
  static constexpr uint64_t kStep = 2 * kWorker;
  // Those bits, under a count. A client that waits on a descriptor sets the bit of its area.
  Atomic state;

  static constexpr uint64_t poller(uint32_t area) { return uint64_t{1} << area % 32; }

  uint64_t listen(uint64_t who) {
    const uint64_t seen = state.fetch_or(who) | who;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return seen;
  }

  // After the change. It wakes the sleepers, and gives the bits of those whom the caller must wake.
  // Sleepers that it does not wake go on listening.
  uint64_t notify(Wake wake = Wake::kAll) {
    std::atomic_thread_fence(std::memory_order_seq_cst);  // it sees the bit, or they see the change
    const uint64_t cleared = wake == Wake::kAll ? kListeners : kListeners & ~kSleeper;
    uint64_t seen = state.load();
    do {
      if (!(seen & kListeners)) return 0;
    } while (!state.compare_exchange_weak(seen, (seen & ~cleared) + kStep));
    if (seen & kSleeper && wake == Wake::kAll) futex_wake(state);
    if (seen & kSleeper && wake == Wake::kOne && !futex_wake_one(state)) seen |= notify();
    return seen & (kPollers | kWorker);
  }
};

// Cells, calls and names hold only a slot's index, or may be stale. The slot says whether it is the
// one meant by naming them in turn: its place is a kind (2 bits), where (22) and a serial (40).
constexpr int kSerialBits = 40;
constexpr uint64_t kSerialMask = (uint64_t{1} << kSerialBits) - 1;
enum class Placed : uint64_t { kNot, kQueued, kReply, kNamed };

constexpr uint64_t make_place(Placed kind, uint64_t where, uint64_t serial) {
  return static_cast<uint64_t>(kind) << 62 | where << kSerialBits | (serial & kSerialMask);
}
// Of a transient handle, until it is sent or named. An ordinary one has zero.
constexpr uint64_t unplaced(uint64_t handle) { return make_place(Placed::kNot, 1, handle); }
constexpr Placed kind_of(uint64_t place) { return static_cast<Placed>(place >> 62); }
constexpr uint32_t where_of(uint64_t place) { return place >> kSerialBits & ((1 << 22) - 1); }

// A receipt is a second handle of an item, which keeps it until a receiver that is not attached has
// it whole. If that receiver gives up, the receipt is returned to its group, as a claim is. Its
// place names the channel's entry, the group, and the low bits of the item's number.
enum class Receipt : uint64_t { kNone, kKept, kReturned };
constexpr uint64_t kReceiptNumberMask = 0xffffff;

constexpr uint64_t receipt_place(Receipt status, uint64_t queue, uint64_t group, uint64_t number) {
  return make_place(Placed::kNot, static_cast<uint64_t>(status) << 16 | queue << 6 | (group & 63),
                    group >> 16 << 24 | (number & kReceiptNumberMask));
}
constexpr Receipt receipt_state(uint64_t place) {
  return static_cast<Receipt>(kind_of(place) == Placed::kNot ? where_of(place) >> 16 : 0);
}
constexpr uint32_t receipt_queue(uint64_t place) { return (where_of(place) & 0xffff) >> 6; }
constexpr uint64_t receipt_group(uint64_t place) {
  return (place & kSerialMask) >> 24 << 16 | (where_of(place) & 63);
}

// A call's id is the place of its reply. Its state is a status (3 bits), the session that has
// claimed it or the reply's slot (24), and the id's serial (37).
enum class CallState : uint64_t { kNone, kWaiting, kClaimed, kReplied, kFailed, kDropped, kDied };
constexpr uint32_t kCallsEach = 1024;  // for each area
constexpr uint64_t kCallSerialMask = (uint64_t{1} << 37) - 1;

constexpr uint64_t make_call(uint64_t id, CallState status, uint64_t who = 0) {
  return static_cast<uint64_t>(status) << 61 | (who & 0xffffff) << 37 | (id & kCallSerialMask);
}
constexpr CallState call_state(uint64_t state) { return static_cast<CallState>(state >> 61); }
constexpr uint32_t call_who(uint64_t state) { return state >> 37 & 0xffffff; }

// Items are numbered from 1, and the numbers go on when a channel's entry is reused. So a process
// that was stopped in mid-step finds that the state which it meant to change has moved on.
struct Queue {
  static constexpr uint32_t kCells = kMaxDepth, kGroups = kMaxGroups;
  static constexpr uint32_t kEnd = 0xffffff;  // in a cell, in place of a slot: no more will come
  static constexpr uint64_t kDropsOldest = uint64_t{1} << 63, kByWorker = uint64_t{1} << 47;

  struct alignas(64) Group {
    Atomic cursor;     // a generation (16 bits), kByWorker and its next item's number (47); zero if
                       // unused
    Atomic limit;      // its depth, and kDropsOldest
    Atomic by_worker;  // the number that the cursor last had with kByWorker, once that has moved on
    Atomic turn;       // like a cell: the last item that was won, and who won it
    Atomic returns, returns_seen;  // they differ while a claim may be waiting for a receiver
    Atomic dropped;
    Atomic has_seen_end;  // one of its receivers has been told that the channel is finished
    alignas(64) EventCount arrivals;
    Atomic is_polled;  // a receiver is awake and waiting, so the send that clears this wakes nobody
    Atomic woken_ns;   // when a sleeper last woke to an item
  };
  // Who has won a turn. The rest are the entries of `claims`.
  static constexpr uint32_t kAnyone = 0, kTheWorker = 1, kFirstClaim = 2;
  static constexpr uint64_t number_of(uint64_t cursor) { return cursor & (kByWorker - 1); }
  static constexpr uint64_t next(uint64_t cursor) { return (cursor & ~kByWorker) + 1; }

  Atomic state;        // as a slot's: Open, or Free
  Atomic groups_used;  // one more than the highest in use
  Atomic unshared;     // no group that has gone can hold an item from this number on
  Atomic under_end;    // the cell that the end took the place of, which a full ring still needs
  Atomic changes;      // counts the worker's, after each of which every waiter looks again
  Atomic dropped;      // by all its groups, and for want of any
  alignas(64) Atomic head;  // the first empty cell, or the last full one: anyone may move it on
  alignas(64) EventCount departures;
  Group groups[kGroups];
  Atomic cells[kCells];
  Claims claims;

  // A group's id is its index in the low 16 bits, under its generation.
  Group& group(uint64_t id) { return groups[(id & 0xffff) % kGroups]; }
  uint64_t id_of(const Group& own, uint64_t cursor) const {
    return cursor >> 48 << 16 | static_cast<uint64_t>(&own - groups);
  }
  static constexpr bool is_current(uint64_t cursor, uint64_t id) {
    return cursor && cursor >> 48 == id >> 16;
  }

  Atomic& cell(uint64_t number) { return cells[number % kCells]; }
  static constexpr uint64_t make_cell(uint64_t number, uint32_t slot) {
    return number << 24 | slot;
  }
  static constexpr uint32_t slot_in(uint64_t cell) { return cell & kEnd; }
  static constexpr bool is_for(uint64_t cell, uint64_t number) {
    return cell >> 24 == (number & kSerialMask);
  }

  // The number of the first cell that is empty or has the end in it, and what that cell holds.
  std::pair<uint64_t, uint64_t> tail() {
    while (true) {
      uint64_t number = head.load();
      const uint64_t found = cell(number).load();
      if (is_for(found, number) && slot_in(found) != kEnd) {
        head.compare_exchange_strong(number, number + 1);
      } else if (head.load() == number) {
        return {number, found};
      }
    }
  }

  // Moves the cursor past the item that it is at. True for the one caller that has won that item.
  bool advance(Group& group, uint64_t from, uint32_t who = kAnyone) {
    const uint64_t number = number_of(from);
    for (bool won = false;;) {
      uint64_t turn = group.turn.load();
      if (group.cursor.load() != from) return won;
      if (is_for(turn, number)) return move_cursor(group, from, slot_in(turn)), won;
      if (!settle(group)) won = group.turn.compare_exchange_strong(turn, make_cell(number, who));
    }
  }

  // A worker's successor must be able to tell whether it was the worker that won.
  static void move_cursor(Group& group, uint64_t from, uint32_t winner) {
    for (uint64_t seen = group.by_worker.load(); from & kByWorker && seen < number_of(from);)
      group.by_worker.compare_exchange_weak(seen, number_of(from));
    group.cursor.compare_exchange_strong(from, next(from) | (winner == kTheWorker) * kByWorker);
  }

  // Moves the news that a claim has won from the turn to that claim's entry. False if there is
  // none.
  bool settle(Group& group) {
    uint64_t turn = group.turn.load();
    if (slot_in(turn) < kFirstClaim) return false;
    Atomic& entry = claims.states[(slot_in(turn) - kFirstClaim) % Claims::kSize];
    uint64_t seen = entry.load();
    if (Claims::is_pending(seen) && group.turn.load() == turn)
      entry.compare_exchange_strong(seen, Claims::with_status(seen, Claims::kHeld));
    group.turn.compare_exchange_strong(turn, turn & ~uint64_t{kEnd});
    return true;
  }

  bool is_at_end(const Group& group) {
    const uint64_t number = number_of(group.cursor.load());
    return cell(number).load() == make_cell(number, kEnd);
  }

  // Whether nothing needs that item any more. A claim is made before the cursor moves.
  bool is_done_with(uint64_t number, uint64_t handle) {
    return !awaits(number) && !claims.has(number, handle);
  }

  template <typename Visit>
  void each_group(Visit visit) {
    for (uint64_t i = 0, used = groups_used.load(); i < used && i < kGroups; ++i) {
      if (const uint64_t cursor = groups[i].cursor.load()) visit(groups[i], cursor);
    }
  }

  // Whether a cursor has yet to pass that item. Only the number's low 40 bits count.
  static constexpr bool is_before(uint64_t cursor, uint64_t number) {
    return static_cast<int64_t>((number - cursor) << 24) >= 0;
  }

  // Whether some group has yet to pass it.
  bool awaits(uint64_t number) {
    bool found = false;
    each_group([&](Group&, uint64_t cursor) { found = found || is_before(cursor, number); });
    return found;
  }
};

// Stands for a group in an event. With the group zero, it stands for the channel.
constexpr uint64_t group_key(uint64_t channel, uint64_t group) {
  return channel >> kSerialBits << 32 | group;
}

constexpr uint32_t kNameBuckets = 4096;
constexpr uint32_t kQueues = 1024, kNames = 1 << 16, kCaches = 1 << 16;
static_assert(Queue::kGroups == 1 << 6 && kQueues == 1 << 10, "as in a receipt's place");

// A key of a cache has its entry, which is version zero, and may have other versions of a built
// value. Each version has a number of its own, which stands in for the cache's.
constexpr uint32_t versioned(uint32_t cache, uint32_t version) { return cache + version * kCaches; }
static_assert(kNames + kMaxVersions * kCaches <= 1 << 22, "as in a place");

// The entry of a cache has a place beyond the names, whose serial is the hash of its key.
constexpr uint64_t cached_place(uint32_t cache, uint64_t hash) {
  return make_place(Placed::kNamed, kNames + cache, hash);
}
constexpr bool is_cached(uint64_t place) {
  return kind_of(place) == Placed::kNamed && where_of(place) >= kNames;
}
constexpr uint32_t cache_of(uint64_t place) { return (where_of(place) - kNames) % kCaches; }
constexpr uint32_t version_of(uint64_t place) { return (where_of(place) - kNames) / kCaches; }

// An entry or a named handle has no call, so that word holds a note: the time of its last use. An
// entry is `settled` once it is in the index. One that `yields` never takes the place of another.
// The note also counts an entry's hits, modulo `kHitCounts`.
constexpr int kTimeBits = 59;
constexpr uint64_t kHitCounts = 8;
constexpr uint64_t kYields = 1;
constexpr uint64_t kTimeMask = (uint64_t{1} << kTimeBits) - 1 - kYields;
constexpr uint64_t make_note(uint64_t time_ns, bool settled, bool yields, uint64_t hits = 0) {
  const uint64_t kind = make_place(settled ? Placed::kNamed : Placed::kQueued, 0, 0);
  return kind | (hits % kHitCounts) << kTimeBits | (time_ns & kTimeMask) | (yields ? kYields : 0);
}
constexpr uint64_t hits_in(uint64_t note) { return (note >> kTimeBits) % kHitCounts; }
constexpr bool is_settled(uint64_t note) { return kind_of(note) == Placed::kNamed; }

}  // namespace bridge
