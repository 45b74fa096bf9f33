// Move-only owners of descriptors and mappings, and the system calls that differ by platform.
// Failures throw std::system_error.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

namespace bridge {

class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~UniqueFd() { reset(); }

  // The caller keeps `fd`. The duplicate closes on exec.
  static UniqueFd duplicate(int fd);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset(int fd = -1);

 private:
  int fd_ = -1;
};

// One that is kept for long. A daemon closes all of its descriptors, and then uses their numbers
// again, so this gives its number only while that is still its own file's.
class KeptFd {
 public:
  KeptFd() = default;
  KeptFd(UniqueFd fd);
  KeptFd(KeptFd&& other) noexcept = default;
  KeptFd& operator=(KeptFd&& other) noexcept;
  ~KeptFd() { reset(); }

  int get() const;                                                   // or -1
  explicit operator bool() const { return static_cast<bool>(fd_); }  // even if it was closed
  void reset();

 private:
  UniqueFd fd_;
  std::pair<uint64_t, uint64_t> file_;  // its device and inode
};

constexpr uint64_t kHugePageBytes = 2 << 20;

enum class Access { kNone, kRead, kWrite, kCopyOnWrite };

using Range = std::pair<uint64_t, uint64_t>;  // offset and size

class Mapping {
 public:
  // `offset` is a multiple of the page size. The mapping does not need `fd` afterwards.
  Mapping(int fd, uint64_t offset, uint64_t size, Access access)
      : Mapping(fd, {{offset, size}}, access) {}
  // The ranges one after another. All but the last are whole pages.
  Mapping(int fd, const std::vector<Range>& ranges, Access access);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Gives whole pages another access, in one step, and drops what they have copied on write. The
  // mapping must be of the whole file. False if the system refuses.
  bool remap(int fd, uint64_t offset, uint64_t size, Access access);

  std::byte* data() const { return data_; }
  uint64_t size() const { return size_; }
  bool contains(const std::byte* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data_) < size_;
  }

 private:
  std::byte* data_;
  uint64_t size_ = 0;
  std::byte* start_;  // of the address range that is reserved for it
  uint64_t reserved_;
};

uint64_t page_size();
constexpr uint64_t round_down(uint64_t value, uint64_t step) { return value / step * step; }
constexpr uint64_t round_up(uint64_t value, uint64_t step) {
  return round_down(value + step - 1, step);
}
uint64_t file_size(int fd);
uint64_t now_ns();  // monotonic
unsigned usable_cpus();
uint64_t last_cache_bytes();  // a guess, where the system does not tell

uint64_t max_mappings();  // for one process
void die_with_parent();
uint32_t thread_id();  // the system's own; it takes a system call

// A running process's pid, above the clock ticks from boot until it began, which are zero if the
// system does not tell. No later process has the same. Zero if there is no such process.
constexpr int kPidShift = 40;
uint64_t process_key(uint64_t pid);

// This process's place in a distributed job: RANK, else RANK_ID, else -1.
int32_t process_rank();

// Signals are for the application's threads.
std::thread thread_without_signals(std::function<void()> body);

// Anonymous shared memory of a fixed size. It has no name, so no crash can leave it behind.
UniqueFd create_segment(const char* label, uint64_t size);

// Gives the range's pages back to the system, after which it reads as zeros. False if unsupported.
bool release_pages(int fd, uint64_t offset, uint64_t size);

// Each one's offset and size. None where the system does not tell.
std::vector<std::pair<uint64_t, uint64_t>> ranges_with_pages(int fd);

bool is_mapped(const std::byte* data, uint64_t size);  // all of it, in this process

// Faults a writable range in, in bulk. False only when the system has no memory for it.
bool populate(std::byte* data, uint64_t size);

// Gives the whole pages of a range of private memory back to the system. They then read as zeros.
void discard_pages(const std::byte* data, uint64_t size);

// Sleeps until another process calls `futex_wake` on a shared word whose high half is no longer
// that of `seen`, or for about that long. May return early.
void futex_wait(const std::atomic<uint64_t>& word, uint64_t seen, uint64_t timeout_ns);
void futex_wake(const std::atomic<uint64_t>& word);
bool futex_wake_one(const std::atomic<uint64_t>& word);  // false if nobody was asleep

// The end to read and the end to write, which close on exec. Both are empty on failure.
std::pair<UniqueFd, UniqueFd> make_pipe();

// Neither blocks nor raises SIGPIPE.
void send_byte(int socket);
bool peer_closed(int socket);

}  // namespace bridge
