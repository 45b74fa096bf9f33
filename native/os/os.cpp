#include "os/os.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

namespace bridge {
namespace {

[[noreturn]] void fail(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

// As after `mlockall` with MCL_FUTURE.
bool locks_new_mappings() {
  void* const probe = mmap(nullptr, page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (probe == MAP_FAILED) return false;
  const bool is_locked = madvise(probe, page_size(), MADV_DONTNEED) != 0;
  munmap(probe, page_size());
  return is_locked;
}

// Locking would allocate every page of a sparse segment, and copy every page that is copy-on-write.
// So this unlocks one page, and lets that grow.
void* map_unlocked(void* at, uint64_t size, int protection, int flags, int fd, off_t offset) {
  void* const first = mmap(nullptr, page_size(), PROT_NONE, flags & ~MAP_FIXED, fd, offset);
  if (first == MAP_FAILED) return first;
  munlock(first, page_size());
  mprotect(first, page_size(), protection);
  void* const whole =
      mremap(first, page_size(), size, MREMAP_MAYMOVE | (at ? MREMAP_FIXED : 0), at);
  if (whole == MAP_FAILED) munmap(first, page_size());
  return whole;
}

void* try_map(void* at, uint64_t size, Access access, int fd, uint64_t offset) {
  const int protection = access == Access::kNone   ? PROT_NONE
                         : access == Access::kRead ? PROT_READ
                                                   : PROT_READ | PROT_WRITE;
  const bool is_private = access == Access::kCopyOnWrite || fd < 0;
  const int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | MAP_NORESERVE | (at ? MAP_FIXED : 0) |
                    (fd < 0 ? MAP_ANON : 0);
  const auto start = static_cast<off_t>(offset);
  return locks_new_mappings() ? map_unlocked(at, size, protection, flags, fd, start)
                              : mmap(at, size, protection, flags, fd, start);
}

std::byte* map(void* at, uint64_t size, Access access, int fd, uint64_t offset) {
  void* const address = try_map(at, size, access, fd, offset);
  if (address == MAP_FAILED)
    fail(errno == ENOMEM ? "this process has run out of address space (see ulimit -v)" : "mmap");
  return static_cast<std::byte*>(address);
}

std::pair<uint64_t, uint64_t> identity_of(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0) return {};
  return {status.st_dev, status.st_ino};
}

// Older headers lack these, and older kernels answer EINVAL.
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from 5.14
constexpr int kCollapse = 25;       // MADV_COLLAPSE, from 6.1

// Backs the whole huge pages inside the range with huge pages, where the system has them to give.
// They are quicker to fault in, to fill and to read.
void prefer_huge_pages(std::byte* data, uint64_t size) {
  constexpr uint64_t kPauseNs = 10'000'000'000;  // a failure may have been a slow compaction
  static std::atomic<uint64_t> resume_ns{0};
  uint64_t at = -reinterpret_cast<uintptr_t>(data) % kHugePageBytes;
  for (; at + kHugePageBytes <= size && now_ns() >= resume_ns; at += kHugePageBytes) {
    madvise(data + at, page_size(), kPopulateWrite);  // a range with no page at all is refused
    if (madvise(data + at, kHugePageBytes, kCollapse) != 0 && errno != EAGAIN) {
      resume_ns = now_ns() + kPauseNs;
    }
  }
}

const void* high_half(const std::atomic<uint64_t>& word) {
  return reinterpret_cast<const char*>(&word) + (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? 4 : 0);
}

}  // namespace

UniqueFd UniqueFd::duplicate(int fd) {
  UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, 3));
  if (!copy) fail("dup");
  return copy;
}

void UniqueFd::reset(int fd) {
  if (fd_ >= 0) close(fd_);
  fd_ = fd;
}

KeptFd::KeptFd(UniqueFd fd) : fd_(std::move(fd)), file_(identity_of(fd_.get())) {}

KeptFd& KeptFd::operator=(KeptFd&& other) noexcept {
  reset();
  fd_ = std::move(other.fd_);
  file_ = other.file_;
  return *this;
}

int KeptFd::get() const { return fd_ && identity_of(fd_.get()) == file_ ? fd_.get() : -1; }

void KeptFd::reset() {
  if (get() < 0) fd_.release();
  fd_.reset();
}

Mapping::Mapping(int fd, const std::vector<Range>& ranges, Access access) {
  if (fd < 0) throw std::system_error(EBADF, std::generic_category(), "mmap");
  for (const Range& range : ranges) size_ += range.second;
  const uint64_t offset = ranges.at(0).first;
  const bool is_brief = access == Access::kCopyOnWrite || access == Access::kNone;
  if (is_brief && ranges.size() == 1 && size_ < kHugePageBytes) {
    start_ = data_ = map(nullptr, reserved_ = size_, access, fd, offset);
    return;
  }
  // Huge pages are only used where address and offset agree, so place the mapping by hand.
  reserved_ = size_ + kHugePageBytes;
  start_ = map(nullptr, reserved_, Access::kNone, -1, 0);
  data_ = start_ + (offset - reinterpret_cast<uintptr_t>(start_)) % kHugePageBytes;
  try {
    std::byte* at = data_;
    for (const auto& [start, size] : ranges) at = map(at, size, access, fd, start) + size;
  } catch (...) {
    munmap(start_, reserved_);
    throw;
  }
  // A core dump would read, and so allocate, every page of a sparse segment.
  madvise(data_, size_, MADV_DONTDUMP);
}

