#include "msgpack.hpp"

#include <cmath>
#include <cstring>

#include "error.hpp"

namespace bridge::client {
namespace {

constexpr int kMaxMetadataDepth = 32;

enum class Type { kNil, kBool, kInteger, kReal, kText, kBytes, kArray, kMap };

struct Head {
  Type type;
  uint64_t value = 0;  // a boolean, an integer, or how many values follow
  double real = 0;
  std::string_view bytes = {};
};

std::string_view take(std::string_view& rest, uint64_t size) {
  if (size > rest.size()) throw bad_request("malformed MessagePack: it ends too soon");
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size);
  return taken;
}

uint64_t take_number(std::string_view& rest, int size) {
  uint64_t value = 0;
  for (const char byte : take(rest, static_cast<uint64_t>(size)))
    value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

template <typename To, typename From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

Head take_head(std::string_view& rest) {
  const int tag = static_cast<int>(take_number(rest, 1));
  const auto from = [&](int first) { return static_cast<uint64_t>(tag - first); };
  const auto sized = [&](int first) { return take_number(rest, 1 << (tag - first)); };
  if (tag < 0x80) return {Type::kInteger, from(0)};
  if (tag < 0x90) return {Type::kMap, 2 * from(0x80)};
  if (tag < 0xa0) return {Type::kArray, from(0x90)};
  if (tag < 0xc0) return {Type::kText, 0, 0, take(rest, from(0xa0))};
  if (tag >= 0xe0) return {Type::kInteger, from(0x100)};
  if (tag == 0xc0) return {Type::kNil};
  if (tag == 0xc2 || tag == 0xc3) return {Type::kBool, from(0xc2)};
  if (tag >= 0xc4 && tag <= 0xc6) return {Type::kBytes, 0, 0, take(rest, sized(0xc4))};
  if (tag == 0xca) return {Type::kReal, 0, same_bits<float>(static_cast<uint32_t>(sized(0xc8)))};
  if (tag == 0xcb) return {Type::kReal, 0, same_bits<double>(sized(0xc8))};
  if (tag >= 0xcc && tag <= 0xcf) return {Type::kInteger, sized(0xcc)};
  if (tag >= 0xd0 && tag <= 0xd3) {
    const uint64_t sign = uint64_t{1} << ((8 << (tag - 0xd0)) - 1);
    return {Type::kInteger, (sized(0xd0) ^ sign) - sign};
  }
  if (tag >= 0xd9 && tag <= 0xdb) return {Type::kText, 0, 0, take(rest, sized(0xd9))};
  if (tag == 0xdc || tag == 0xdd) return {Type::kArray, sized(0xdb)};
  if (tag >= 0xde) return {Type::kMap, 2 * sized(0xdd)};
  throw bad_request("malformed MessagePack: the protocol has no extension types");
}

Head take_head(std::string_view& rest, Type expected) {
  const Head head = take_head(rest);
  if (head.type != expected && head.type != Type::kNil)
    throw bad_request("malformed message: a field has the wrong type");
  return head;
}

Head peek(std::string_view bytes, Type expected) { return take_head(bytes, expected); }

uint64_t children(const Head& head) {
  return head.type == Type::kArray || head.type == Type::kMap ? head.value : 0;
}

void skip(std::string_view& rest) {
  for (uint64_t left = 1; left; --left) left += children(take_head(rest));
}

void check_json(std::string_view& rest, int depth, bool is_key) {
  if (depth > kMaxMetadataDepth) throw bad_request("metadata: nested deeper than 32 levels");
  const Head head = take_head(rest);
  if (is_key && head.type != Type::kText) throw bad_request("metadata: keys must be strings");
  if (head.type == Type::kBytes || !std::isfinite(head.real) || (!depth && head.type != Type::kMap))
    throw bad_request("metadata: expected a map of JSON values");
  check_utf8(head.bytes, "metadata");
  for (uint64_t i = 0; i < children(head); ++i)
    check_json(rest, depth + 1, head.type == Type::kMap && i % 2 == 0);
}

void put(std::string& out, int tag, uint64_t value, int size) {
  out += static_cast<char>(tag);
  while (size--) out += static_cast<char>(value >> 8 * size);
}

// Of a text, an array or a map.
void put_length(std::string& out, int short_tag, uint64_t short_limit, int long_tag, uint64_t n) {
  n < short_limit ? put(out, short_tag + static_cast<int>(n), 0, 0) : put(out, long_tag, n, 4);
}

void put_text(std::string& out, std::string_view text) {
  put_length(out, 0xa0, 32, 0xdb, text.size());
  out += text;
}

void put_number(std::string& out, uint64_t value) {
  if (value < 0x80) return put(out, static_cast<int>(value), 0, 0);
  const int width = value >> 32 ? 3 : value >> 16 ? 2 : 1;
  put(out, 0xcc + width, value, 1 << width);
}

}  // namespace

Packed::operator bool() const { return bytes_.at(0) != '\xc0' && bytes_[0] != '\xc2'; }

uint64_t Packed::number() const { return peek(bytes_, Type::kInteger).value; }

double Packed::real() const { return peek(bytes_, Type::kReal).real; }

std::string Packed::text(std::string_view otherwise) const {
  return std::string(*this ? peek(bytes_, Type::kText).bytes : otherwise);
}

std::vector<int64_t> Packed::numbers() const {
  std::string_view rest = bytes_;
  std::vector<int64_t> values;
  for (uint64_t left = take_head(rest, Type::kArray).value; left; --left)
    values.push_back(static_cast<int64_t>(take_head(rest, Type::kInteger).value));
  return values;
}

Packed Packed::operator[](std::string_view key) const {
  std::string_view rest = bytes_;
  for (uint64_t left = take_head(rest, Type::kMap).value; left; left -= 2) {
    if (take_head(rest, Type::kText).bytes == key) return Packed(rest);
    skip(rest);
  }
  return {};
}

std::string_view Packed::encoded() const {
  std::string_view rest = bytes_;
  skip(rest);
  return bytes_.substr(0, bytes_.size() - rest.size());
}

void Packed::check_metadata() const {
  std::string_view rest = bytes_;
  check_json(rest, 0, false);
  if (!rest.empty()) throw bad_request("metadata: bytes follow the map");
}

Fields& Fields::raw(std::string_view key, std::string_view encoded) {
  put_text(body_, key);
  body_ += encoded;
  ++count_;
  return *this;
}

Fields& Fields::text(std::string_view key, std::string_view value) {
  check_utf8(value, key);
  put_text(raw(key, {}).body_, value);
  return *this;
}

Fields& Fields::number(std::string_view key, uint64_t value) {
  put_number(raw(key, {}).body_, value);
  return *this;
}

Fields& Fields::numbers(std::string_view key, const std::vector<int64_t>& values) {
  put_length(raw(key, {}).body_, 0x90, 16, 0xdd, values.size());
  for (const int64_t value : values) {
    const auto bits = static_cast<uint64_t>(value);
    value < 0 ? put(body_, 0xd3, bits, 8) : put_number(body_, bits);
  }
  return *this;
}

Fields& Fields::real(std::string_view key, double value) {
  put(raw(key, {}).body_, 0xcb, same_bits<uint64_t>(value), 8);
  return *this;
}

Fields& Fields::add(const Fields& more) {
  body_ += more.body_;
  count_ += more.count_;
  return *this;
}

std::string Fields::encoded() const {
  std::string out;
  put_length(out, 0x80, 16, 0xdf, count_);
  return out + body_;
}

size_t check_utf8(std::string_view text, std::string_view what) {
  constexpr uint32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  size_t count = 0;
  for (size_t at = 0; at < text.size(); ++count) {
    uint32_t point = static_cast<uint8_t>(text[at++]);
    if (point < 0x80) continue;
    const int more = point >= 0xf0 ? 3 : point >= 0xe0 ? 2 : 1;
    bool valid = point >= 0xc0 && point < 0xf8;
    point &= 0x3fu >> more;
    for (int i = 0; valid && i < more; ++i, ++at) {
      valid = at < text.size() && (text[at] & 0xc0) == 0x80;
      if (valid) point = point << 6 | (text[at] & 0x3f);
    }
    if (!valid || point < kLeast[more] || point > 0x10ffff || (point & ~0x7ffu) == 0xd800)
      throw bad_request(std::string(what) + ": must be valid UTF-8");
  }
  return count;
}

}  // namespace bridge::client
