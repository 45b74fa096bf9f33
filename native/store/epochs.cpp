#include "store/epochs.hpp"

#include <algorithm>

namespace bridge {
namespace {

constexpr uint64_t kEntriesPerNewest = 100;
constexpr uint64_t kEntriesPerLap = 16;
constexpr double kWeightOfLatest = 1.0 / 32;  // in the share of lapped keys
constexpr double kMostLappedShare = 1.0 / 8;

uint64_t one_in(uint64_t part, uint64_t entries) { return std::max<uint64_t>(entries / part, 1); }

}  // namespace

void Epochs::note_added(HandleId handle, uint64_t entries) {
  const std::optional<Ghost> ghost = ghosts_.recall(table_.slot(handle).place.load());
  if (!ghost) return;
  if (ghost->earlier_use_ns) note_lap(ghost->earlier_use_ns, entries);
  lapped_share_ += kWeightOfLatest * (is_lapped(ghost->last_use_ns) - lapped_share_);

  newest_.push_back({handle, ghost->last_use_ns});
  while (newest_.size() > one_in(kEntriesPerNewest, entries)) {
    others_.push_back(newest_.front());
    newest_.pop_front();
  }
  if (others_.size() > 2 * entries) {
    const auto is_stale = [&](const Returned& own) { return !is_unused(own.handle); };
    others_.erase(std::remove_if(others_.begin(), others_.end(), is_stale), others_.end());
  }
}

void Epochs::note_evicted(HandleId handle, uint64_t earlier_use_ns, uint64_t entries) {
  const Ghost ghost{table_.last_use(handle), earlier_use_ns};
  ghosts_.remember(table_.slot(handle).place.load(), ghost, entries);
}

void Epochs::note_lap(uint64_t began_ns, uint64_t entries) {
  const uint64_t needed = one_in(kEntriesPerLap, entries);
  laps_.push(began_ns);
  while (laps_.size() > needed) laps_.pop();
  if (laps_.size() == needed) lapped_before_ns_ = laps_.top();
}

std::optional<Epochs::Returned> Epochs::pop_returned(
    uint64_t rival_ns, const std::function<bool(HandleId)>& must_stay) {
  if (lapped_share_ > kMostLappedShare || is_lapped(rival_ns)) others_.clear();
  for (auto at = others_.end(); at != others_.begin();) {
    --at;
    const Returned returned = *at;
    const bool is_candidate = is_unused(returned.handle);
    if (is_candidate && must_stay(returned.handle)) continue;
    at = others_.erase(at);
    if (is_candidate) return returned;
  }
  return std::nullopt;
}

// Whether it is still an entry, and has had no hit.
bool Epochs::is_unused(HandleId handle) const {
  return is_live(table_.slot(handle).state.load(), handle) && table_.hits(handle) == 0;
}

}  // namespace bridge
