// The part of MessagePack that a tree's nodes use. msgspec reads and writes the rest of an index,
// and msgpack-cxx would be one more thing to install before `pip install` works.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

namespace bridge::python::msgpack {

class Writer {
 public:
  std::string bytes;

  void nil() { byte(0xc0); }
  void boolean(bool value) { byte(value ? 0xc3 : 0xc2); }
  void real(double value) {
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    head(0xcb, bits, 8);
  }
  void natural(uint64_t value) {
    if (value < 128) return byte(value);
    const unsigned scale = value >> 32 ? 3 : value >> 16 ? 2 : value >> 8 ? 1 : 0;
    head(0xcc + scale, value, 1u << scale);
  }
  void integer(int64_t value) {
    const auto bits = static_cast<uint64_t>(value);
    value >= 0 ? natural(bits) : value >= -32 ? byte(bits) : head(0xd3, bits, 8);
  }
  void text(std::string_view value) {
    value.size() < 32 ? byte(0xa0 + value.size()) : sized(0xd9, value.size());
    bytes.append(value);
  }
  void binary(std::string_view value) { sized(0xc4, value.size()), bytes.append(value); }
  void array(uint64_t count) { count < 16 ? byte(0x90 + count) : counted(0xdc, count); }
  void map(uint64_t count) { count < 16 ? byte(0x80 + count) : counted(0xde, count); }

 private:
  void byte(uint64_t value) { bytes.push_back(static_cast<char>(value)); }
  void head(unsigned code, uint64_t value, unsigned size) {
    byte(code);
    while (size--) byte(value >> 8 * size);
  }
  void sized(unsigned code, uint64_t size) {
    size >> 8 ? counted(code + 1, size) : head(code, size, 1);
  }
  void counted(unsigned code, uint64_t count) {
    if (count >> 32) throw std::length_error("it has 4 Gi items or more");
    count >> 16 ? head(code + 1, count, 4) : head(code, count, 2);
  }
};

struct Token {
  enum Type { kNil, kBoolean, kNatural, kNegative, kReal, kText, kBinary, kArray, kOther } type;
  uint64_t number = 0;  // an integer's bits, or an array's count
  double real = 0;
  std::string_view bytes = {};
};

// Throws std::invalid_argument if the bytes end too soon.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : left_(bytes) {}

  bool is_at_end() const { return left_.empty(); }

  // Passes over one whole value, and gives its bytes.
  std::string_view skip() {
    const std::string_view before = left_;
    for (uint64_t values = 1; values > 0; --values) {
      const Token token = next();
      if (token.type == Token::kOther) throw std::invalid_argument("it has an unknown node");
      if (token.type == Token::kArray) values += token.number;
    }
    return before.substr(0, before.size() - left_.size());
  }

  Token next() {
    const auto code = static_cast<unsigned>(number(1));
    if (code < 0x80) return {Token::kNatural, code};
    if (code >= 0xe0) return {Token::kNegative, code | ~uint64_t{0xff}};
    if (code >> 4 == 0x9) return array(code & 15);
    if (code >> 5 == 0x5) return {Token::kText, 0, 0, take(code & 31)};
    if (code == 0xc0) return {Token::kNil};
    if (code == 0xc2 || code == 0xc3) return {Token::kBoolean, code & 1};
    if (code == 0xca) return {Token::kReal, 0, from_bits<float, uint32_t>()};
    if (code == 0xcb) return {Token::kReal, 0, from_bits<double, uint64_t>()};
    if (code - 0xc4 < 3) return {Token::kBinary, 0, 0, take(number(1u << (code - 0xc4)))};
    if (code - 0xcc < 4) return {Token::kNatural, number(1u << (code - 0xcc))};
    if (code - 0xd0 < 4) return signed_number(1u << (code - 0xd0));
    if (code - 0xd9 < 3) return {Token::kText, 0, 0, take(number(1u << (code - 0xd9)))};
    if (code - 0xdc < 2) return array(number(2u << (code - 0xdc)));
    return {Token::kOther};
  }

 private:
  void require(uint64_t size) const {
    if (size > left_.size()) throw std::invalid_argument("its index is truncated");
  }
  std::string_view take(uint64_t size) {
    require(size);
    const std::string_view taken(left_.data(), size);
    left_.remove_prefix(size);
    return taken;
  }
  uint64_t number(unsigned size) {
    uint64_t value = 0;
    for (const char byte : take(size)) value = value << 8 | static_cast<unsigned char>(byte);
    return value;
  }
  Token signed_number(unsigned size) {
    const uint64_t sign = uint64_t{1} << (8 * size - 1), bits = number(size);
    return {bits & sign ? Token::kNegative : Token::kNatural, (bits ^ sign) - sign};
  }
  Token array(uint64_t count) { return require(count), Token{Token::kArray, count}; }
  template <typename Real, typename Bits>
  double from_bits() {
    const auto bits = static_cast<Bits>(number(sizeof(Bits)));
    Real value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  std::string_view left_;
};

}  // namespace bridge::python::msgpack
