"""The bytes of a tree. `docs/wire.md` describes them for other languages.

tensors' data | tables' IPC streams | the index, in MessagePack | its size, as 8 bytes
"""

from collections import OrderedDict
from typing import Annotated, Any

import msgspec

from bridge._native import Region
from bridge.descriptor import MAX_DIMENSIONS, Form
from bridge.dtypes import Field
from bridge.errors import BadRequest

MAX_DEPTH = 64
SCALAR = "numpy.scalar"
_SIZE_BYTES = 8

_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_Axes = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class TensorType(msgspec.Struct, frozen=True, omit_defaults=True):
    dtype: str
    fields: tuple[Field, ...] | None = None
    framework: str | None = None
    uuid: str | None = None  # of the GPU that it was on


class Table(msgspec.Struct, omit_defaults=True):
    offset: _Count
    size_bytes: _Count
    form: Form = "table"
    framework: str | None = None


class Index(msgspec.Struct, omit_defaults=True):
    root: Any
    types: list[TensorType] = []
    # One entry for each tensor
    type_of: list[_Count] = []
    shapes: list[_Axes] = []
    offsets: list[_Count] = []
    strides: dict[_Count, _Axes] = {}  # in bytes, for those that are not row-major
    tables: list[Table] = []


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Index).decode


def pack(index: Index) -> bytes:
    try:
        encoded = _encode(index)
    except UnicodeError as error:
        raise BadRequest(f"a tree's strings must be valid Unicode: {error}") from None
    return encoded + len(encoded).to_bytes(_SIZE_BYTES, "little")


def unpack(region: Region) -> Index:
    data = memoryview(region)
    size = int.from_bytes(data[-_SIZE_BYTES:], "little")
    if size + _SIZE_BYTES > len(data):
        raise ValueError(f"its index takes {size} bytes of {len(data)}")
    return _decode(data[-_SIZE_BYTES - size : -_SIZE_BYTES])


def assemble(root: Any, tensors: list[Any], tables: list[Any]) -> Any:
    """The value that a node stands for. A malformed one raises what Python does."""

    def each(nodes: list[Any], depth: int) -> list[Any]:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested deeper than {MAX_DEPTH} levels")
        return [
            tensors[n] if type(n) is int else value_of(n, depth) if type(n) is list else n
            for n in nodes
        ]

    def value_of(node: list[Any], depth: int) -> Any:
        match node:
            case ["dict", list(keys), list(values)]:
                return dict(zip(each(keys, depth + 1), each(values, depth + 1), strict=True))
            case ["list", list(items)]:
                return each(items, depth + 1)
            case ["tuple", list(items)]:
                return tuple(each(items, depth + 1))
            case ["ordered", ["dict", *_] as plain, attributes]:
                ordered: Any = OrderedDict(value_of(plain, depth))
                if attributes is not None:
                    (ordered._metadata,) = each([attributes], depth + 1)
                return ordered
            case ["int", int(number)]:
                return number
            case ["int", bytes(digits)]:
                return int.from_bytes(digits, "little", signed=True)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["table", int(position)]:
                return tables[position]
        raise ValueError(f"it has an unknown node, {repr(node)[:80]}")

    return each([root], 0)[0]
