// Generated from bridge/wire/dtypes.py by `python -m codegen`. Do not edit it.
// clang-format off
#pragma once

#include <cstdint>

namespace bridge {

struct NamedType {
  const char* name;
  uint64_t item_bytes;
  uint8_t code, bits;  // DLPack's; zero bits if it has none
  uint16_t lanes;
};
constexpr NamedType kNamedTypes[] = {
    {"int1", 1, 0, 1, 1},
    {"int2", 1, 0, 2, 1},
    {"int4", 1, 0, 4, 1},
    {"int8", 1, 0, 8, 1},
    {"int16", 2, 0, 16, 1},
    {"int32", 4, 0, 32, 1},
    {"int64", 8, 0, 64, 1},
    {"uint1", 1, 1, 1, 1},
    {"uint2", 1, 1, 2, 1},
    {"uint4", 1, 1, 4, 1},
    {"uint8", 1, 1, 8, 1},
    {"uint16", 2, 1, 16, 1},
    {"uint32", 4, 1, 32, 1},
    {"uint64", 8, 1, 64, 1},
    {"float16", 2, 2, 16, 1},
    {"float32", 4, 2, 32, 1},
    {"float64", 8, 2, 64, 1},
    {"bfloat16", 2, 4, 16, 1},
    {"complex32", 4, 5, 32, 1},
    {"complex64", 8, 5, 64, 1},
    {"complex128", 16, 5, 128, 1},
    {"bool", 1, 6, 8, 1},
    {"float8_e3m4", 1, 7, 8, 1},
    {"float8_e4m3", 1, 8, 8, 1},
    {"float8_e4m3b11fnuz", 1, 9, 8, 1},
    {"float8_e4m3fn", 1, 10, 8, 1},
    {"float8_e4m3fnuz", 1, 11, 8, 1},
    {"float8_e5m2", 1, 12, 8, 1},
    {"float8_e5m2fnuz", 1, 13, 8, 1},
    {"float8_e8m0fnu", 1, 14, 8, 1},
    {"float6_e2m3fn", 1, 15, 6, 1},
    {"float6_e3m2fn", 1, 16, 6, 1},
    {"float4_e2m1fn", 1, 17, 4, 1},
    {"float4_e2m1fn_x2", 1, 17, 4, 2},
    {"float128", 16, 0, 0, 0},
    {"complex256", 32, 0, 0, 0},
    {"bcomplex32", 4, 0, 0, 0},
    {"float8_e5m3fnu", 1, 0, 0, 0},
};

// An element takes `unit_bytes`, times any number that the pattern captures.
struct TypePattern {
  const char* pattern;
  uint64_t unit_bytes;
};
constexpr TypePattern kTypePatterns[] = {
    {R"((?:datetime64|timedelta64|>[Mm]8)(?:\[[0-9]{0,9}(?:[YMWDhm]|[munpfa]?s)\])?)", 8},
    {R"(>[iu](2|4|8))", 1},
    {R"(>f(2|4|8|16))", 1},
    {R"(>c(8|16|32))", 1},
    {R"(\|[SV]([0-9]{1,9}))", 1},
    {R"([<>]U([0-9]{1,8}))", 4},
};

}  // namespace bridge
