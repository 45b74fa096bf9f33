#include "text.hpp"

#include <cinttypes>
#include <cstdio>

#include "error.hpp"

namespace bridge::client {
namespace {

// Of the text's first character. Zero if that is invalid.
size_t character_bytes(std::string_view text) {
  constexpr uint32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  uint32_t point = static_cast<uint8_t>(text[0]);
  if (point < 0x80) return 1;
  const size_t size = point >= 0xf0 ? 4 : point >= 0xe0 ? 3 : 2;
  if (point < 0xc0 || point >= 0xf8 || size > text.size()) return 0;
  point &= 0x7fu >> size;
  for (const char next : text.substr(1, size - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    point = point << 6 | (next & 0x3f);
  }
  const bool is_surrogate = point >= 0xd800 && point < 0xe000;
  return point >= kLeast[size] && point <= 0x10ffff && !is_surrogate ? size : 0;
}

}  // namespace

size_t count_characters(std::string_view text, std::string_view what) {
  size_t count = 0;
  for (size_t size; !text.empty(); text.remove_prefix(size), ++count) {
    if (!(size = character_bytes(text)))
      throw bad_request(std::string(what) + ": must be valid UTF-8");
  }
  return count;
}

std::string escaped(std::string_view text, size_t most_characters) {
  std::string out;
  for (size_t left = most_characters; left && !text.empty();) {
    if (const size_t size = character_bytes(text)) {
      out += text.substr(0, size), --left;
      text.remove_prefix(size);
      continue;
    }
    const std::string escape =
        ("\\x" + hex(static_cast<uint8_t>(text[0])).substr(14)).substr(0, left);
    out += escape, left -= escape.size();
    text.remove_prefix(1);
  }
  return out;
}

std::string hex(uint64_t number) {
  char text[17];
  snprintf(text, sizeof text, "%016" PRIx64, number);
  return text;
}

}  // namespace bridge::client
