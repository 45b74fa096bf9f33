// SipHash-2-4, by Aumasson and Bernstein. Without its secret, nobody can choose texts that collide.
// libsodium has it too, but would be one more thing to install before `pip install` works.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace bridge::python {

class SipHash {
 public:
  using Secret = std::array<uint64_t, 2>;

  static uint64_t of(const Secret& secret, std::string_view text) {
    SipHash state(secret);
    const uint64_t length_byte = uint64_t{text.size()} << 56;
    uint64_t word = 0;
    for (; text.size() >= sizeof word; text.remove_prefix(sizeof word)) {
      std::memcpy(&word, text.data(), sizeof word);
      state.absorb(word);
    }
    word = length_byte;
    for (size_t i = 0; i < text.size(); ++i)
      word |= uint64_t{static_cast<unsigned char>(text[i])} << 8 * i;
    state.absorb(word);
    state.c_ ^= 0xff;
    state.mix(4);
    return state.a_ ^ state.b_ ^ state.c_ ^ state.d_;
  }

 private:
  explicit SipHash(const Secret& secret)
      : a_(secret[0] ^ 0x736f6d6570736575),
        b_(secret[1] ^ 0x646f72616e646f6d),
        c_(secret[0] ^ 0x6c7967656e657261),
        d_(secret[1] ^ 0x7465646279746573) {}

  static uint64_t rotated(uint64_t word, unsigned bits) {
    return word << bits | word >> (64 - bits);
  }
  static void stir(uint64_t& sum, uint64_t& other, unsigned bits) {
    sum += other;
    other = rotated(other, bits) ^ sum;
  }
  void mix(int rounds) {
    while (rounds--) {
      stir(a_, b_, 13);
      stir(c_, d_, 16);
      a_ = rotated(a_, 32);
      stir(c_, b_, 17);
      stir(a_, d_, 21);
      c_ = rotated(c_, 32);
    }
  }
  void absorb(uint64_t word) {
    d_ ^= word;
    mix(2);
    a_ ^= word;
  }

  uint64_t a_, b_, c_, d_;
};

}  // namespace bridge::python
