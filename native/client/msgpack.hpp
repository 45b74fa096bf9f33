// The little of MessagePack that the client needs, so that libzmq is its only dependency.
// Whatever is malformed throws a bad request.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bridge::client {

// Borrows bytes that start with one value, and reads it on demand.
class Packed {
 public:
  Packed() = default;  // nil
  explicit Packed(std::string_view bytes) : bytes_(bytes) {}

  explicit operator bool() const;  // neither nil nor false
  uint64_t number() const;         // zero for nil
  double real() const;
  std::string text(std::string_view otherwise = {}) const;
  std::vector<int64_t> numbers() const;
  Packed operator[](std::string_view key) const;  // nil if it is absent
  std::string_view encoded() const;

  // That it is a map of JSON values, and that nothing follows it.
  void check_metadata() const;

 private:
  std::string_view bytes_ = "\xc0";
};

// Writes a map.
class Fields {
 public:
  Fields& text(std::string_view key, std::string_view value);
  Fields& text_if(std::string_view key, const char* value) {
    return value ? text(key, value) : *this;
  }
  Fields& number(std::string_view key, uint64_t value);
  Fields& numbers(std::string_view key, const std::vector<int64_t>& values);
  Fields& real(std::string_view key, double value);
  Fields& flag(std::string_view key, bool value) { return raw(key, value ? "\xc3" : "\xc2"); }
  Fields& raw(std::string_view key, std::string_view encoded);
  Fields& add(const Fields& more);
  std::string encoded() const;

 private:
  std::string body_;
  uint64_t count_ = 0;
};

// The number of characters. Throws, naming `what`, unless it is UTF-8.
size_t check_utf8(std::string_view text, std::string_view what);

}  // namespace bridge::client
