// Shows other processes that this one is alive, with no system call on their side.
//
// A thread puts its id in a shared word and registers that as a robust futex. However the process
// ends, the kernel then sets a bit in the word. Where that is not possible the word stays zero.
#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <thread>

namespace bridge {

class LivenessFutex {
 public:
  explicit LivenessFutex(std::atomic<uint32_t>& word);  // which must outlive this
  LivenessFutex(const LivenessFutex&) = delete;
  LivenessFutex& operator=(const LivenessFutex&) = delete;
  ~LivenessFutex();

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace bridge
