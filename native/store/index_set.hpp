// A set of table indexes, one bit each, so that visiting a few among millions is quick.
#pragma once

#include <cstdint>
#include <vector>

namespace bridge {

class IndexSet {
 public:
  void set(uint32_t index, bool value) {
    if (index / 64 >= words_.size()) words_.resize(index / 64 + 1);
    const uint64_t bit = uint64_t{1} << index % 64;
    words_[index / 64] = value ? words_[index / 64] | bit : words_[index / 64] & ~bit;
  }

  // In order, from `first` on.
  std::vector<uint32_t> list(uint32_t first = 0, size_t most = SIZE_MAX) const {
    std::vector<uint32_t> found;
    uint64_t mask = ~uint64_t{0} << first % 64;
    for (uint32_t word = first / 64; word < words_.size(); ++word, mask = ~uint64_t{0}) {
      for (uint64_t bits = words_[word] & mask; bits; bits &= bits - 1) {
        if (found.size() == most) return found;
        found.push_back(64 * word + static_cast<uint32_t>(__builtin_ctzll(bits)));
      }
    }
    return found;
  }

 private:
  std::vector<uint64_t> words_;
};

}  // namespace bridge
