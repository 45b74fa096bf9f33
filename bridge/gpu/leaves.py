"""The tensors of a tree that are on GPUs, and where their bytes go at the start of the tree's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bridge import _native
from bridge._native import DEVICE_ALIGNMENT, Attachment, DeviceRegion, Progress, Region, Strided
from bridge.common.sizes import round_up
from bridge.gpu import copies
from bridge.gpu.arena import Mapped
from bridge.gpu.copies import Run
from bridge.gpu.devices import Gpu
from bridge.gpu.source import DeviceSource
from bridge.tensors.context import Context
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import array_over
from bridge.wire.descriptor import Strides
from bridge.wire.limits import MAX_BUFFERS

_MOST_BUFFERS = MAX_BUFFERS // 4  # that are copied, and as many that are shared
_ITEM_ALIGNMENT = 16
_PAGE_BYTES = 4096

Placed = tuple[int, tuple[int, ...], Strides]  # a tensor's offset, its shape and its strides


@dataclass(slots=True)
class _Leaf:
    source: DeviceSource
    runs: list[Run]
    strides: Strides
    offset: int = 0  # in its part, and in the end in the tree's bytes

    @property
    def size_bytes(self) -> int:
        return self.source.layout.size_bytes


@dataclass(slots=True)
class _Part:
    """Bytes that are stored once: dense tensors that overlap, as tied ones do, or one other."""

    leaves: list[_Leaf]
    size_bytes: int
    address: int = 0  # if they are dense

    @property
    def lead(self) -> int:
        """What goes before it, so that tensors that start inside it stay aligned."""
        return self.address % _ITEM_ALIGNMENT if self.leaves[-1].offset else 0

    def runs(self) -> list[Run]:
        if self.address:
            return [(0, self.address, self.size_bytes)]
        return copies.moved(self.leaves[0].runs, 0, self.leaves[0].source.address)

    def move_to(self, offset: int) -> None:
        for leaf in self.leaves:
            leaf.offset += offset


class Span(NamedTuple):
    """Parts that lie side by side in a block of the worker's, and can stay there."""

    located: Mapped
    parts: list[_Part]


@dataclass(slots=True)
class Batch:
    """What is copied on one stream, into buffers that follow one another."""

    gpu: Gpu
    stream: int
    sizes: list[int]  # of its buffers
    owners: list[object]
    flat_runs: list[Run] = field(default_factory=list)  # in order, and with none for the gaps

    def with_gaps(self) -> Iterator[Run]:
        """Gaps are zeroed, so that they show nothing of a block's last contents."""
        runs, at = iter(self.flat_runs), 0
        run = next(runs, None)
        for end in accumulate(self.sizes):
            while run and run[0] < end:
                yield at, copies.ZEROS, run[0] - at
                yield run
                at, run = run[0] + run[2], next(runs, None)
            yield at, copies.ZEROS, end - at
            at = end

    def runs(self, buffers: Sequence[DeviceRegion]) -> list[Run]:
        runs, number, start = [], 0, 0
        for at, source, size in self.with_gaps():
            if size:
                while at >= start + self.sizes[number]:
                    number, start = number + 1, start + self.sizes[number]
                runs.append((buffers[number].address + at - start, source, size))
        return runs


