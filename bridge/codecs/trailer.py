"""A frame's bytes: an Arrow stream for every reader, and after its end a tree that describes it.

the IPC stream | the tree | the tree's offset, as 8 bytes | the magic bytes
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import replace

from bridge._native import Region, Strided, TreePayload, copy_columns
from bridge.codecs.interface import Reading
from bridge.common.sizes import round_up
from bridge.errors import UnsupportedType
from bridge.frameworks.known import Choice
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.wire.buffers import cut
from bridge.wire.descriptor import Layout
from bridge.wire.limits import TREE_ALIGNMENT

_MAGIC = b"BRIDGE\x00\x01"
_FOOTER_BYTES = 16


class Stream:
    """A file for pyarrow that keeps each buffer that is written to it, and copies none."""

    closed = False

    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.size_bytes = 0
        self._unclaimed: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # by address

    def write(self, data: Any) -> None:
        if type(data) is not bytes:
            self._unclaimed[data.address].append((self.size_bytes, len(data)))
        self.buffers.append(data)
        self.size_bytes += len(data)

    def claim(self, address: int, size_bytes: int) -> int | None:
        """Where the stream has that memory. No two claims get the same place."""
        for place in (places := self._unclaimed.get(address, [])):
            if place[1] >= size_bytes:
                places.remove(place)
                return place[0]
        return None


class DescribedStream(BasePayload):
    def __init__(self, layout: Layout, stream: Stream, description: TreePayload) -> None:
        if description.layout.trusted:
            raise UnsupportedType("a frame cannot hold Records that have pickles")
        self._stream, self._description = stream, description
        self._start = round_up(stream.size_bytes, TREE_ALIGNMENT)
        self._end = self._start + description.layout.size_bytes
        self._footer = self._start.to_bytes(8, "little") + _MAGIC
        self.layout = replace(layout, size_bytes=self._end + _FOOTER_BYTES)

    def stage(self, blocks: Sequence[Region]) -> None:
        (block,), buffers = blocks, self._stream.buffers
        if block.is_cold:
            block.populate()
        sources = [Strided.of_array(np.frombuffer(data, np.uint8)) for data in buffers]
        copy_columns(sources, list(accumulate(map(len, buffers), initial=0)), block)
        target, at = memoryview(block), self._stream.size_bytes
        target[at : self._start] = bytes(self._start - at)
        self._description.stage(cut(block, self._start, self._description.sizes))
        target[self._end :] = self._footer

    def write_to(self, pieces: Pieces) -> None:
        for data in self._stream.buffers:
            pieces.write(data)
        pieces.write(bytes(self._start - self._stream.size_bytes))
        self._description.write_to(pieces)
        pieces.write(self._footer)


def find(region: Region) -> range | None:
    """Where the tree is, if there is one."""
    footer, end = bytes(memoryview(region)[-_FOOTER_BYTES:]), region.size - _FOOTER_BYTES
    return range(int.from_bytes(footer[:8], "little"), end) if footer[8:] == _MAGIC else None


class Source:
    """A frame that is being read."""

    def __init__(
        self, region: Region, tree: range, read_table: Callable[[], Any], reading: Reading
    ) -> None:
        self.reading, self._read_table = reading, read_table
        self.memory = reading.context.private(region)  # all of it, for this reader to write to
        inner = reading.inner(Choice(), False, False)
        self.description = inner.unpack(self.memory.slice(tree.start, len(tree)))

    @cached_property
    def table(self) -> Any:
        return self._read_table()
