// Copy-on-write mappings of the arena, which are kept so that later imports take no page faults.
//
// Such a mapping shows the arena's later contents in every page that it has not written itself.
// Each has one user at a time, and the pages that it wrote are dropped before the next user comes.
#pragma once

#include "os/private_pages.hpp"
#include "session/region.hpp"

namespace bridge {

class Attachment;

class PrivateMappings {
 public:
  // Of those that nobody uses. The size bounds their page tables, at a 512th of it.
  static constexpr size_t kMostKept = 64;
  static constexpr uint64_t kMostKeptBytes = uint64_t{4} << 30;
  // How much they may have of pages that their last users could have written.
  static constexpr uint64_t kMostUncleanedBytes = 4 << 20;

  explicit PrivateMappings(const Attachment& attachment) : attachment_(attachment) {}

  // The same bytes, where a write reaches nobody else. Throws std::system_error.
  Region map(const Region& region);
  // Where these bytes are in a mapping of the whole arena, if they are in a copy-on-write one and
  // have not been written. Otherwise `data` itself. The caller keeps them alive.
  static const std::byte* original_of(const std::byte* data, uint64_t size);
  // The same whether or not they have been written.
  static const std::byte* mapped_from(const std::byte* data, uint64_t size);

 private:
  struct Window {
    uint64_t offset = 0;  // in the arena
    std::shared_ptr<Mapping> mapping;
    WrittenPages written = {};
    uint64_t uncleaned_bytes = 0;  // while it is kept

    bool clean() { return written.drop(mapping->data(), mapping->size()); }
  };
  class Use;

  Window take(uint64_t start, uint64_t end);
  std::optional<Window> take_kept(uint64_t start, uint64_t end, uint64_t size);
  Window open(uint64_t offset, uint64_t size) const;
  void give_back(Window window, uint64_t used_bytes);
  bool put_off_cleaning(Window& window, uint64_t used_bytes);
  void keep(Window window);
  Window remove(std::vector<Window>::iterator kept);  // needs the attachments' mutex

  const Attachment& attachment_;
  std::vector<Window> kept_;  // the latest is last; under the attachments' mutex
  uint64_t kept_bytes_ = 0;
  uint64_t uncleaned_bytes_ = 0;
};

}  // namespace bridge
