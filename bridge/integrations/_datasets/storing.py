"""Encodes containers into blobs, as their plans say. Equal containers give equal bytes."""

import sys
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import accumulate, chain
from typing import Any, Literal

import numpy as np

from bridge._native import PartKind, Progress, RecordChunks, Region, TreePayload, fill_key_index
from bridge.codecs.converters import record_map
from bridge.codecs.converters.chunks import Chunker, bytes_in
from bridge.codecs.tree_writer import REFUSALS, Others
from bridge.integrations._datasets import blobs
from bridge.integrations._datasets.aliases import Plan
from bridge.integrations._datasets.blobs import Blob
from bridge.integrations._datasets.collections import Keys, SharedMap, SharedRecords
from bridge.integrations._datasets.finding import Container
from bridge.integrations._datasets.items import Chunks, Encoded, Groups, Items, Links, Numbers
from bridge.integrations._datasets.parts import KINDS, Step, parts_of, with_part
from bridge.tensors.context import Detached
from bridge.tensors.sources import Array

_HAS_PARTS = (PartKind.COMPOSITE, PartKind.SUBCLASSED_ARRAY)


class _ItemWriting(Others):
    def __init__(self) -> None:
        super().__init__(Detached(may_pickle=True), Progress(sys.maxsize))

    def pack(self, value: Any, may_pickle: bool = False) -> TreePayload:
        """Even the smallest array stays out of a pickle, so that a write to it is kept."""
        with suppress(*REFUSALS):
            return super().pack(value)
        pickling = Others(self.context, self.progress, mutable=True, is_inner=True)
        return pickling.encode_pickled(value)


class _BlobChunker(Chunker):
    def __init__(self, endpoint: str) -> None:
        super().__init__(_ItemWriting())
        self._endpoint = endpoint
        self._blobs: list[Blob] = []

    def store(self, chunk: Array) -> Region:
        self._blobs.append(blobs.store(self._endpoint, chunk))
        return self._blobs[-1].region

    def as_blobs(self) -> Chunks:
        counts = self.finish().counts
        return Chunks(self._blobs, counts)


class Storing:
    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self.items: dict[Plan, Items] = {}  # each comes after its target

    def collection(self, container: Container, plan: Plan) -> SharedRecords | SharedMap:
        original = container.original
        items = self._items(plan)
        if not isinstance(original, dict):
            return SharedRecords(container.path, type(original), items)
        empty = original.copy()
        empty.clear()
        return SharedMap(container.path, empty, self._keys(original), items)

    def _items(self, plan: Plan) -> Items:
        if plan not in self.items:
            self.items[plan] = self._links(plan, plan.target) if plan.target else self._own(plan)
        return self.items[plan]

    def _links(self, plan: Plan, target: Plan) -> Items:
        linked = chain.from_iterable(plan.values) if plan.is_grouped else plan.values
        positions = self._numbers("q", map(target.positions.__getitem__, map(id, linked)))
        if not plan.is_grouped:
            return Links(self._items(target), positions)
        bounds = self._numbers("q", accumulate(map(len, plan.values), initial=0))
        return Groups(self._items(target), positions, bounds)

    def _own(self, plan: Plan) -> Items:
        kinds = set(map(type, plan.values))
        if kinds in ({int}, {float}):
            with suppress(OverflowError):
                return self._numbers("q" if int in kinds else "d", plan.values)
        chunker = _BlobChunker(self._endpoint)
        common = _CommonParts(plan.common)
        for record in map(common.record_of, plan.values) if plan.common else plan.values:
            chunker.add(record)
        return Encoded(chunker.as_blobs(), plan.survey, common.parts if plan.common else None)

    def _numbers(self, code: Literal["q", "d"], numbers: Iterable[Any]) -> Numbers:
        data = np.frombuffer(array(code, numbers), np.uint8)
        return Numbers(blobs.store(self._endpoint, data), code)

    def _keys(self, keys: Iterable[Any]) -> Keys:
        """The table's secret comes from the keys, so nobody can choose keys that collide."""
        chunker = _BlobChunker(self._endpoint)
        for key in keys:
            chunker.add_bytes(record_map.suffix_for(key))
        chunks = chunker.as_blobs()
        regions = [blob.region for blob in chunks.blobs]
        secret = blake2b(digest_size=record_map.SECRET_BYTES)
        for region in regions:
            secret.update(memoryview(region))
        table = Region.allocate(record_map.table_bytes(sum(chunks.counts)))
        bytes_in(table).fill(0)
        memoryview(table)[: record_map.SECRET_BYTES] = secret.digest()
        fill_key_index(RecordChunks(regions, chunks.counts), table, None)
        return Keys(chunks, blobs.store(self._endpoint, bytes_in(table)))


class _CommonParts:
    """Takes them out of items, and numbers them in the order in which it meets them."""

    def __init__(self, ids: set[int]) -> None:
        self._ids = ids
        self._numbers: dict[int, int] = {}  # by id
        self.parts: list[Any] = []

    def record_of(self, item: Any) -> tuple[Any, list[tuple[list[Step], int]]]:
        places = list(self._places(item, []))
        for path, _ in places:
            item = with_part(item, path, None)
        return item, places

    def _places(self, x: Any, path: list[Step]) -> Iterator[tuple[list[Step], int]]:
        if id(x) in self._ids:
            if id(x) not in self._numbers:
                self._numbers[id(x)] = len(self.parts)
                self.parts.append(x)
            yield path, self._numbers[id(x)]
        elif KINDS[type(x)] in _HAS_PARTS:
            for step, part in parts_of(x):
                yield from self._places(part, [*path, step])
