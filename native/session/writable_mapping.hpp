// A writable mapping of the whole arena, parts of which may be made private for a while.
//
// A private part shows the arena until it is written, and its writes reach nobody else. The arrays
// that lie in it keep their addresses. All but `data` and `contains` need the attachments' mutex.
#pragma once

#include <map>

#include "os/os.hpp"

namespace bridge {

// Whole pages of the arena.
struct Pages {
  static Pages around(uint64_t offset, uint64_t size) {
    return {round_down(offset, page_size()), round_up(offset + size, page_size())};
  }
  uint64_t start, end;
};

class WritableMapping : public Mapping {
 public:
  // The descriptor must outlive it.
  explicit WritableMapping(const KeptFd& arena)
      : Mapping(arena.get(), 0, file_size(arena.get()), Access::kWrite), arena_(arena) {}

  // Both are false if the system refuses for some of the pages.
  bool make_private(Pages pages);
  bool make_shared(Pages pages);  // which drops what was written

  // They are mapped again when they are next used. It does nothing if any of them is private.
  void unmap_pages(Pages pages);

  bool has_private() const { return !private_.empty(); }
  bool has_private(Pages pages) const;

 private:
  using Parts = std::map<uint64_t, uint64_t>;  // each one's start and end

  Parts::const_iterator first_ending_after(uint64_t offset) const;

  const KeptFd& arena_;
  Parts private_;
};

}  // namespace bridge
