"""Lets pyarrow read in place an IPC stream that is stored in several buffers.

pyarrow wants each message's body in one piece, and finds a column in it by an offset in the
message's header. So it is given a body that reaches from the lowest of the columns to the highest,
and a header whose offsets lead to them. Arrow's `Message.fbs` defines these fields.
"""

import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from bridge._native import Region
from bridge.wire.buffers import Buffers

_PREFIX = struct.Struct("<Ii")  # a marker, and the size of the header
_BUFFER = struct.Struct("<qq")  # an offset in the body, and a size

# Fields, by their numbers in their FlatBuffers tables
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3  # of a Message
_DATA = 1  # of a DictionaryBatch
_BUFFERS = 2  # of a RecordBatch
_IS_DICTIONARY = 2  # a type of header


class ScatteredStream:
    """A file for pyarrow, which reads each prefix, header and body by itself."""

    closed = False

    def __init__(self, regions: Sequence[Region]) -> None:
        self._pieces = deque(_pieces(Buffers(regions)))

    def read(self, size_bytes: int) -> Any:
        if not (size_bytes and self._pieces):
            return b""
        piece = self._pieces.popleft()
        if size_bytes < piece.size:
            self._pieces.appendleft(piece.slice(size_bytes))
        return piece.slice(0, min(size_bytes, piece.size))


def _pieces(buffers: Buffers) -> Iterator[Any]:
    offset = 0
    while True:
        prefix = _copy_of(buffers, offset, _PREFIX.size)
        yield pa.py_buffer(prefix)
        _, header_bytes = _PREFIX.unpack(prefix)
        if not header_bytes:
            return
        header = _Header(_copy_of(buffers, offset + _PREFIX.size, header_bytes))
        offset += _PREFIX.size + header_bytes
        body_bytes = header.body_bytes
        body = _gather(header, buffers, offset) if body_bytes else None
        yield pa.py_buffer(header.data)
        if body is not None:
            yield body
        offset += body_bytes


def _copy_of(buffers: Buffers, offset: int, size_bytes: int) -> bytearray:
    return bytearray().join(map(memoryview, buffers.slices(offset, size_bytes)))


def _gather(header: "_Header", buffers: Buffers, body_offset: int) -> Any:
    """Gives the body, and changes the header to suit it."""
    regions = list(buffers.slices(body_offset, header.body_bytes))
    lowest = min(region.address for region in regions)
    size_bytes = max(region.address + region.size for region in regions) - lowest
    for entry in header.buffer_entries():
        offset, length = _BUFFER.unpack_from(header.data, entry)
        address = lowest
        if length:
            (column,) = buffers.slices(body_offset + offset, length)
            address = column.address
        _BUFFER.pack_into(header.data, entry, address - lowest, length)
    header.body_bytes = size_bytes
    return pa.foreign_buffer(lowest, size_bytes, buffers.regions)


class _Header:
    def __init__(self, data: bytearray) -> None:
        self.data = data
        self._message = self._follow(0)

    @property
    def body_bytes(self) -> int:
        at = self._field(self._message, _BODY_LENGTH)
        return self._number("<q", at) if at else 0

    @body_bytes.setter
    def body_bytes(self, size_bytes: int) -> None:
        struct.pack_into("<q", self.data, self._field(self._message, _BODY_LENGTH), size_bytes)

    def buffer_entries(self) -> range:
        batch = self._follow(self._field(self._message, _HEADER))
        if self.data[self._field(self._message, _HEADER_TYPE)] == _IS_DICTIONARY:
            batch = self._follow(self._field(batch, _DATA))
        vector = self._follow(self._field(batch, _BUFFERS))
        first = vector + 4
        return range(first, first + self._number("<I", vector) * _BUFFER.size, _BUFFER.size)

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(code, self.data, at)[0])

    def _follow(self, at: int) -> int:
        return at + self._number("<I", at)

    def _field(self, table: int, number: int) -> int:
        """Where its value is, or zero if it has the default."""
        directory = table - self._number("<i", table)
        entry = 4 + 2 * number
        offset = (
            self._number("<H", directory + entry) if entry < self._number("<H", directory) else 0
        )
        return offset and table + offset
