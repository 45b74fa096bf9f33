#include "store/liveness_futex.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "table/table.hpp"

namespace bridge {

LivenessFutex::LivenessFutex(std::atomic<uint32_t>& word) {
  static_assert(kServiceStopped == FUTEX_OWNER_DIED);
  thread_ = thread_without_signals([&word, stopped = stop_.get_future().share()] {
    robust_list entry{};
    robust_list_head head{
        {&entry}, reinterpret_cast<char*>(&word) - reinterpret_cast<char*>(&entry), nullptr};
    entry.next = &head.list;
    if (syscall(SYS_set_robust_list, &head, sizeof head) != 0) return;
    word.store(static_cast<uint32_t>(syscall(SYS_gettid)));
    stopped.wait();
    word.store(kServiceStopped);
    syscall(SYS_set_robust_list, nullptr, sizeof head);  // the list is on this stack
  });
}

LivenessFutex::~LivenessFutex() {
  stop_.set_value();
  if (thread_.joinable()) thread_.join();
}

}  // namespace bridge
