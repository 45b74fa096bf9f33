// Generated from bridge/wire/limits.py by `python -m codegen`. Do not edit it.
// clang-format off
#pragma once

#include <cstdint>

namespace bridge {

constexpr uint32_t kVersion = 1;
constexpr uint32_t kMaxDimensions = 64;
constexpr uint32_t kMaxBuffers = 1024;
constexpr uint32_t kMaxDetailsBytes = 1048576;
constexpr uint32_t kMaxMetadataDepth = 32;
constexpr uint32_t kMaxHeaderBytes = 1114112;
constexpr uint32_t kMaxKeyBytes = 4096;
constexpr uint32_t kMaxVersions = 32;
constexpr uint32_t kMaxSpans = 1024;
constexpr uint32_t kMaxDepth = 65536;
constexpr uint32_t kMaxGroups = 64;
constexpr uint32_t kMaxTries = 255;
constexpr uint32_t kMaxSenders = 65536;
constexpr uint32_t kMaxErrorCharacters = 4096;
constexpr uint32_t kMaxTreeDepth = 64;
constexpr uint32_t kMaxAnnotationDepth = 128;
constexpr uint32_t kTreeAlignment = 64;
constexpr uint32_t kRecordAlignment = 16;
constexpr uint32_t kPieceBytes = 4194304;
constexpr uint32_t kEagerBytes = 65536;
constexpr uint32_t kKeepAliveIdleS = 15;
constexpr uint32_t kKeepAliveProbes = 3;
constexpr uint32_t kMaxNameCharacters = 255;

}  // namespace bridge
