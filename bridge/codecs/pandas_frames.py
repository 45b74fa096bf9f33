"""pandas's frames and series, exactly, and over the memory of their Arrow columns.

The trailer lists the frame's own arrays. It points into the stream for each one whose bytes are
there, and has a copy of the rest, so a frame never depends on how Arrow converts a column.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bridge._native import TreePayload
from bridge.codecs import pandas_columns, trailer
from bridge.codecs.arrow import ArrowPayload
from bridge.codecs.converters.pandas_arrays import Joiner, Splitter
from bridge.codecs.interface import Writing, require
from bridge.codecs.pandas_blocks import Blocks, blocks_of, from_blocks
from bridge.errors import BadRequest, UnsupportedType
from bridge.tensors import numpy_types
from bridge.tensors.payload import Admit, BasePayload
from bridge.tensors.sources import Array, array_over

_SAMPLED_CELLS = 256
_WIDEST_SHARED_BYTES = 8  # a buffer need be no better aligned than this


class _FrameSplitter(Splitter):
    def __init__(
        self, stream: trailer.Stream, columns: pandas_columns.Columns, shares: bool
    ) -> None:
        self._stream = stream
        self._columns = columns
        self._shares = shares

    def place(self, array: Array) -> Any:
        if (offset := self._claim(array)) is None:
            return array.copy()  # or two columns that are views of one array would stay tied
        return str(array.dtype), offset, array.shape, None

    def column(self, number: int | None) -> Any:
        is_own = number is not None and number not in self._columns.as_text
        return self._columns.table.column(number) if is_own else None

    def blocks(self, values: Any, places: Array) -> Iterator[tuple[Any, list[int]]]:
        numbers: list[int] = places.tolist()
        if type(values) is not np.ndarray:
            yield self.array(values, numbers[0]), numbers
        elif values.dtype.hasobject:
            yield from ((self.array(row, n), [n]) for row, n in zip(values, numbers, strict=True))
        elif None in (offsets := [self._claim(row) for row in values]):
            yield ("numpy", values.copy()), numbers
        else:
            yield from _runs(values, sorted(zip(offsets, numbers, strict=True)))

    def _claim(self, array: Array) -> int | None:
        """Where the stream has the array. One that is to be shared cannot be left to the tree."""
        dtype = array.dtype
        is_plain = dtype.kind in "biufcMm" and dtype.isnative and not dtype.metadata
        if not (is_plain and array.size and array.ndim == 1 and array.flags.c_contiguous):
            return None
        offset = self._stream.claim(array.ctypes.data, array.nbytes)
        if offset is None and self._shares and array.dtype.itemsize <= _WIDEST_SHARED_BYTES:
            return self._stream.append(array)
        return offset


def _runs(values: Array, columns: list[tuple[Any, int]]) -> Iterator[tuple[Any, list[int]]]:
    """Columns that are evenly spaced in the stream come back as one array."""
    while columns:
        first, count = columns[0][0], 1
        step = columns[1][0] - first if len(columns) > 1 else values[0].nbytes
        while count < len(columns) and columns[count][0] == first + count * step:
            count += 1
        where = str(values.dtype), first, (count, values.shape[1]), (step, values.itemsize)
        if step % values.itemsize:
            where, count = (*where[:2], (1, values.shape[1]), None), 1  # type: ignore[assignment]
        yield ("numpy", where), [number for _, number in columns[:count]]
        columns = columns[count:]


def encode(x: Any, frame: Any, origin: str, admit: Admit, writing: Writing) -> BasePayload:
    blocks = list(blocks_of(frame))
    max_bytes = writing.context.policy.max_bytes
    admit(sum(_least_bytes(values, max_bytes) for values, _ in blocks), exact=False)
    _check_cells(frame, blocks, writing)
    columns = pandas_columns.to_arrow(frame, blocks)
    payload = ArrowPayload(columns.table, admit, origin)
    payload.write(pa.PythonFile(stream := trailer.Stream(), "w"))
    splitter = _FrameSplitter(stream, columns, writing.shares)
    has_index_column = columns.table.num_columns == frame.shape[1] + 1
    description = {
        "blocks": [part for block in blocks for part in splitter.blocks(*block)],
        "index": splitter.index(frame.index, frame.shape[1] if has_index_column else None),
        "columns": splitter.index(frame.columns) if x is frame else None,
        "name": None if x is frame else x.name,
        "attrs": x.attrs,
        "allows_duplicate_labels": x.flags.allows_duplicate_labels,
    }
    described = _pack(description, "its labels, its attrs or a column's dtype", writing)
    of_objects = [int(at) for values, places in blocks if _has_objects(values) for at in places]
    rebuilt_bytes = columns.table.select(of_objects).get_total_buffer_size()
    return trailer.DescribedStream(payload.layout, stream, described, rebuilt_bytes)


def _has_objects(values: Any) -> bool:
    if type(values) is np.ndarray:
        return bool(values.dtype.hasobject)
    return isinstance(values.dtype, pd.StringDtype) and values.dtype.storage == "python"


def _least_bytes(values: Any, max_bytes: int) -> int:
    """What a block will take as Arrow data, which is a copy of its strings."""
    if type(values) is not np.ndarray:
        return _least_bytes(np.asarray(values), max_bytes) if _has_objects(values) else 0
    if values.dtype != object:
        return values.size // 8 if values.dtype == bool else values.nbytes
    # Measuring every cell takes as long as converting it, so a sample says whether that is needed.
    step = values.size // _SAMPLED_CELLS + 1
    may_be_too_large = _text_bytes(values.flat[::step]) * step > max_bytes // 2
    return _text_bytes(values.flat) if may_be_too_large else 0


def _text_bytes(cells: Iterable[Any]) -> int:
    return sum(len(cell) for cell in cells if isinstance(cell, str | bytes))


def _check_cells(frame: Any, blocks: Blocks, writing: Writing) -> None:
    """Before pyarrow sees them, since a list that contains itself would crash it."""
    for values, places in blocks:
        if type(values) is np.ndarray and values.dtype == object:
            for cells, place in zip(values, places, strict=True):
                if pd.api.types.infer_dtype(cells).startswith(("mixed", "unknown")):
                    _pack(cells.tolist(), f"its column {frame.columns[place]!r:.80}", writing)


def _pack(value: Any, where: str, writing: Writing) -> TreePayload:
    """An error says where it is in the frame, in place of a path in the description."""
    try:
        return writing.pack(value)
    except (UnsupportedType, BadRequest) as error:
        error.args = (
            f"a frame cannot be stored because of {where}: {str(error).partition(': ')[2]}",
        )
        raise


class _FrameJoiner(Joiner):
    def __init__(self, source: trailer.Source) -> None:
        super().__init__(source.reading)
        self._source = source

    def take(self, placed: Any) -> Array:
        if type(placed) is not tuple:
            return super().take(placed)
        dtype, offset, shape, strides = placed
        memory, start = self._source.locate(offset)
        require(min(strides or [0]) >= 0 and max(strides or [0]) <= memory.size, "bad strides")
        return array_over(shape, numpy_types.resolve(dtype), memory, start, strides)

    def within_buffers(self, parts: Any, numbers: list[int]) -> Iterator[tuple[Any, list[int]]]:
        """A block, or several if its columns are stored in several buffers."""
        buffers = self._source.buffers
        if len(buffers.regions) == 1 or parts[0] != "numpy" or type(parts[1]) is not tuple:
            yield parts, numbers
            return
        dtype, first, (_, height), strides = parts[1]
        offsets = [first + n * strides[0] for n in range(len(numbers))] if strides else [first]
        columns = zip(offsets, numbers, strict=True)
        for _, group in groupby(columns, lambda column: buffers.locate(column[0])[0]):
            own = list(group)
            where = dtype, own[0][0], (len(own), height), strides if len(own) > 1 else None
            yield ("numpy", where), [number for _, number in own]

    def column(self, number: int) -> Any:
        return self._source.table.column(number)


def decode(source: trailer.Source, form: str) -> Any:
    joiner, about = _FrameJoiner(source), source.description
    index, blocks = joiner.index(about["index"]), []
    stored = [own for block in about["blocks"] for own in joiner.within_buffers(*block)]
    for parts, numbers in stored:
        values = joiner.array(parts)
        if type(values) is np.ndarray and values.ndim == 1:
            values = values[None]
        blocks.append((values, np.array(numbers, np.intp)))
    if form == "series":
        ((values, _),) = blocks
        values = values[0] if type(values) is np.ndarray else values
        x = pd.Series(values, index, values.dtype, about["name"], copy=False)
    else:
        labels = joiner.index(about["columns"], is_data=False)
        if source.reading.is_unchecked:
            _check(blocks, len(index), len(labels))
        x = from_blocks(blocks, index, labels)
    if about["attrs"]:
        x.attrs = about["attrs"]
    if not about["allows_duplicate_labels"]:
        x.flags.allows_duplicate_labels = False
    return x


def _check(blocks: Blocks, height: int, width: int) -> None:
    places = sorted(place for _, own in blocks for place in own.tolist())
    require(len(places) == width and places == list(range(width)), "a column is missing")
    for values, own in blocks:
        shape = values.shape if type(values) is np.ndarray else (1, *values.shape)
        require(shape == (len(own), height), "a column has the wrong length")


def without_views(data: Any) -> Any:
    """For pandas, pyarrow cannot convert Polars's nested strings, or its unsigned categories."""
    if isinstance(data, pa.Table):
        fields = [field.with_type(_unviewed(field.type, True)) for field in data.schema]
        wanted = pa.schema(fields, data.schema.metadata)
        return data if wanted == data.schema else data.cast(wanted)
    return data if (kind := _unviewed(data.type, True)) == data.type else data.cast(kind)


def _unviewed(kind: Any, is_outermost: bool = False) -> Any:
    types = pa.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        large = pa.large_string() if types.is_string_view(kind) else pa.large_binary()
        return kind if is_outermost else large
    if types.is_dictionary(kind):
        index = pa.int64() if types.is_unsigned_integer(kind.index_type) else kind.index_type
        return pa.dictionary(index, _unviewed(kind.value_type), kind.ordered)
    fields = [f.with_type(_unviewed(f.type)) for f in map(kind.field, range(kind.num_fields))]
    if types.is_struct(kind):
        return pa.struct(fields)
    if types.is_large_list(kind) or types.is_list(kind):
        return pa.large_list(fields[0]) if types.is_large_list(kind) else pa.list_(fields[0])
    return pa.list_(fields[0], kind.list_size) if types.is_fixed_size_list(kind) else kind
