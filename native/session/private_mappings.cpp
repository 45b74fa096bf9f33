#include "session/attachment.hpp"

namespace bridge {
namespace {

constexpr uint64_t kWindowBytes = 256 << 10;  // so that one mapping serves many small blocks

// Every window of this process by its address, with its size and the original of its first byte.
// It is under the attachments' mutex, and is never destroyed.
auto& originals() {
  using Entry = std::pair<uint64_t, const std::byte*>;
  static auto* const all = new std::map<const std::byte*, Entry, std::greater<>>;
  return *all;
}

}  // namespace

// One user's pages of a window.
class PrivateMappings::Use {
 public:
  Use(std::shared_ptr<Pin> pin, uint64_t start, uint64_t end)
      : pin_(std::move(pin)),
        window_(pin_->attachment->private_mappings.take(start, end)),
        size_(end - start),
        data(window_.mapping->data() + (start - window_.offset)) {}
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { pin_->attachment->private_mappings.give_back(std::move(window_), size_); }

 private:
  const std::shared_ptr<Pin> pin_;
  Window window_;
  const uint64_t size_;

 public:
  std::byte* const data;
};

Region PrivateMappings::map(const Region& region) {
  const uint64_t at = attachment_.offset_of(region.data), start = round_down(at, page_size());
  const uint64_t end = round_up(at + std::max<uint64_t>(region.size, 1), page_size());
  auto use = std::make_shared<Use>(region.pin, start, end);
  return {use->data + (at - start), region.size, true, region.pin, use};
}

PrivateMappings::Window PrivateMappings::take(uint64_t start, uint64_t end) {
  // Whole huge pages, since only those are mapped in one step.
  const uint64_t step = end - start < kHugePageBytes ? kWindowBytes : kHugePageBytes;
  const uint64_t offset = round_down(start, step), size = round_up(end, step) - offset;
  // Even one that was cleaned may have had its pages copied since, as `mlockall` does.
  while (std::optional<Window> window = take_kept(start, end, size)) {
    if (window->clean()) return std::move(*window);
  }
  return open(offset, size);
}

auto PrivateMappings::take_kept(uint64_t start, uint64_t end, uint64_t size)
    -> std::optional<Window> {
  const Lock lock(Attachment::mutex());
  for (auto found = kept_.end(); found != kept_.begin();) {
    const uint64_t its_size = (--found)->mapping->size();
    // A small user that stayed would keep a large window from those that need it.
    if (start < found->offset || end > found->offset + its_size || its_size > 4 * size) continue;
    return remove(found);
  }
  return std::nullopt;
}

PrivateMappings::Window PrivateMappings::open(uint64_t offset, uint64_t size) const {
  const auto mapping = map_ranges(attachment_.arena_fd(), {{offset, size}}, Access::kCopyOnWrite);
  const auto forget = [mapping](Mapping*) {
    const Lock lock(Attachment::mutex());
    originals().erase(mapping->data());
  };
  Window window{offset, {mapping.get(), forget}};
  const Lock lock(Attachment::mutex());
  originals()[mapping->data()] = {size, attachment_.region_at(offset, 0, false, nullptr).data};
  return window;
}

const std::byte* PrivateMappings::mapped_from(const std::byte* data, uint64_t size) {
  const Lock lock(Attachment::mutex());
  const auto below = originals().lower_bound(data);
  if (below == originals().end()) return data;
  const auto offset = static_cast<uint64_t>(data - below->first);
  return offset + size > below->second.first ? data : below->second.second + offset;
}

const std::byte* PrivateMappings::original_of(const std::byte* data, uint64_t size) {
  const std::byte* const original = mapped_from(data, size);
  return original != data && is_unwritten(data, size) ? original : data;
}

void PrivateMappings::give_back(Window window, uint64_t used_bytes) {
  if (window.mapping->size() > kMostKeptBytes) return;
  // `take` cleans it in any case. Doing so now only frees memory sooner, and costs a system call.
  if (put_off_cleaning(window, used_bytes) || window.clean()) keep(std::move(window));
}

bool PrivateMappings::put_off_cleaning(Window& window, uint64_t used_bytes) {
  const Lock lock(Attachment::mutex());
  if (uncleaned_bytes_ + used_bytes > kMostUncleanedBytes) return false;
  uncleaned_bytes_ += used_bytes;
  window.uncleaned_bytes = used_bytes;
  return true;
}

void PrivateMappings::keep(Window window) {
  std::vector<Window> dropped;  // unmapped once the mutex is free
  const Lock lock(Attachment::mutex());
  kept_bytes_ += window.mapping->size();
  kept_.push_back(std::move(window));
  while (kept_.size() > kMostKept || kept_bytes_ > kMostKeptBytes)
    dropped.push_back(remove(kept_.begin()));
}

PrivateMappings::Window PrivateMappings::remove(std::vector<Window>::iterator kept) {
  Window window = std::move(*kept);
  kept_.erase(kept);
  kept_bytes_ -= window.mapping->size();
  uncleaned_bytes_ -= window.uncleaned_bytes;
  window.uncleaned_bytes = 0;
  return window;
}

}  // namespace bridge
