"""The bytes of a tree. `protocol/data.md` describes them for other languages.

tensors' data and tables' IPC streams | the index, in MessagePack | its size, as 8 bytes
"""

from collections import OrderedDict
from typing import Annotated, Any

import msgspec

from bridge._native import Region
from bridge.errors import BadRequest
from bridge.wire.descriptor import Form
from bridge.wire.dtypes import Field
from bridge.wire.limits import MAX_DIMENSIONS, MAX_TREE_DEPTH

SCALAR = "numpy.scalar"
PLAIN = {str, float, bool, bytes, type(None)}  # these are their own nodes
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


class Assembler:
    """Gives the values that nodes stand for. A malformed one raises what Python does."""

    def __init__(self, tensors: list[Any], tables: list[Any]) -> None:
        self._tensors, self._tables = dict(enumerate(tensors)), dict(enumerate(tables))

    def each(self, nodes: list[Any], depth: int = 0) -> list[Any]:
        if depth > MAX_TREE_DEPTH:
            raise ValueError(f"it is nested deeper than {MAX_TREE_DEPTH} levels")
        tensors = self._tensors
        return [
            tensors[n] if type(n) is int else n if type(n) in PLAIN else self._value(n, depth + 1)
            for n in nodes
        ]

    def _value(self, node: Any, depth: int) -> Any:
        match node:
            case ["dict", list(keys), list(values)]:
                return dict(zip(self.each(keys, depth), self.each(values, depth), strict=True))
            case ["list", list(items)]:
                return self.each(items, depth)
            case ["tuple", list(items)]:
                return tuple(self.each(items, depth))
            case ["ordered", ["dict", *_] as plain, attributes]:
                ordered: Any = OrderedDict(self._value(plain, depth))
                if attributes is not None:
                    (ordered._metadata,) = self.each([attributes], depth)
                return ordered
            case ["int", int(number)]:
                return number
            case ["int", bytes(digits)]:
                return int.from_bytes(digits, "little", signed=True)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["table", int(position)]:
                return self._tables[position]
        raise ValueError(f"it has an unknown node, {repr(node)[:80]}")
