"""The bytes of a tree. `protocol/data.md` describes them for other languages.

tensors' data and tables' IPC streams | the index, in MessagePack | its size, as 8 bytes
"""

from typing import Annotated, Any

import msgspec

from bridge.errors import BadRequest
from bridge.wire.descriptor import Form, encode
from bridge.wire.dtypes import Field
from bridge.wire.limits import MAX_DIMENSIONS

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
    root: msgspec.Raw  # its node, which native code reads
    types: list[TensorType] = []
    # One entry for each tensor
    type_of: list[_Count] = []
    shapes: list[_Axes] = []
    offsets: list[_Count] = []
    strides: dict[_Count, _Axes] = {}  # in bytes, for those that are not row-major
    tables: list[Table] = []
    annotations: msgspec.Raw | msgspec.UnsetType = msgspec.UNSET  # native code reads these too
    has_repeats: bool = False


unpack = msgspec.msgpack.Decoder(Index).decode


def pack(index: Index) -> bytes:
    encoded = encode(index)
    return encoded + len(encoded).to_bytes(_SIZE_BYTES, "little")


def root_of(node: Any) -> msgspec.Raw:
    try:
        return msgspec.Raw(encode(node))
    except UnicodeError as error:
        raise BadRequest(f"a tree's strings must be valid Unicode: {error}") from None


def integer_node(x: int) -> list[Any]:
    if -(1 << 63) <= x < 1 << 64:
        return ["int", int(x)]
    return ["int", x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)]


def long_integer(digits: bytes) -> int:
    return int.from_bytes(digits, "little", signed=True)


def invalid(cause: object) -> BadRequest:
    return BadRequest(f"the handle does not hold a valid tree: {cause}")
