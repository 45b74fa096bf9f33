// Lets an event loop wait on the table, with one descriptor for any number of waits.
//
// Another process cannot write to this one's descriptors, so it rings the bell in this client's
// area. One thread sleeps on that, and makes the descriptor readable. Use the rest from one thread.
#pragma once

#include <set>
#include <thread>
#include <tuple>

#include "session/attachment.hpp"

namespace bridge {

class Poller {
 public:
  // A kind of wait, two arguments, and a count that was current when it began.
  enum Kind { kItem, kRoom, kReply, kName };
  using Wait = std::tuple<int, uint64_t, uint64_t, uint64_t>;

  explicit Poller(std::shared_ptr<Attachment> attachment);
  ~Poller();

  int fd() const { return readable_.get(); }

  // Take it before the attempt that may fail: a channel and a group, a channel, a call and its
  // request, or a name's hash.
  Wait wait_for(int kind, uint64_t first, uint64_t second) const;
  bool add(const Wait& wait);  // false, and nothing is added, if it is over already
  void remove(const Wait& wait) { waits_.erase(wait); }
  std::vector<Wait> poll();  // empties the descriptor, and gives the waits that are over
  void ring() const;         // makes the descriptor readable

 private:
  bool is_over(const Wait& wait) const;
  EventCount& count_of(const Wait& wait) const;

  const std::shared_ptr<Attachment> attachment_;
  const uint32_t forks_;
  EventCount& bell_;
  UniqueFd readable_, writable_;
  std::set<Wait> waits_;
  std::atomic<bool> stopping_{false};
  std::unique_ptr<std::thread> thread_;
};

}  // namespace bridge
