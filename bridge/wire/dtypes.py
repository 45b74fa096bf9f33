"""The names of element types, and their sizes. Needs no NumPy, so the worker can check them."""

import re
from typing import NamedTuple

import msgspec

from bridge.errors import BadRequest, UnsupportedType


class DLType(NamedTuple):
    code: int
    bits: int
    lanes: int = 1


_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

# An element narrower than a byte is stored in a byte of its own.
DLPACK_TYPES = {
    **{f"int{bits}": DLType(0, bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": DLType(1, bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": DLType(2, bits) for bits in (16, 32, 64)},
    "bfloat16": DLType(4, 16),
    **{f"complex{bits}": DLType(5, bits) for bits in (32, 64, 128)},
    "bool": DLType(6, 8),
    **{f"float8_{name}": DLType(code, 8) for code, name in enumerate(_FLOAT8, start=7)},
    "float6_e2m3fn": DLType(15, 6),
    "float6_e3m2fn": DLType(16, 6),
    "float4_e2m1fn": DLType(17, 4),
    "float4_e2m1fn_x2": DLType(17, 4, 2),
}
DLPACK_NAMES: dict[tuple[int, int, int], str] = {v: name for name, v in DLPACK_TYPES.items()}

# Types with no DLPack code go by the name that NumPy prints for them.
_OTHER_SIZES = {"float128": 16, "complex256": 32, "bcomplex32": 4, "float8_e5m3fnu": 1}
# The size of each type that has a name of its own.
NAMED = {name: (t.bits * t.lanes + 7) // 8 for name, t in DLPACK_TYPES.items()} | _OTHER_SIZES
# The rest have a parameter. Each element takes this many bytes, times any number that is captured.
# The C client uses these patterns too, so they keep to what `std::regex` also reads.
PATTERNS = {
    r"(?:datetime64|timedelta64|>[Mm]8)(?:\[[0-9]{0,9}(?:[YMWDhm]|[munpfa]?s)\])?": 8,
    r">[iu](2|4|8)": 1,
    r">f(2|4|8|16)": 1,
    r">c(8|16|32)": 1,
    r"\|[SV]([0-9]{1,9})": 1,
    r"[<>]U([0-9]{1,8})": 4,
}


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One member of a structured type, whose own name is `|V` and its size."""

    name: str
    dtype: str
    offset: int
    shape: tuple[int, ...] = ()
    fields: "tuple[Field, ...] | None" = None
    title: str | None = None
    aligned: bool = False  # its type was laid out as a C compiler would, and NumPy remembers that


def item_bytes(dtype: str) -> int:
    """The size of one element. Raises for any name that is not plain data, such as `object`."""
    if size := NAMED.get(dtype):
        return size
    for pattern, unit in PATTERNS.items():
        if match := re.fullmatch(pattern, dtype):
            return unit * int(match[1]) if match.groups() else unit
    raise UnsupportedType(
        f"dtype: {dtype[:80]!r} is not a supported element type; "
        "convert the data to one that is, such as 'float32'"
    )


def is_narrow(dtype: str) -> bool:
    known = DLPACK_TYPES.get(dtype)
    return known is not None and known.bits * known.lanes < 8


def check_fields(dtype: str, fields: tuple[Field, ...]) -> None:
    """Check that a peer's structured type has its members inside it."""
    if not dtype.startswith("|V"):
        raise BadRequest(f"fields: only a '|V' dtype has them, not {dtype!r}")
    if len({field.name for field in fields}) != len(fields):
        raise BadRequest("fields: a name occurs twice")
    for field in fields:
        size = item_bytes(field.dtype)
        for extent in field.shape:
            size *= extent
        if min((field.offset, *field.shape)) < 0 or field.offset + size > item_bytes(dtype):
            raise BadRequest(f"fields: {field.name[:80]!r} lies outside its {dtype} element")
        if field.fields is not None:
            check_fields(field.dtype, field.fields)