Mapping::~Mapping() { munmap(start_, reserved_); }

bool Mapping::remap(int fd, uint64_t offset, uint64_t size, Access access) {
  if (fd < 0 || try_map(data_ + offset, size, access, fd, offset) == MAP_FAILED) return false;
  madvise(data_ + offset, size, MADV_DONTDUMP);  // which also lets it merge with its neighbours
  return true;
}

uint64_t page_size() {
  static const auto size = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  return size;
}

uint64_t file_size(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0) fail("fstat");
  return static_cast<uint64_t>(status.st_size);
}

uint64_t now_ns() {
  const auto since_boot = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<uint64_t>(std::chrono::nanoseconds(since_boot).count());
}

uint32_t thread_id() { return static_cast<uint32_t>(syscall(SYS_gettid)); }

uint64_t process_key(uint64_t pid) {
  if (!pid || pid >> 22) return 0;
  std::string text;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), text, '\0');
  if (text.empty()) {
    const bool exists = kill(static_cast<pid_t>(pid), 0) == 0 || errno == EPERM;
    return exists ? pid << kPidShift : 0;
  }
  // The fields of proc_pid_stat(5), from the third on. The second is a name of any characters.
  std::istringstream stream(text.substr(text.rfind(')') + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(stream), {}};
  const auto field = [&](size_t number) { return fields.at(number - 3); };
  const bool has_ended = (field(3) == "Z" || field(3) == "X") && std::stoull(field(20)) <= 1;
  return has_ended ? 0 : pid << kPidShift | std::stoull(field(22));
}

int32_t process_rank() {
  for (const char* name : {"RANK", "RANK_ID"}) {
    const char* const text = std::getenv(name);
    if (!text) continue;
    int32_t rank = -1;
    const char* const end = text + std::strlen(text);
    if (std::from_chars(text, end, rank).ptr == end && rank >= 0) return rank;
  }
  return -1;
}

unsigned usable_cpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return std::max(1u, std::thread::hardware_concurrency());
}

std::thread thread_without_signals(std::function<void()> body) {
  struct Masked {
    Masked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~Masked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } const masked;
  return std::thread(std::move(body));
}

uint64_t last_cache_bytes() {
  // Not sysconf, which on AMD gives the sum of all the socket's caches.
  uint64_t kib = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kib;
  return kib ? kib << 10 : 16 << 20;
}

uint64_t max_mappings() {
  static const uint64_t most = [] {
    uint64_t count = 0;
    std::ifstream("/proc/sys/vm/max_map_count") >> count;
    return count ? count : 65530;
  }();
  return most;
}

void die_with_parent() { prctl(PR_SET_PDEATHSIG, SIGKILL); }

std::vector<std::pair<uint64_t, uint64_t>> ranges_with_pages(int fd) {
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  // Skipping to a hole would visit every page, so this goes by huge pages.
  for (off_t at = 0; (at = lseek(fd, at, SEEK_DATA)) >= 0; at += off_t{kHugePageBytes}) {
    at -= at % static_cast<off_t>(kHugePageBytes);
    ranges.emplace_back(at, kHugePageBytes);
  }
  return ranges;
}

UniqueFd create_segment(const char* label, uint64_t size) {
  UniqueFd fd(memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd) fail("memfd_create");
  if (ftruncate(fd.get(), static_cast<off_t>(size)) != 0) fail("ftruncate");
  // Shrinking would turn every reader's access into SIGBUS.
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) fail("seal");
  return fd;
}

bool release_pages(int fd, uint64_t offset, uint64_t size) {
  return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                   static_cast<off_t>(size)) == 0;
}

bool is_mapped(const std::byte* data, uint64_t size) {
  const uint64_t lead = reinterpret_cast<uintptr_t>(data) % page_size();
  return msync(const_cast<std::byte*>(data) - lead, size + lead, MS_ASYNC) == 0 || errno != ENOMEM;
}

bool populate(std::byte* data, uint64_t size) {
  prefer_huge_pages(data, size);
  const uint64_t lead = reinterpret_cast<uintptr_t>(data) % page_size();
  if (madvise(data - lead, size + lead, kPopulateWrite) != 0) {
    return errno != ENOMEM && errno != EFAULT;
  }
  return true;
}

void discard_pages(const std::byte* data, uint64_t size) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uint64_t start = round_up(address, page_size());
  const uint64_t end = round_down(address + size, page_size());
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
}

void futex_wait(const std::atomic<uint64_t>& word, uint64_t seen, uint64_t timeout_ns) {
  const timespec timeout{static_cast<time_t>(timeout_ns / 1'000'000'000),
                         static_cast<long>(timeout_ns % 1'000'000'000)};
  syscall(SYS_futex, high_half(word), FUTEX_WAIT, static_cast<uint32_t>(seen >> 32), &timeout);
}

void futex_wake(const std::atomic<uint64_t>& word) {
  syscall(SYS_futex, high_half(word), FUTEX_WAKE, INT_MAX);
}

bool futex_wake_one(const std::atomic<uint64_t>& word) {
  return syscall(SYS_futex, high_half(word), FUTEX_WAKE, 1) > 0;
}

std::pair<UniqueFd, UniqueFd> make_pipe() {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return {};
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

void send_byte(int socket) {
  const char byte = 0;
  (void)send(socket, &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool peer_closed(int socket) {
  char byte;
  const ssize_t received = recv(socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
  return received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR);
}

}  // namespace bridge
