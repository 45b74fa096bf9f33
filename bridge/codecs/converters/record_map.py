"""`RecordMap`: a large mapping that is stored once, with its hash index."""

import os
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from copy import deepcopy
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bridge._native import RecordMapReader, Region, fill_key_index, key_suffix
from bridge.codecs.converters.chunks import Chunked, Chunker, Chunks, bytes_in
from bridge.codecs.interface import Annotated, Chunk, Reading, Writing
from bridge.errors import BadRequest, UnsupportedType

K = TypeVar("K")
V_co = TypeVar("V_co", covariant=True)

SECRET_BYTES = 16
_WORD_BYTES = 8
_ABSENT = object()


class _KeyIndex(NamedTuple):
    table: Region  # the secret, and then the slots
    order: Region | None  # each entry's record, if a key was given twice


class RecordMap(Chunked, Mapping[K, V_co]):
    """A read-only mapping that all processes share. It keeps the order of its keys.

    `Client.put` stores the entries, reading them just once. What `Client.get` gives decodes a
    value each time that it is looked up, so the entries are never copied into a reader.

    Args:
        entries: A mapping, or pairs of a key and a value. Keys are strings, integers, bytes or
            tuples of these. As in a dict, a key that comes twice has its last value.
    """

    __slots__ = ("_index", "_reader")

    def __init__(self, entries: Mapping[K, V_co] | Iterable[tuple[K, V_co]] = ()) -> None:
        if not (isinstance(entries, Iterable) or hasattr(entries, "keys")):
            raise BadRequest(f"entries: expected a mapping or pairs, got {type(entries).__name__}")
        super().__init__(entries)
        self._index: _KeyIndex | None = None
        self._reader: RecordMapReader | None = None

    def _open(self, chunks: Chunks, index: _KeyIndex, reading: Reading) -> None:
        self._reader = RecordMapReader(self._open_chunks(chunks, reading), *index)
        self._index = index

    def _unstored(self) -> dict[K, V_co]:
        if type(self._source()) is not dict:
            self._given = dict(_pairs_in(self._given))
        entries: dict[K, V_co] = self._given
        return entries

    def __getitem__(self, key: K) -> V_co:
        if self._reader is None:
            return self._unstored()[key]
        value: V_co = self._reader.get(key, _ABSENT)
        if value is _ABSENT:
            raise KeyError(key)
        return value

    def get(self, key: Any, default: Any = None) -> Any:
        return (self._reader or self._unstored()).get(key, default)

    def get_many(self, keys: Iterable[K], default: Any = None) -> list[Any]:
        """The value of each key in turn, or `default` for a key that the map lacks.

        The keys may be an array, such as the labels that a search gives.
        """
        if isinstance(keys, str | bytes):
            raise BadRequest(f"keys: expected several keys, got one {type(keys).__name__}")
        if isinstance(keys, np.ndarray):
            if keys.ndim != 1:
                raise BadRequest(f"keys: expected one dimension, got the shape {keys.shape}")
            keys = keys.tolist()
        return list(map(self._getter(), keys, repeat(default)))

    def _getter(self) -> Callable[[Any, Any], Any]:
        return (self._reader or self._unstored()).get

    def __contains__(self, key: object) -> bool:
        return self._reader.has(key) if self._reader else key in self._unstored()

    def __len__(self) -> int:
        return self._reader.size if self._reader else len(self._unstored())

    def __iter__(self) -> Iterator[K]:
        if self._reader is None:
            return iter(self._unstored())
        return map(self._reader.key_at, range(len(self)))

    def __reversed__(self) -> Iterator[K]:
        if self._reader is None:
            return reversed(self._unstored())
        return map(self._reader.key_at, reversed(range(len(self))))

    def _values(self) -> Iterator[V_co]:
        if self._reader is None:
            return iter(self._unstored().values())
        return map(self._reader.value_at, range(len(self)))

    def values(self) -> ValuesView[V_co]:
        return _Values(self)

    def items(self) -> ItemsView[K, V_co]:
        return _Items(self)

    def __eq__(self, other: object) -> bool:
        """`Mapping`'s own would make a dict of each side."""
        if not isinstance(other, Mapping):
            return NotImplemented
        if self is other:
            return True
        if len(self) != len(other):
            return False
        return all(key in other and other[key] == value for key, value in self.items())

    def __reduce__(self) -> Any:
        """For another process, `bridge.client.references` pickles a reference instead."""
        return RecordMap, (dict(self.items()),)

    def __copy__(self) -> "RecordMap[K, V_co]":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "RecordMap[K, V_co]":
        """Stored entries cannot change."""
        return self if self._stored else RecordMap(deepcopy(self._unstored(), memo))

    def __repr__(self) -> str:
        if self._reader is None:
            return "<bridge.RecordMap>"
        return f"<bridge.RecordMap of {len(self)} entries>"


