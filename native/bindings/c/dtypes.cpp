#include "dtypes.hpp"

#include <regex>

#include "error.hpp"
#include "generated/dtypes.hpp"

namespace bridge::client {
namespace {

const NamedType* named(const std::string& dtype) {
  for (const NamedType& type : kNamedTypes) {
    if (dtype == type.name) return &type;
  }
  return nullptr;
}

}  // namespace

uint64_t item_bytes(const std::string& dtype) {
  if (const NamedType* type = named(dtype)) return type->item_bytes;
  static const auto* const patterns = [] {  // never destroyed, since a thread may outlive `main`
    auto* compiled = new std::vector<std::pair<std::regex, uint64_t>>;
    for (const auto& [pattern, unit_bytes] : kTypePatterns)
      compiled->emplace_back(pattern, unit_bytes);
    return compiled;
  }();
  for (const auto& [pattern, unit_bytes] : *patterns) {
    if (std::smatch match; dtype.size() < 32 && std::regex_match(dtype, match, pattern))
      return unit_bytes * (match.size() > 1 ? std::stoul(match[1]) : 1);
  }
  throw Error(BRIDGE_UNSUPPORTED_TYPE,
              "dtype: '" + dtype.substr(0, 80) + "' is not an element type such as 'float32'");
}

dlpack::DataType dlpack_type(const std::string& dtype) {
  if (const NamedType* type = named(dtype); type && type->bits)
    return {type->code, type->bits, type->lanes};
  throw Error(BRIDGE_UNSUPPORTED_TYPE, "DLPack has no " + dtype + ": import it as a view");
}

const char* name_of(dlpack::DataType wanted) {
  for (const NamedType& type : kNamedTypes) {
    if (type.bits && type.code == wanted.code && type.bits == wanted.bits &&
        type.lanes == wanted.lanes)
      return type.name;
  }
  throw Error(BRIDGE_UNSUPPORTED_TYPE, "dtype: no such DLPack type");
}

}  // namespace bridge::client