class DeviceLeaves:
    """The tree's bytes begin with those of the batches, and then those of the shared spans."""

    def __init__(self, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._added: list[_Leaf] = []
        self._distinct: dict[object, tuple[_Leaf, object]] = {}  # with what keeps its address
        self.batches: list[Batch] = []
        self.shared: list[Span] = []
        self.writers: list[tuple[Gpu, int]] = []  # with their streams
        self.size_bytes = 0

    def add(self, x: Any) -> DeviceSource:
        source = DeviceSource(x, None, None, None, self._context, self._progress)
        if (key := (source.stream, source.identity)) not in self._distinct:
            owner = source.owner
            self._distinct[key] = _Leaf(source, *source.runs()), owner
        self._added.append(self._distinct[key][0])
        return source

    @property
    def must_be_returned(self) -> bool:
        return any(leaf.source.must_be_returned for leaf in self._added)

    def place(self, attachment: Attachment | None, is_mutable: bool) -> list[Placed]:
        """With an attachment, what is in its worker's memory already stays there."""
        by_writer = defaultdict[tuple[Gpu, int], list[_Leaf]](list)
        for leaf, _ in self._distinct.values():
            if leaf.size_bytes:
                by_writer[leaf.source.gpu, leaf.source.stream].append(leaf)
        self.writers, most = list(by_writer), max(_MOST_BUFFERS // (len(by_writer) or 1), 2)
        for (gpu, stream), leaves in by_writer.items():
            parts = _parts_of(leaves)
            if attachment:
                self.shared += (spans := _spans_of(parts, attachment, is_mutable, most))
                kept = {id(part) for span in spans for part in span.parts}
                parts = [part for part in parts if id(part) not in kept]
            if parts:
                self._add_batch(gpu, stream, parts, most)
        for (_, region), parts in self.shared:
            for part in parts:
                part.move_to(self.size_bytes + part.address - region.address)
            self.size_bytes += region.size
        return [(leaf.offset, leaf.source.layout.shape, leaf.strides) for leaf in self._added]

    @property
    def buffer_count(self) -> int:
        return sum(len(batch.sizes) for batch in self.batches) + len(self.shared)

    def _add_batch(self, gpu: Gpu, stream: int, parts: list[_Part], most_buffers: int) -> None:
        sizes = [round_up(part.lead + part.size_bytes, DEVICE_ALIGNMENT) for part in parts]
        placement = _native.place_leaves(sizes, most_buffers)
        owners: list[object] = [leaf.source.owner for part in parts for leaf in part.leaves]
        batch = Batch(
            gpu, stream, [round_up(size, _PAGE_BYTES) for size in placement.buffer_sizes], owners
        )
        for part, offset in zip(parts, placement.offsets, strict=True):
            batch.flat_runs += copies.moved(part.runs(), start := offset + part.lead, 0)
            part.move_to(self.size_bytes + start)
        batch.flat_runs.sort()
        self.batches.append(batch)
        self.size_bytes += sum(batch.sizes)

    def download(self, to: Region) -> None:
        """Copies their bytes to the host, and waits for that."""
        context, start = self._context, 0
        trace, timeout_s = context.trace("export", self._progress), context.copy_timeout_s
        if to.is_cold:
            to.populate()
        in_place = (
            Batch(
                first.gpu, first.stream, [region.size], [region], [(0, region.address, region.size)]
            )
            for (_, region), parts in self.shared
            for first in [parts[0].leaves[0].source]
        )
        for batch in (*self.batches, *in_place):
            own = to.slice(start, sum(batch.sizes))
            for at, source, size in batch.with_gaps():
                if source == copies.ZEROS:
                    array_over(size, np.uint8, own, at).fill(0)
            copies.download(
                batch.gpu, batch.stream, own, batch.flat_runs, batch.owners, trace, timeout_s
            )
            start += own.size

    def write_to(self, pieces: Pieces) -> None:
        self.download(region := Region.allocate(self.size_bytes))
        pieces.add(Strided.of_region(region, [region.size], [1], 1))


def _parts_of(leaves: list[_Leaf]) -> list[_Part]:
    dense: list[_Part] = []
    scattered = []
    for leaf in sorted(leaves, key=lambda own: own.source.address):
        address, last = leaf.source.address, dense[-1] if dense else None
        if leaf.runs != [(0, 0, leaf.size_bytes)]:
            scattered.append(_Part([leaf], leaf.size_bytes))
        elif last and address < last.address + last.size_bytes:
            leaf.offset = address - last.address
            last.size_bytes = max(last.size_bytes, leaf.offset + leaf.size_bytes)
            last.leaves.append(leaf)
        else:
            dense.append(_Part([leaf], leaf.size_bytes, address))
    return dense + scattered


def _spans_of(
    parts: list[_Part], attachment: Attachment, is_mutable: bool, most: int
) -> list[Span]:
    """If there are too many, the smallest are left out. A block has room for the rounding."""

    def locate(start: int, end: int) -> Mapped | None:
        return _native.locate_on_device(attachment, start, end - start)

    spans: list[Span] = []
    for part in parts:
        if not part.address or (is_mutable and any(own.source.is_read_only for own in part.leaves)):
            continue
        start = part.address - part.address % DEVICE_ALIGNMENT
        end = round_up(part.address + part.size_bytes, DEVICE_ALIGNMENT)
        last = spans[-1].located[1] if spans else None
        if last and start <= last.address + last.size and (both := locate(last.address, end)):
            spans[-1] = Span(both, [*spans[-1].parts, part])
        elif located := locate(start, end):
            spans.append(Span(located, [part]))
    return sorted(spans, key=lambda span: -span.located[1].size)[:most]
