"""The values of a stored container, by their positions.

Each class pickles as its blobs, so only `sending` can pickle them.
"""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from bridge._native import OpenItems, Progress, RecordChunks, RecordReader, Survey
from bridge.codecs.tree_reader import Reading
from bridge.frameworks.known import Choice
from bridge.integrations._datasets.blobs import Blob
from bridge.integrations._datasets.parts import KINDS, form_of, with_part
from bridge.tensors.context import Detached

Item = Callable[[int], Any]

_watched: "weakref.WeakSet[OpenItems]" = weakref.WeakSet()


class Chunks(NamedTuple):
    blobs: list[Blob]
    counts: list[int]

    def reader(self) -> RecordReader:
        """It may unpickle, since this process or its parent made these very bytes."""
        reading = Reading(Detached(may_pickle=True), Progress(sys.maxsize), Choice(), False, True)
        chunks = RecordChunks([blob.region for blob in self.blobs], self.counts)
        return RecordReader(chunks, reading.tree_decoder(), reading.unpack)


class Items:
    item: Item  # once it has been opened

    def __init__(self, length: int) -> None:
        self.length = length
        self._open_items: OpenItems | None = None

    def open(self) -> None:
        """For when all that it was made from is in its final form."""
        raise NotImplementedError

    def _watch(self, decode: Item, foreign: list[Any], is_shallow: bool = False) -> None:
        self._open_items = OpenItems(decode, KINDS, form_of, foreign, is_shallow)
        self.item = self._open_items.item
        _watched.add(self._open_items)

    def __getstate__(self) -> tuple[dict[str, Any], dict[int, Any]]:
        """With the items that another process could not decode for itself."""
        stored = {k: v for k, v in vars(self).items() if k not in ("item", "_open_items")}
        return stored, self._open_items.held_or_changed() if self._open_items else {}

    def __setstate__(self, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
        stored, kept = state
        vars(self).update(stored, _open_items=None)
        self.open()
        for position, item in kept.items():
            assert self._open_items
            self._open_items.keep(position, item)


class Numbers(Items):
    def __init__(self, blob: Blob, code: Literal["q", "d"]) -> None:
        super().__init__(blob.region.size // 8)
        self.blob = blob
        self.code = code

    @property
    def view(self) -> "memoryview[Any]":
        return memoryview(self.blob.region).cast(self.code)

    def open(self) -> None:
        self.item = self.view.__getitem__


class Encoded(Items):
    def __init__(self, chunks: Chunks, survey: Survey, common: list[Any] | None) -> None:
        """With `common` parts, each record is an item without them, and the places of those."""
        super().__init__(sum(chunks.counts))
        self.chunks = chunks
        self.can_change = survey.can_change
        self.classes = survey.classes  # so that a worker imports them
        self.common = common

    def open(self) -> None:
        decode: Item = self.chunks.reader().item
        if self.common is not None:
            decode = partial(_with_common_parts, decode, self.common)
        if self.can_change:
            self._watch(decode, self.common or [])
        else:
            self.item = decode


class Links(Items):
    """Each is one of the target's items."""

    def __init__(self, target: Items, positions: Numbers) -> None:
        super().__init__(positions.length)
        self.target = target
        self.positions = positions

    def open(self) -> None:
        item = self.target.item
        positions = self.positions.view
        self.item = lambda position: item(positions[position])


class Groups(Items):
    """Each is a list of the target's items, whose positions lie between two of the `bounds`."""

    def __init__(self, target: Items, positions: Numbers, bounds: Numbers) -> None:
        super().__init__(bounds.length - 1)
        self.target = target
        self.positions = positions
        self.bounds = bounds

    def open(self) -> None:
        item = self.target.item
        positions = self.positions.view
        bounds = self.bounds.view

        def decode(group: int) -> list[Any]:
            return list(map(item, positions[bounds[group] : bounds[group + 1]]))

        self._watch(decode, [], is_shallow=True)


def _with_common_parts(decode: Item, common: list[Any], position: int) -> Any:
    item, places = decode(position)
    for path, number in places:
        item = with_part(item, path, common[number])
    return item


def forget_unused_items() -> None:
    """So that a worker inherits none. It goes twice, since a group holds its items."""
    for open_items in [*_watched] * 2:
        open_items.sweep()


os.register_at_fork(before=forget_unused_items)
