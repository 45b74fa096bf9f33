"""Records in chunks, as `Records` and `RecordMap` store their items. See `protocol/records.md`."""

import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from bridge._native import RecordChunks, RecordReader, Region, Strided
from bridge.codecs.interface import Reading, Writing, require
from bridge.common.sizes import round_up
from bridge.dependencies.hashing import digest_of
from bridge.errors import BadRequest
from bridge.frameworks.known import Choice
from bridge.ref import Ref
from bridge.tensors.context import Context
from bridge.tensors.sources import Array, array_over
from bridge.wire.buffers import cut
from bridge.wire.limits import MAX_BUFFERS, RECORD_ALIGNMENT

_LEAST_CHUNK_BYTES = 2 << 20
_GROWTH = 64  # a chunk may be this small a part of those before it
_HAS_ANNOTATIONS = re.compile(b"\xabannotations")  # that key of a tree's index


class Chunks(NamedTuple):
    regions: list[Region]
    counts: list[int]
    is_unchecked: bool
    is_trusted: bool  # as its pickles are, if it has any

    def native(self) -> RecordChunks:
        require(all(type(region) is Region for region in self.regions), "a chunk is no bytes")
        return RecordChunks(self.regions, self.counts)


@dataclass
class Storage:
    chunks: Chunks
    context: Context
    choice: Choice
    # Handles whose whole value is these records. A ref keeps a plain `put` from being freed.
    first_handle: Ref | str = ""
    own_handle: str = ""

    @cached_property
    def digest(self) -> bytes | None:
        """Of the records, unless they may have objects of classes whose code counts too."""
        views = [memoryview(region) for region in self.chunks.regions]
        if any(map(_HAS_ANNOTATIONS.search, views)):
            return None
        return digest_of(*map(xxh3_128_digest, views))


class Chunked:
    """A collection whose items, once it is stored, are decoded one at a time."""

    __slots__ = ("__weakref__", "_failure", "_given", "_stored")

    def __init__(self, given: Any) -> None:
        self._given = given  # None once it is stored, or an iterator has been read
        self._failure = "it has yet to end"
        self._stored: Storage | None = None

    def __bridge_identity__(self) -> Any:
        """For a build that depends on it, which should not have to decode every item."""
        if self._stored and self._stored.digest:
            return self._stored.digest, tuple(self._stored.choice)
        return self.__reduce__()[1]

    def _source(self) -> Any:
        if self._given is None:
            raise BadRequest(
                f"an earlier put failed after reading part of the iterator of this "
                f"{type(self).__name__}: {self._failure}"
            )
        return self._given

    @contextmanager
    def _reading_source(self, is_used_up: bool) -> Iterator[None]:
        """An iterator that is read only in part must not pass for a shorter one."""
        if is_used_up:
            self._given = None
        try:
            yield
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            raise

    def _open_chunks(self, chunks: Chunks, reading: Reading) -> RecordReader:
        inner = reading.for_records(chunks.is_unchecked, chunks.is_trusted)
        reader = RecordReader(chunks.native(), inner.tree_decoder(), partial(_decode, inner))
        chunks = chunks._replace(is_unchecked=inner.is_unchecked, is_trusted=inner.is_trusted)
        self._stored = Storage(chunks, reading.context, reading.choice)
        self._given = None
        return reader


def record_handle(value: Any, handle: Ref | str) -> None:
    if isinstance(value, Chunked) and value._stored:
        value._stored.first_handle = handle


def _decode(reading: Reading, item: Region) -> Any:
    if item.in_arena:
        return reading.unpack(item)
    memoryview(copy := Region.allocate(item.size))[:] = memoryview(item)  # or a write would stay
    return reading.unpack(copy.as_read_only())


class Chunker:
    """Fills one buffer of private memory, and moves it to the arena each time that it is full."""

    def __init__(self, writing: Writing) -> None:
        self._writing = writing
        self._buffer = Region.allocate(0)
        self._ends = array("Q")
        self._stored_bytes = 0
        self._regions: list[Region] = []
        self._counts: list[int] = []
        self._has_pickles = False
        writing.context.admit_copy("tree", 0)

    def add(self, item: Any, suffix: bytes = b"") -> None:
        """The record is the item's tree, and then the suffix."""
        payload = self._writing.pack(item, True)
        self._has_pickles |= payload.layout.trusted
        sizes = payload.sizes
        start = self._add_room(sum(sizes), suffix)
        payload.stage(cut(self._buffer, start, sizes))

    def add_bytes(self, record: bytes) -> None:
        self._add_room(0, record)

    def store(self, chunk: Array) -> Region:
        """Copies a full chunk to where it is to stay."""
        stored = self._writing.allocate(chunk.size, self._stored_bytes)
        Strided.of_array(chunk).copy_to(stored, 0, stored.is_cold)
        return stored.as_read_only()

    def _add_room(self, size_bytes: int, suffix: bytes) -> int:
        """Adds a record of so many bytes and the suffix, and gives its offset in the buffer."""
        size = size_bytes + len(suffix)
        ends = self._ends
        start = round_up(ends[-1], RECORD_ALIGNMENT) if ends else 0
        if start + size + 8 * len(ends) + 16 > self._buffer.size:
            self._flush()
            self._renew(size + 16)
            start = 0
        end = start + size
        if suffix:
            memoryview(self._buffer)[end - len(suffix) : end] = suffix
        ends.append(end)
        return start

    def finish(self) -> Chunks:
        self._flush()
        return Chunks(self._regions, self._counts, False, self._has_pickles)

    def _renew(self, least_bytes: int) -> None:
        # Chunks grow, since a handle has only so many buffers, but no further than they need to.
        enough = self._writing.context.policy.max_bytes // (MAX_BUFFERS // 4)
        size = max(min(self._stored_bytes // _GROWTH, enough), _LEAST_CHUNK_BYTES, least_bytes)
        if size > self._buffer.size:
            self._buffer = Region.allocate(size)
        bytes_in(self._buffer).fill(0)

    def _flush(self) -> None:
        if not (ends := self._ends):
            return
        table = round_up(ends[-1], 8)
        size = table + 8 * len(ends)
        memoryview(self._buffer)[table:size] = ends.tobytes()
        self._regions.append(self.store(bytes_in(self._buffer)[:size]))
        self._stored_bytes += size
        self._counts.append(len(ends))
        del ends[:]


def bytes_in(region: Region) -> Array:
    return array_over(region.size, np.uint8, region)
