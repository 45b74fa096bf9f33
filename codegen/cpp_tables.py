"""The limits, element types and error codes, as C++."""

import re

from bridge import errors as python_errors
from bridge import ref
from bridge.wire import dtypes as python_dtypes
from bridge.wire import limits as python_limits

_STATUS_NAMES = {"WaitTimeout": "TIMED_OUT"}  # where `bridge.h` does not follow the class's name


def header(source: str, includes: list[str], namespace: str, body: list[str]) -> str:
    return "\n".join(
        [
            f"// Generated from {source} by `python -m codegen`. Do not edit it.",
            "// clang-format off",
            "#pragma once\n",
            *(f"#include {name}" for name in includes),
            f"\nnamespace {namespace} {{\n",
            *body,
            f"\n}}  // namespace {namespace}\n",
        ]
    )


def limits() -> str:
    values = {name: value for name, value in vars(python_limits).items() if name.isupper()}
    values["MAX_NAME_CHARACTERS"] = ref.MAX_NAME_CHARACTERS
    body = [
        f"constexpr uint32_t k{name.title().replace('_', '')} = {value};"
        for name, value in values.items()
    ]
    return header("bridge/wire/limits.py", ["<cstdint>"], "bridge", body)


def dtypes() -> str:
    body = [
        "struct NamedType {\n  const char* name;\n  uint64_t item_bytes;",
        "  uint8_t code, bits;  // DLPack's; zero bits if it has none\n  uint16_t lanes;\n};",
        "constexpr NamedType kNamedTypes[] = {",
    ]
    for name, size in python_dtypes.NAMED.items():
        code, bits, lanes = python_dtypes.DLPACK_TYPES.get(name, (0, 0, 0))
        body.append(f'    {{"{name}", {size}, {code}, {bits}, {lanes}}},')
    body += [
        "};\n",
        "// An element takes `unit_bytes`, times any number that the pattern captures.",
        "struct TypePattern {\n  const char* pattern;\n  uint64_t unit_bytes;\n};",
        "constexpr TypePattern kTypePatterns[] = {",
        *(f'    {{R"({pattern})", {unit}}},' for pattern, unit in python_dtypes.PATTERNS.items()),
        "};",
    ]
    return header("bridge/wire/dtypes.py", ["<cstdint>"], "bridge", body)


def errors() -> str:
    body = [
        "struct ErrorCode {\n  bridge_status status;\n  const char* code;\n};",
        "constexpr ErrorCode kErrorCodes[] = {",
        f'    {{BRIDGE_INTERNAL_ERROR, "{python_errors.BridgeError.code}"}},',
    ]
    for error in python_errors.BridgeError.__subclasses__():
        name = _STATUS_NAMES.get(error.__name__) or re.sub(r"\B([A-Z])", r"_\1", error.__name__)
        body.append(f'    {{BRIDGE_{name.upper()}, "{error.code}"}},')
    return header("bridge/errors.py", ['"bridge.h"'], "bridge", [*body, "};"])
