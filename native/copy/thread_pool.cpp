#include "copy/thread_pool.hpp"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "os/os.hpp"

namespace bridge {
namespace {

class Pool {
 public:
  void run(unsigned helpers, const std::function<void()>& work) {
    {
      const std::lock_guard lock(mutex_);
      grow(helpers);
      work_ = &work;
      openings_ = helpers;
    }
    helpers == 1 ? wake_.notify_one() : wake_.notify_all();
    work();
    {
      const std::lock_guard lock(mutex_);
      openings_ = 0;
    }
    // Each has at most one part left, which takes less time than being put to sleep and woken.
    while (working_.load() > 0) std::this_thread::yield();
  }

  std::atomic<bool> in_use{false};

 private:
  void grow(unsigned wanted) {
    try {
      for (; threads_ < wanted; ++threads_) thread_without_signals([this] { help(); }).detach();
    } catch (const std::system_error&) {
      // At the thread limit, those that did start share the work.
    }
  }

  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait(lock, [&] { return openings_ > 0; });
      --openings_;
      ++working_;
      const std::function<void()>& work = *work_;
      lock.unlock();
      work();
      --working_;
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  const std::function<void()>* work_ = nullptr;
  unsigned threads_ = 0, openings_ = 0;
  std::atomic<unsigned> working_{0};
};

// Never destroyed, since its threads never end.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run_with_helpers(unsigned helpers, const std::function<void()>& work) {
  if (helpers == 0 || pool->in_use.exchange(true)) return work();
  pool->run(helpers, work);
  pool->in_use = false;
}

}  // namespace bridge
