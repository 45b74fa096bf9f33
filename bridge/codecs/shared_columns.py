"""Stores a table whose columns are partly in the arena already, and copies only the rest.

Its flat bytes are those of any other table. They are cut into buffers, some of which are parts of
the blocks that it was read from.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from bridge._native import Region, Strided
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import Array
from bridge.wire.buffers import cut
from bridge.wire.limits import MAX_BUFFERS

Share = Callable[[int, int], Region | None]  # takes an address and a size

ALIGNMENT = 8  # of each part of an IPC stream, and so of each buffer
_LEAST_SOUGHT_BYTES = 256  # of a column that is looked for by its address
_LEAST_SHARED_BYTES = 16 << 10  # of neighbouring columns
_MOST_SHARED = MAX_BUFFERS // 2 - 1

# The addresses of the tables that this process is reading, by the id of what keeps each alive
_being_read: dict[int, tuple[range, weakref.ref[Region]]] = {}


def note_reading(region: Region, holder: Region) -> None:
    """For a buffer of a table. The rest of its block may yet change, but these bytes will not."""
    if region.size >= _LEAST_SHARED_BYTES and region.in_arena and not region.writable:
        key = id(holder)
        forget = _being_read.pop
        addresses = range(region.address, region.address + region.size)
        _being_read[key] = addresses, weakref.ref(holder, lambda _: forget(key, None))


class InParts(Protocol):
    def parts(self) -> tuple[list[Any], Any]:
        """The buffers that make up its flat bytes. The last must stay whole, and is apart."""


@dataclass
class _Span:
    """Some of the flat bytes, and where the arena has the same, if it does."""

    parts: list[Array]
    size_bytes: int
    shared: Region | None = None

    def is_at(self, region: Region) -> bool:
        there = cut(region, 0, [part.size for part in self.parts])
        return all(map(_equals, self.parts, there))


def _equals(part: Array, region: Region) -> bool:
    return part.ctypes.data == region.address or Strided.of_array(part).equals(region)


class SharedColumns(BasePayload):
    def __init__(self, whole: BasePayload, spans: list[_Span]) -> None:
        self.layout = whole.layout
        self._whole = whole
        self._spans = spans
        self._own = [span for span in spans if span.shared is None]

    @property
    def sizes(self) -> list[int]:
        return [sum(span.size_bytes for span in self._own)]

    def stage(self, blocks: Sequence[Region]) -> None:
        (block,) = blocks
        if block.is_cold:
            block.populate()
        parts = [part for span in self._own for part in span.parts]
        for part, place in zip(parts, cut(block, 0, [part.size for part in parts]), strict=True):
            Strided.of_array(part).copy_to(place, 0, False)

    def with_shared(self, blocks: list[Region]) -> list[Region]:
        own = iter(cut(blocks[0], 0, [span.size_bytes for span in self._own]))
        return [span.shared or next(own) for span in self._spans]

    def write_to(self, pieces: Pieces) -> None:
        self._whole.write_to(pieces)


def sharing(whole: BasePayload, parts: Sequence[Any], last: Any, share: Share) -> BasePayload:
    """It takes what `InParts.parts` gives, and gives `whole` back if nothing can be shared."""
    spans = list(_aligned(parts))
    for span in spans:
        if span.size_bytes >= _LEAST_SOUGHT_BYTES:
            _find_by_address(span, share)
    _find_beside(spans, share)
    spans = _joined(spans, share)
    found = sorted((span for span in spans if span.shared), key=lambda span: -span.size_bytes)
    for rank, span in enumerate(found):
        if rank >= _MOST_SHARED or span.size_bytes < _LEAST_SHARED_BYTES:
            span.shared = None
    if not any(span.shared for span in found):
        return whole
    ending = np.frombuffer(last, np.uint8)
    return SharedColumns(whole, _joined([*spans, _Span([ending], ending.size)], share))


def _aligned(parts: Sequence[Any]) -> Iterator[_Span]:
    """Each part with its padding."""
    span = _Span([], 0)
    for data in parts:
        part = np.frombuffer(data, np.uint8)
        if part.size:
            span.parts.append(part)
            span.size_bytes += part.size
        if span.parts and span.size_bytes % ALIGNMENT == 0:
            yield span
            span = _Span([], 0)
    if span.parts:
        yield span


def _find_by_address(span: _Span, share: Share) -> None:
    first = span.parts[0]
    region = share(first.ctypes.data, span.size_bytes)
    if region is None or region.address % ALIGNMENT:
        return
    padding = _Span(span.parts[1:], span.size_bytes - first.size)
    if padding.is_at(region.slice(first.size, padding.size_bytes)):
        span.shared = region


def _find_beside(spans: list[_Span], share: Share) -> None:
    """A column's nulls, bits or strings are made anew, but are still beside its old neighbours."""

    tables = {addresses for addresses, _ in _being_read.copy().values()}

    def try_at(span: _Span, address: int) -> None:
        last = address + span.size_bytes - 1
        if not any(address in table and last in table for table in tables):
            return
        region = share(address, span.size_bytes)
        if region and span.is_at(region):
            span.shared = region

    for before, after in pairwise(spans):
        if before.shared and not after.shared:
            try_at(after, before.shared.address + before.size_bytes)
    for after, before in pairwise(reversed(spans)):
        if after.shared and not before.shared:
            try_at(before, after.shared.address - before.size_bytes)


def _joined(spans: list[_Span], share: Share) -> list[_Span]:
    """Neighbours become one if both are to be copied, or if they are neighbours in a block too."""
    joined: list[_Span] = []
    for span in spans:
        last = joined[-1] if joined else None
        if last is None or not _adjoin(last, span):
            joined.append(_Span(list(span.parts), span.size_bytes, span.shared))
            continue
        last.parts += span.parts
        last.size_bytes += span.size_bytes
        if last.shared:
            last.shared = share(last.shared.address, last.size_bytes)
    return joined


def _adjoin(before: _Span, after: _Span) -> bool:
    if before.shared is None or after.shared is None:
        return before.shared is after.shared
    is_next = before.shared.address + before.size_bytes == after.shared.address
    return is_next and before.shared.block == after.shared.block
