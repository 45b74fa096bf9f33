"""A pandas frame's Arrow columns, which are what every reader but pandas sees."""

import json
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bridge._native import Strided, are_finite
from bridge.codecs.pandas_blocks import Blocks, from_blocks
from bridge.tensors.sources import Array

_REFUSALS = (pa.ArrowException, ValueError, TypeError, OverflowError, LookupError, AttributeError)
_LEAST_QUICK_ROWS = 20_000


class Columns(NamedTuple):
    table: Any  # in one chunk
    as_text: set[int]  # the columns that Arrow has no type for, and that show each value as text


def to_arrow(frame: Any, blocks: Blocks) -> Columns:
    """What `pyarrow.table(frame)` gives, unless that refuses the frame."""
    floats = {
        place: column
        for values, places in blocks
        if _are_many_floats(values)
        for column, place in zip(_floats(values), places.tolist(), strict=True)
    }
    # pyarrow warns of labels and attrs that it cannot bring back, but the trailer has those.
    may_warn = frame.attrs or frame.columns.dtype == object or frame.index.names != [None]
    with warnings.catch_warnings(action="ignore") if may_warn else nullcontext():
        try:
            table, as_text = _whole(frame, blocks, floats), set[int]()
        except _REFUSALS:
            dense = from_blocks(blocks, frame.index, frame.columns)
            table, as_text = _column_by_column(dense, floats)
    return Columns(_readable(table.combine_chunks()), as_text)


def _readable(table: Any) -> Any:
    """Categories that are intervals or periods lose that label, or pyarrow could not read them."""
    for number, kind in enumerate(table.schema.types):
        if pa.types.is_dictionary(kind) and isinstance(kind.value_type, pa.BaseExtensionType):
            plain = pa.dictionary(kind.index_type, kind.value_type.storage_type, kind.ordered)
            chunks = [
                pa.DictionaryArray.from_arrays(
                    x.indices, x.dictionary.storage, ordered=kind.ordered
                )
                for x in table.column(number).chunks
            ]
            field = table.field(number).with_type(plain)
            table = table.set_column(number, field, pa.chunked_array(chunks, plain))
    return table


def _are_many_floats(values: Any) -> bool:
    is_float = type(values) is np.ndarray and values.dtype in (np.float32, np.float64)
    return is_float and values.shape[1] >= _LEAST_QUICK_ROWS and values.flags.aligned


def _floats(block: Array) -> Iterator[Any]:
    """With each NaN as a null. pyarrow takes ten times as long to find them."""
    kind = pa.from_numpy_dtype(block.dtype)
    finite = are_finite(list(map(Strided.of_array, block)), block.itemsize)
    for values, is_finite in zip(block, finite, strict=True):
        valid = (
            None if is_finite else pa.py_buffer(np.packbits(values == values, bitorder="little"))
        )
        yield pa.Array.from_buffers(kind, len(values), [valid, pa.py_buffer(values)])


def _whole(frame: Any, blocks: Blocks, floats: dict[int, Any]) -> Any:
    labels = frame.columns
    is_simple = labels.inferred_type in ("string", "integer") and labels.is_unique
    if not (floats and is_simple) or any(name in labels for name in frame.index.names):
        return _by_pyarrow(blocks, frame, labels)
    # pyarrow does the other columns, or else one of integers, so that it describes the labels.
    others = [block for block in blocks if not _are_many_floats(block[0])]
    others = others or [(np.empty((1, len(frame)), np.int8), np.zeros(1, np.intp))]
    kept = np.sort(np.concatenate([places for _, places in others]))
    renumbered = [(values, np.searchsorted(kept, places)) for values, places in others]
    table = _by_pyarrow(renumbered, frame, labels[kept])
    about = json.loads(table.schema.metadata[b"pandas"])
    numbers = [*kept.tolist(), *range(len(labels), len(labels) + table.num_columns - len(kept))]
    found = dict(zip(numbers, zip(table.columns, about["columns"], strict=True), strict=True))
    names = [*map(str, labels), *table.column_names[len(kept) :]]
    for number, column in floats.items():
        kind, name = f"float{column.type.bit_width}", names[number]
        entry = {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": kind}
        found[number] = column, entry | {"metadata": None}
    columns, about["columns"] = zip(*(found[number] for number in sorted(found)), strict=True)
    return pa.table(list(columns), names, metadata={b"pandas": json.dumps(about)})


def _by_pyarrow(blocks: Blocks, frame: Any, labels: Any) -> Any:
    own = from_blocks(blocks, frame.index, labels)
    own.attrs = frame.attrs
    return pa.Table.from_pandas(own, nthreads=1)


def _column_by_column(frame: Any, floats: dict[int, Any]) -> Columns:
    """For repeated labels, or values that Arrow has no type for."""
    names = [str(label) for label in frame.columns]
    sources = [floats.get(n) or frame.iloc[:, n] for n in range(len(names))]
    if type(frame.index).__name__ != "RangeIndex":
        for level, name in enumerate(frame.index.names):
            names.append(f"__index_level_{level}__" if name is None else str(name))
            sources.append(frame.index.get_level_values(level))
    columns, as_text = [], set()
    for number, source in enumerate(sources):
        try:
            columns.append(source if number in floats else pa.array(source, from_pandas=True))
        except _REFUSALS:
            texts = [None if x is None else _text(str(x)) for x in source]
            columns.append(pa.array(texts, pa.large_string()))
            as_text.add(number)
    return Columns(pa.table(columns, list(map(_text, names))), as_text)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
