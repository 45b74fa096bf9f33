#include "session/attachment.hpp"

namespace bridge {

CacheOps::CacheOps(Attachment& attachment)
    : attachment_(attachment), table_(attachment.table), index_(attachment.table) {}

HandleId CacheOps::find(uint32_t cache, std::string_view key, bool is_use) const {
  attachment_.require_worker();
  const HandleId handle = index_.find(CacheIndex::place_for(cache, key), key);
  if (is_use) count_use(cache, handle);
  return handle;
}

std::vector<std::pair<uint32_t, HandleId>> CacheOps::versions(uint32_t cache,
                                                              std::string_view key) const {
  std::vector<std::pair<uint32_t, HandleId>> found;
  for (uint32_t version = 0; version < most_versions(cache); ++version) {
    if (const HandleId handle = find(versioned(cache, version), key, false))
      found.emplace_back(version, handle);
  }
  return found;
}

void CacheOps::count_use(uint32_t cache, HandleId handle) const {
  CacheCounts& counts = table_.cache(cache);
  (handle ? counts.hits : counts.misses).fetch_add(1, std::memory_order_relaxed);
  if (handle && table_.in_range(handle)) table_.touch(handle, true);
}

void CacheOps::insert(HandleId handle) {
  Handles& handles = attachment_.handles;
  if (!handles.is_open(handle)) return;
  const Slot& slot = table_.slot(handle);
  const uint64_t place = slot.place.load();
  if (!is_cached(place) || is_settled(slot.call.load())) return;
  const auto content = table_.read(handle);
  if (!content || !handles.is_open(handle)) return;  // it has been evicted already
  for (const HandleId old : index_.insert(handle, place, content->descriptor.key))
    handles.close_regardless(old, Ending::kReplaced);
}

bool CacheOps::erase(uint32_t cache, std::string_view key) {
  attachment_.require_worker();
  bool had_entry = false;
  for (uint32_t version = 0; version < most_versions(cache); ++version) {
    const uint64_t place = CacheIndex::place_for(versioned(cache, version), key);
    for (const HandleId handle : index_.erase(place, key)) {
      // Of an erase and a take, only the one that closes it has had it.
      const bool has_closed = attachment_.handles.close_regardless(handle, Ending::kClosed);
      had_entry |= has_closed && !version;
    }
  }
  return had_entry;
}

}  // namespace bridge
