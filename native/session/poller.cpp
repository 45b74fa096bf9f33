#include "session/poller.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <system_error>

namespace bridge {

Poller::Poller(std::shared_ptr<Attachment> attachment)
    : attachment_(std::move(attachment)),
      forks_(attachment_->forks()),
      bell_(attachment_->area().bell) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0)
    throw std::system_error(errno, std::generic_category(), "socketpair");
  readable_ = UniqueFd(ends[0]), writable_ = UniqueFd(ends[1]);
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  thread_ = std::make_unique<std::thread>(thread_without_signals([this] {
    while (true) {
      // It listens again before it tells the loop, so that no ring falls between the two.
      const uint64_t seen = bell_.listen(EventCount::kSleeper);
      if (stopping_) return;
      ring();
      futex_wait(bell_.state, seen, 3600 * uint64_t{1'000'000'000});
    }
  }));
}

Poller::~Poller() {
  // A forked child has neither the thread nor that area.
  if (forks_ != attachment_->forks()) {
    static_cast<void>(thread_.release());
    return;
  }
  stopping_ = true;
  bell_.listen(EventCount::kSleeper), bell_.notify();
  thread_->join();
}

void Poller::ring() const { send_byte(writable_.get()); }

Poller::Wait Poller::wait_for(int kind, uint64_t first, uint64_t second) const {
  const Table& table = attachment_->table;
  if (kind == kName) return {kind, first % kNameBuckets, 0, table.name_bucket(first).load()};
  return {kind, first, second, kind == kReply ? 0 : table.queue(first).changes.load()};
}

EventCount& Poller::count_of(const Wait& wait) const {
  const auto& [kind, first, second, seen] = wait;
  const Table& table = attachment_->table;
  switch (kind) {
    case kItem: return table.queue(first).group(second).arrivals;
    case kRoom: return table.queue(first).departures;
    case kReply: return table.replies(first);
    default: return table.namings();
  }
}

bool Poller::is_over(const Wait& wait) const {
  const uint64_t bit = EventCount::poller(attachment_->grant().area);
  if (EventCount& count = count_of(wait); !(count.state.load() & bit)) count.listen(bit);
  const auto& [kind, first, second, seen] = wait;
  const ChannelOps& channels = attachment_->channels;
  return wait_for(kind, first, second) != wait ||
         (kind == kItem && channels.has_item({first, second})) ||
         (kind == kRoom && channels.has_room(first)) ||
         (kind == kReply && channels.has_reply(first, second));
}

bool Poller::add(const Wait& wait) {
  if (is_over(wait)) return false;
  waits_.insert(wait);
  return true;
}

std::vector<Poller::Wait> Poller::poll() {
  if (forks_ != attachment_->forks()) return {};  // the descriptor is the parent's to read
  for (char bytes[256]; recv(fd(), bytes, sizeof bytes, MSG_DONTWAIT) == sizeof bytes;) {
  }
  const bool has_ended = attachment_->has_left() || !attachment_->has_service();
  std::vector<Wait> over;
  for (const Wait& wait : waits_) {
    if (has_ended || is_over(wait)) over.push_back(wait);
  }
  return over;
}

}  // namespace bridge
