// What the client needs of MessagePack beyond its library. Whatever is malformed throws a bad
// request.
#pragma once

#include <endian.h>

#include <cstring>
#include <msgpack.hpp>

#include "error.hpp"

namespace bridge::client {

using msgpack::type::object_type;

struct Output {
  void write(const char* data, size_t size) { bytes.append(data, size); }

  // The library's own `pack` would turn 1.0 into the integer 1.
  void write_double(double number) {
    uint64_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    bits = htobe64(bits);
    (bytes += '\xcb').append(reinterpret_cast<const char*>(&bits), sizeof bits);
  }

  std::string bytes;
};

inline std::string_view text_of(const msgpack::object& text) {
  return {text.via.str.ptr, text.via.str.size};
}

// Null if the map lacks that key.
inline const msgpack::object* field_of(const msgpack::object& map, std::string_view name) {
  if (map.type != object_type::MAP) throw msgpack::type_error();
  for (const auto& [key, item] : map.via.map) {
    if (key.type == object_type::STR && text_of(key) == name) return &item;
  }
  return nullptr;
}

// Calls `use` with the one value that the bytes hold. Its texts borrow from them. The value may
// have that many levels, each of which may take up to four of MessagePack's.
template <typename Use>
void parse(std::string_view bytes, const std::string& what, size_t levels, Use use) {
  constexpr size_t kZoneBytes = 1024;
  msgpack::zone zone(kZoneBytes);
  size_t end = 0;
  const size_t most = bytes.size();  // so that a false length takes no memory
  try {
    use(msgpack::unpack(
        zone, bytes.data(), bytes.size(), end, [](object_type, size_t, void*) { return true; },
        nullptr, msgpack::unpack_limit(most, most, most, most, most, 4 * levels)));
  } catch (const msgpack::depth_size_overflow&) {
    throw bad_request(what + ": nested deeper than " + std::to_string(levels) + " levels");
  } catch (const msgpack::unpack_error&) {
    throw bad_request(what + ": malformed MessagePack");
  } catch (const msgpack::type_error&) {
    throw bad_request(what + ": a field has the wrong type");
  }
  if (end != bytes.size()) throw bad_request(what + ": bytes follow the map");
}

}  // namespace bridge::client
