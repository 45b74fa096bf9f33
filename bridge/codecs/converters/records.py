"""`Records`: a long sequence that is stored once, and whose items are decoded one at a time."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeVar, overload

from bridge.codecs.converters.chunks import Chunked, Chunker, Chunks
from bridge.codecs.interface import Annotated, Chunk, Reading, Writing
from bridge.errors import BadRequest, BridgeError

T_co = TypeVar("T_co", covariant=True)


class Records(Chunked, Sequence[T_co]):
    """A read-only sequence for datasets. `Client.put` stores the items, reading `items` just once.

    What `Client.get` gives decodes an item each time that it is indexed, and pickles as a
    reference, so the items are never copied into another process.
    """

    __slots__ = ("_item", "_length")

    def __init__(self, items: Iterable[T_co]) -> None:
        if not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
            raise BadRequest(f"items: expected an iterable, got {type(items).__name__}")
        super().__init__(items)
        self._length = 0
        self._item: Any = None

    def _open(self, chunks: Chunks, reading: Reading) -> None:
        self._item = self._open_chunks(chunks, reading).item
        self._length = sum(chunks.counts)

    def _unstored(self) -> Sequence[T_co]:
        items: Sequence[T_co] = self._source()
        if not isinstance(items, Sequence):
            items = self._given = list(items)
        return items

    def __len__(self) -> int:
        return self._length if self._item else len(self._unstored())

    @overload
    def __getitem__(self, index: int) -> T_co: ...
    @overload
    def __getitem__(self, index: slice) -> list[T_co]: ...
    def __getitem__(self, index: Any) -> Any:
        try:
            return self._item(index)
        except TypeError as error:  # it is not stored yet, or the index is no small integer
            if isinstance(error, BridgeError):
                raise
        numbers = range(len(self))[index if type(index) is slice else operator.index(index)]
        item = self._item or self._unstored().__getitem__
        return list(map(item, numbers)) if isinstance(numbers, range) else item(numbers)

    def __iter__(self) -> Iterator[T_co]:
        return map(self._item, range(self._length)) if self._item else iter(self._unstored())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Records | list):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __reduce__(self) -> Any:
        """For another process, `bridge.client.references` pickles a reference instead."""
        return Records, (list(self),)

    def __copy__(self) -> "Records[T_co]":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Records[T_co]":
        """Stored items cannot change."""
        return self if self._stored else Records(deepcopy(list(self), memo))

    def __repr__(self) -> str:
        return f"<bridge.Records of {self._length} items>" if self._item else "<bridge.Records>"


def _store(x: Records[Any], writing: Writing) -> Chunks:
    chunker = Chunker(writing)
    source = x._source()
    items = iter(source)
    is_used_up = items is source
    with x._reading_source(is_used_up):
        for number, item in enumerate(items):
            try:
                chunker.add(item)
            except BridgeError as error:
                error.args = (f"record {number}: {error}",)
                raise
        chunks = chunker.finish()
    if is_used_up:
        x._open(chunks, writing.reading())
    return chunks


def split(x: Records[Any], writing: Writing) -> Annotated:
    chunks = x._stored.chunks if x._stored else _store(x, writing)
    if chunks.is_trusted:
        writing.vouch()
    return Annotated("bridge.records", list(map(Chunk, chunks.regions)), tuple(chunks[1:]))


def rebuild(regions: Any, detail: Any, reading: Reading) -> Records[Any]:
    records: Records[Any] = Records(())
    records._open(Chunks(regions, *detail), reading)
    return records
