// Reads the start of a built value's manifest, which bridge/wire/manifest.py defines.
#pragma once

#include <optional>
#include <string_view>

#include "msgpack.hpp"

namespace bridge::python {

struct ManifestHead {
  std::string_view fingerprint;
  bool has_conditions;  // it can expire, or it has inputs
};

// Nothing for a value that was published. A manifest is the first field of a handle's details.
inline std::optional<ManifestHead> manifest_head(std::string_view details) {
  constexpr std::string_view kField =
      "\xa5"
      "built";
  if (details.size() <= kField.size() || details.substr(1, kField.size()) != kField) return {};
  msgpack::Reader reader(details.substr(1 + kField.size()));
  if (reader.next().type != msgpack::Token::kArray) return {};
  reader.skip();  // function
  const std::string_view fingerprint = reader.next().bytes;
  reader.skip();  // built_at
  reader.skip();  // duration_s
  const bool can_expire = reader.next().type != msgpack::Token::kNil;
  const bool has_inputs = reader.next().number != 0;
  return ManifestHead{fingerprint, can_expire || has_inputs};
}

}  // namespace bridge::python
