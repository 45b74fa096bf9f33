"""A frame's bytes: an Arrow stream for every reader, and after its end a tree that describes it.

the IPC stream | any further arrays | the tree | the tree's offset, as 8 bytes | the magic bytes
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
from bridge.codecs.shared_columns import note_reading
from bridge.common.sizes import round_up
from bridge.errors import UnsupportedType
from bridge.frameworks.known import Choice
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import Array
from bridge.wire.buffers import Buffers, cut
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

    def append(self, array: Array) -> int:
        """Adds a dense array after the end of the IPC stream, and gives its offset."""
        self._pad()
        offset = self.size_bytes
        self.buffers.append(array.view(np.uint8))
        self.size_bytes += array.nbytes
        self._pad()
        return offset

    def _pad(self) -> None:
        self.write(bytes(-self.size_bytes % TREE_ALIGNMENT))

    def claim(self, address: int, size_bytes: int) -> int | None:
        """Where the stream has that memory. No two claims get the same place."""
        for place in (places := self._unclaimed.get(address, [])):
            if place[1] >= size_bytes:
                places.remove(place)
                return place[0]
        return None


class DescribedStream(BasePayload):
    def __init__(
        self, layout: Layout, stream: Stream, description: TreePayload, rebuilt_bytes: int = 0
    ) -> None:
        """`rebuilt_bytes` is the size of the columns that a reader does not use in place."""
        if description.layout.trusted:
            raise UnsupportedType("a frame cannot hold Records that have pickles")
        self._stream, self._description = stream, description
        self._start = round_up(stream.size_bytes, TREE_ALIGNMENT)
        self._end = self._start + description.layout.size_bytes
        self._footer = self._start.to_bytes(8, "little") + _MAGIC
        self.layout = replace(
            layout,
            size_bytes=self._end + _FOOTER_BYTES,
            rebuilt_bytes=rebuilt_bytes + (description.layout.rebuilt_bytes or 0),
        )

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

    def parts(self) -> tuple[list[Any], Any]:
        padding = self._start - self._stream.size_bytes
        last = Region.allocate(self.layout.size_bytes - self._stream.size_bytes)
        memoryview(last)[:padding] = bytes(padding)
        self._description.stage(cut(last, padding, self._description.sizes))
        memoryview(last)[-_FOOTER_BYTES:] = self._footer
        return self._stream.buffers, last

    def write_to(self, pieces: Pieces) -> None:
        for data in self._stream.buffers:
            pieces.write(data)
        pieces.write(bytes(self._start - self._stream.size_bytes))
        self._description.write_to(pieces)
        pieces.write(self._footer)


def find(regions: Sequence[Region]) -> range | None:
    """Where the tree is in the flat bytes, if there is one."""
    footer = bytes(memoryview(regions[-1])[-_FOOTER_BYTES:])
    end = sum(region.size for region in regions) - _FOOTER_BYTES
    return range(int.from_bytes(footer[:8], "little"), end) if footer[8:] == _MAGIC else None


class Source:
    """A frame that is being read."""

    def __init__(
        self,
        regions: Sequence[Region],
        tree: range,
        read_table: Callable[[], Any],
        reading: Reading,
    ) -> None:
        self.reading, self._read_table = reading, read_table
        self.buffers = Buffers(regions)
        self._private: dict[int, Region] = {}  # by the buffer's number
        memory, start = self.locate(tree.start)
        inner = reading.inner(Choice(), False, False)
        self.description = inner.unpack(memory.slice(start, len(tree)))

    def locate(self, offset: int) -> tuple[Region, int]:
        """The buffer that has that byte, for this reader to write to, and the offset in it."""
        number, start = self.buffers.locate(offset)
        if number not in self._private:
            region = self.buffers.regions[number]
            self._private[number] = self.reading.context.private(region)
            note_reading(region, self._private[number])
        return self._private[number], start

    @cached_property
    def table(self) -> Any:
        return self._read_table()
