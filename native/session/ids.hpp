// A handle's public id: 16 hex digits of its arena's id, then 16 of the handle.
#pragma once

#include <array>
#include <charconv>
#include <string_view>

#include "table/table.hpp"

namespace bridge {

constexpr size_t kHexDigits = 16;

inline bool is_id(std::string_view text) {
  bool is_hex = text.size() == 2 * kHexDigits;
  for (const char c : text) is_hex &= (c >= '0' && c <= '9') || (c >= 'a' && c <= 'f');
  return is_hex;
}

inline std::array<char, 2 * kHexDigits> format_id(uint64_t arena_id, HandleId handle) {
  std::array<char, 2 * kHexDigits> text;
  for (size_t i = kHexDigits; i-- > 0; arena_id >>= 4, handle >>= 4) {
    text[i] = "0123456789abcdef"[arena_id & 15];
    text[kHexDigits + i] = "0123456789abcdef"[handle & 15];
  }
  return text;
}

// Takes text that `is_id`. Gives zero, which is never a handle, for another arena's.
inline HandleId parse_id(uint64_t arena_id, std::string_view text) {
  const auto number = [&](size_t first) {
    uint64_t value = 0;
    for (const char c : text.substr(first, kHexDigits))
      value = value << 4 | static_cast<uint64_t>(c <= '9' ? c - '0' : c - 'a' + 10);
    return value;
  };
  return number(0) == arena_id ? number(kHexDigits) : 0;
}

}  // namespace bridge
