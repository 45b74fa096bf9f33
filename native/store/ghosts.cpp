#include "store/ghosts.hpp"

#include <iterator>
#include <utility>

namespace bridge {
namespace {

// A cache that has room for a smaller part of its keys than this gains little from any policy.
constexpr uint64_t kEvictionsPerEntry = 32;
constexpr uint64_t kMostGhosts = 16384;  // in one generation

}  // namespace

void Ghosts::remember(uint64_t place, const Ghost& ghost, uint64_t entries) {
  ++evictions_;
  if (evictions_ > kEvictionsPerEntry * entries) begin_generation();
  if (young_.size() >= kMostGhosts) halve_sample();
  if (is_sampled(place)) young_[place] = ghost;
}

std::optional<Ghost> Ghosts::recall(uint64_t place) {
  if (!is_sampled(place)) return last_recalled_;
  last_recalled_.reset();
  for (Generation* generation : {&old_, &young_}) {
    if (const auto found = generation->extract(place)) last_recalled_ = found.mapped();
  }
  return last_recalled_;
}

void Ghosts::begin_generation() {
  if (stride_ > 1 && young_.size() < kMostGhosts / 8) stride_ /= 2;
  old_ = std::exchange(young_, {});
  evictions_ = 0;
}

void Ghosts::halve_sample() {
  stride_ *= 2;
  for (Generation* generation : {&old_, &young_}) {
    for (auto at = generation->begin(); at != generation->end();)
      at = is_sampled(at->first) ? std::next(at) : generation->erase(at);
  }
}

}  // namespace bridge