class _Values(ValuesView[Any]):
    """It reads the records in order, and looks up no key."""

    _mapping: RecordMap[Any, Any]

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._values()


class _Items(ItemsView[Any, Any]):
    _mapping: RecordMap[Any, Any]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping._values(), strict=True)


def _pairs_in(entries: Any) -> Iterator[tuple[Any, Any]]:
    """It tells a mapping from pairs as `dict` does."""
    if isinstance(entries, Mapping):
        yield from entries.items()
    elif hasattr(entries, "keys"):
        keys = entries.keys()
        yield from ((key, entries[key]) for key in keys)
    else:
        for number, pair in enumerate(entries):
            try:
                key, value = pair
            except (TypeError, ValueError):
                raise BadRequest(
                    f"entry {number}: expected a key and a value, got {pair!r:.80}"
                ) from None
            yield key, value


def suffix_for(key: Any) -> bytes:
    try:
        suffix = key_suffix(key)
    except TypeError:  # an array offers to be an integer, and then refuses
        suffix = None
    if suffix is None:
        raise BadRequest(
            f"a RecordMap's keys are strings, integers, bytes or tuples of them, got {key!r:.80}"
        )
    return suffix


def _store_entries(entries: Any, chunker: Chunker) -> Chunks:
    for key, value in _pairs_in(entries):
        suffix = suffix_for(key)
        try:
            chunker.add(value, suffix)
        except (BadRequest, UnsupportedType) as error:
            error.args = (f"the entry of {key!r:.80}: {error}",)
            raise
    return chunker.finish()


def table_bytes(count: int) -> int:
    slots = count + count // 2 + 1
    return SECRET_BYTES + _WORD_BYTES * slots


def _store_index(chunks: Chunks, writing: Writing) -> _KeyIndex:
    """It is built where it is to stay, so it takes no private memory."""
    count = sum(chunks.counts)
    table = writing.allocate(table_bytes(count))
    memoryview(table)[:SECRET_BYTES] = os.urandom(SECRET_BYTES)

    def fill(order: Region | None) -> int | None:
        bytes_in(table)[SECRET_BYTES:] = 0
        return fill_key_index(chunks.native(), table, order)

    if fill(None) is not None:
        return _KeyIndex(table.as_read_only(), None)
    order = writing.allocate(_WORD_BYTES * count)
    keys = fill(order)
    assert keys is not None
    return _KeyIndex(table.as_read_only(), order.as_read_only().slice(0, _WORD_BYTES * keys))


def _store(x: RecordMap[Any, Any], writing: Writing) -> tuple[Chunks, _KeyIndex]:
    chunker = Chunker(writing)
    entries = x._source()
    is_used_up = isinstance(entries, Iterator)
    with x._reading_source(is_used_up):
        chunks = _store_entries(entries, chunker)
        index = _store_index(chunks, writing)
    if is_used_up:
        x._open(chunks, index, writing.reading())
    return chunks, index


def split(x: RecordMap[Any, Any], writing: Writing) -> Annotated:
    chunks, index = (x._stored.chunks, x._index) if x._stored and x._index else _store(x, writing)
    if chunks.is_trusted:
        writing.vouch()
    plain = {
        "chunks": list(map(Chunk, chunks.regions)),
        "table": Chunk(index.table),
        "order": None if index.order is None else Chunk(index.order),
    }
    return Annotated("bridge.record_map", plain, tuple(chunks[1:]))


def rebuild(plain: Any, detail: Any, reading: Reading) -> RecordMap[Any, Any]:
    mapping: RecordMap[Any, Any] = RecordMap()
    index = _KeyIndex(plain["table"], plain["order"])
    mapping._open(Chunks(plain["chunks"], *detail), index, reading)
    return mapping
