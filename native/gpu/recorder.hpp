// Marks: events that are stamped with the time at which a stream reaches them.
//
// All that can fail or wait happens when a mark is queued. Its host callback only reads the clock
// and makes three atomic writes. Every method is thread-safe.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "gpu/driver.hpp"

namespace bridge::gpu {

// The recorder does not interpret the bytes that follow this head.
struct Mark {
  Mark* next;
  int64_t time_ns;  // since the epoch
  uint32_t size;

  std::string_view bytes() const { return {reinterpret_cast<const char*>(this + 1), size}; }
};

// Owns drained marks, oldest first.
class Marks {
 public:
  explicit Marks(Mark* first) : first_(first) {}
  Marks(const Marks&) = delete;
  Marks& operator=(const Marks&) = delete;
  ~Marks();

  const Mark* first() const { return first_; }

 private:
  Mark* first_;
};

class Recorder {
 public:
  static constexpr uint64_t kMaxMarks = 1 << 20, kMaxBytes = 128 << 20;
  static constexpr uint32_t kMaxPending = 1 << 16;  // on all streams, for all recorders

  struct Counts {
    uint64_t pending;   // queued on a stream
    uint64_t buffered;  // stamped, and not yet drained
    uint64_t dropped;   // for lack of room
    uint64_t lost;      // queued in a context that failed
  };

  // A recorder is never destroyed, since a callback may come at any time, even during exit.
  // A forked child finds it empty.
  static Recorder& create(uint64_t max_marks = kMaxMarks, uint64_t max_pending = kMaxPending);

  // Stamps at once. Makes no driver call.
  void record(std::string_view bytes);

  // Throws DriverError, and then has changed nothing. It waits while the stream's queue is full.
  void record(Device& device, Stream stream, std::string_view bytes);

  // Each stream's marks are in its order. Makes no driver call.
  Marks drain();

  // Frees and counts the marks of every recorder that a failed context will never stamp. Calls the
  // driver only while marks are pending.
  static void write_off_failed();

  Counts counts() const;

 private:
  Recorder(uint64_t max_marks, uint64_t max_pending);
  Mark* admit(std::string_view bytes);
  void discard(Mark* mark);
  void stamp(Mark* mark);
  static void on_stream(void* token);
  static void after_fork_in_child();

  const uint64_t max_marks_, max_pending_;
  std::atomic<Mark*> newest_{nullptr};
  std::atomic<uint64_t> held_{0};  // marks, pending or buffered, in the high half; bytes in the low
  std::atomic<uint64_t> pending_{0}, dropped_{0}, lost_{0};
  Recorder* older_ = nullptr;
};

}  // namespace bridge::gpu
