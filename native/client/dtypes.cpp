#include "dtypes.hpp"

#include <map>
#include <regex>

#include "error.hpp"

namespace bridge::client {
namespace {

using Types = std::map<std::string, dlpack::DataType>;

const Types& dlpack_types() {
  static const Types* const types = [] {
    auto* made = new Types{{"bfloat16", {4, 16, 1}},      {"bool", {6, 8, 1}},
                           {"float6_e2m3fn", {15, 6, 1}}, {"float6_e3m2fn", {16, 6, 1}},
                           {"float4_e2m1fn", {17, 4, 1}}, {"float4_e2m1fn_x2", {17, 4, 2}}};
    const auto sized = [&](const char* name, uint8_t code, int least, int most) {
      for (int bits = least; bits <= most; bits *= 2)
        (*made)[name + std::to_string(bits)] = {code, static_cast<uint8_t>(bits), 1};
    };
    sized("int", 0, 1, 64), sized("uint", 1, 1, 64);
    sized("float", 2, 16, 64), sized("complex", 5, 32, 128);
    uint8_t code = 7;
    for (const std::string name :
         {"e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"})
      (*made)["float8_" + name] = {code++, 8, 1};
    return made;
  }();
  return *types;
}

}  // namespace

uint64_t item_bytes(const std::string& dtype) {
  if (const auto found = dlpack_types().find(dtype); found != dlpack_types().end())
    return (found->second.bits * found->second.lanes + 7u) / 8;
  for (const auto& [name, size] : {std::pair{"float128", 16u},
                                   {"complex256", 32u},
                                   {"bcomplex32", 4u},
                                   {"float8_e5m3fnu", 1u}}) {
    if (dtype == name) return size;
  }
  static const auto* const others =
      new std::regex(R"((?:datetime64|timedelta64|>[Mm]8)(?:\[\d{0,9}(?:[YMWDhm]|[munpfa]?s)\])?)"
                     R"(|>[iu](2|4|8)|>f(2|4|8|16)|>c(8|16|32)|\|[SV](\d{1,9})|[<>]U(\d{1,8}))");
  if (std::smatch match; dtype.size() < 32 && std::regex_match(dtype, match, *others)) {
    for (size_t group = 1; group < match.size(); ++group) {
      if (match[group].matched) return std::stoul(match[group]) * (group == 5 ? 4 : 1);
    }
    return 8;
  }
  throw Error(BRIDGE_UNSUPPORTED_TYPE,
              "dtype: '" + dtype.substr(0, 80) + "' is not an element type such as 'float32'");
}

dlpack::DataType dlpack_type(const std::string& dtype) {
  const auto found = dlpack_types().find(dtype);
  if (found != dlpack_types().end()) return found->second;
  throw Error(BRIDGE_UNSUPPORTED_TYPE, "DLPack has no " + dtype + ": import it as a view");
}

const char* name_of(dlpack::DataType type) {
  for (const auto& [name, own] : dlpack_types()) {
    if (own.code == type.code && own.bits == type.bits && own.lanes == type.lanes)
      return name.c_str();
  }
  throw Error(BRIDGE_UNSUPPORTED_TYPE, "dtype: no such DLPack type");
}

}  // namespace bridge::client
