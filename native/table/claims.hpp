// The items that have left a channel's ring, and that a group has yet to acknowledge.
//
//   Free -> Pending      a receiver, before it tries for its group's turn
//   Pending -> Held      anyone who sees that it has won; if it has not, it goes back to Free
//   Held -> Free         its holder acknowledges it
//   Held -> Returned     worker: its holder has failed or died
//   Returned -> Held     any receiver of its group
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>

namespace bridge {

using Atomic = std::atomic<uint64_t>;

// Names one delivery: the low bits of the item's number (37), its failures (8) and its entry (12).
using ClaimId = uint64_t;

struct Claims {
  static constexpr uint32_t kSize = 4096;
  static constexpr uint64_t kNumberMask = (uint64_t{1} << 37) - 1;
  enum Status : uint64_t { kFree, kPending, kPendingInWorker, kHeld, kReturned };

  // A state is a status (3 bits), who (24) and the item's number (37). Who is a session, or while
  // it is returned its group. A free one is zero.
  static constexpr uint64_t make_state(Status status, uint64_t who, uint64_t number) {
    return uint64_t{status} << 61 | (who & 0xffffff) << 37 | (number & kNumberMask);
  }
  static constexpr Status status_of(uint64_t state) { return static_cast<Status>(state >> 61); }
  static constexpr bool is_whose(uint64_t state, uint64_t who) {
    return make_state(status_of(state), who, state) == state;
  }
  static constexpr uint64_t with_status(uint64_t state, Status status) {
    return make_state(status, state >> 37, state);
  }
  static constexpr bool is_pending(uint64_t state) {
    return status_of(state) == kPending || status_of(state) == kPendingInWorker;
  }

  struct Entry {
    Atomic handle, group;
    Atomic failures;
    Atomic request;  // by which an unattached holder asked for it
  };

  Atomic used;  // one more than the highest entry that has ever been taken
  Atomic states[kSize];
  Entry entries[kSize];

  uint32_t count() const { return static_cast<uint32_t>(std::min<uint64_t>(used.load(), kSize)); }
  static constexpr uint32_t index_of(ClaimId claim) { return claim % kSize; }
  ClaimId id_of(uint32_t index) const {
    return (states[index].load() & kNumberMask) << 20 | (entries[index].failures & 0xff) << 12 |
           index;
  }
  static constexpr uint64_t held_state(ClaimId claim, uint64_t session) {
    return make_state(kHeld, session, claim >> 20);
  }
  bool is_held(ClaimId claim, uint64_t session) const {
    return states[index_of(claim)].load() == held_state(claim, session) &&
           id_of(index_of(claim)) == claim;
  }

  // Gives its entry, or nothing if all are taken.
  std::optional<uint32_t> add(uint64_t pending, uint64_t handle, uint64_t group, uint64_t request) {
    for (uint32_t index = 0; index < kSize; ++index) {
      uint64_t free = 0;
      if (states[index].load()) continue;
      for (uint64_t seen = used.load(); seen <= index;) used.compare_exchange_weak(seen, index + 1);
      if (!states[index].compare_exchange_strong(free, pending)) continue;
      Entry& entry = entries[index];  // the turn, or the next state, publishes these
      entry.handle.store(handle, std::memory_order_relaxed);
      entry.group.store(group, std::memory_order_relaxed);
      entry.failures.store(0, std::memory_order_relaxed);
      entry.request.store(request, std::memory_order_relaxed);
      return index;
    }
    return std::nullopt;
  }

  template <typename Test>
  bool any(Test test) const {
    for (uint32_t index = 0, end = count(); index < end; ++index) {
      if (const uint64_t state = states[index].load(); state && test(index, state)) return true;
    }
    return false;
  }

  bool has(uint64_t number, uint64_t handle) const {
    return any([&](uint32_t index, uint64_t state) {
      return !((state ^ number) & kNumberMask) && entries[index].handle.load() == handle;
    });
  }

  // Whether that group may yet get an item from anyone but that session.
  bool may_return(uint64_t group, uint64_t session) const {
    return any([&](uint32_t index, uint64_t state) {
      return entries[index].group.load() == group &&
             (status_of(state) == kReturned || !is_whose(state, session));
    });
  }
};

}  // namespace bridge
