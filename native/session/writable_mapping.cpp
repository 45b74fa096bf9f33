#include "session/writable_mapping.hpp"

#include <sys/mman.h>

#include <algorithm>

namespace bridge {

auto WritableMapping::first_ending_after(uint64_t offset) const -> Parts::const_iterator {
  const auto next = private_.upper_bound(offset);
  return next != private_.begin() && std::prev(next)->second > offset ? std::prev(next) : next;
}

bool WritableMapping::has_private(Pages pages) const {
  const auto part = first_ending_after(pages.start);
  return part != private_.end() && part->first < pages.end;
}

// A part that is private already is left alone, since it may have been written.
bool WritableMapping::make_private(Pages pages) {
  for (uint64_t at = pages.start; at < pages.end;) {
    const auto part = first_ending_after(at);
    if (part != private_.end() && part->first <= at) {
      at = part->second;
      continue;
    }
    const uint64_t end = part == private_.end() ? pages.end : std::min(pages.end, part->first);
    if (!remap(arena_.get(), at, end - at, Access::kCopyOnWrite)) return false;
    private_[at] = end;
    at = end;
  }
  return true;
}

bool WritableMapping::make_shared(Pages pages) {
  if (pages.start >= pages.end || !has_private(pages)) return true;
  if (!remap(arena_.get(), pages.start, pages.end - pages.start, Access::kWrite)) return false;
  while (has_private(pages)) {
    const auto [start, end] = *first_ending_after(pages.start);
    private_.erase(start);
    if (start < pages.start) private_[start] = pages.start;
    if (end > pages.end) private_[pages.end] = end;
  }
  return true;
}

void WritableMapping::unmap_pages(Pages pages) {
  if (!has_private(pages)) madvise(data() + pages.start, pages.end - pages.start, MADV_DONTNEED);
}

}  // namespace bridge
