"""Polars's frames. They need a trailer only for the few things that Arrow would change."""

from typing import Any

import polars as pl
import pyarrow as pa

from bridge.codecs import trailer
from bridge.codecs.arrow import ArrowPayload
from bridge.codecs.copies.footprint import CopiedPart
from bridge.codecs.interface import Reading, Writing
from bridge.errors import UnsupportedType
from bridge.tensors.payload import Admit, BasePayload

_WIDE = ("Int128", "UInt128")  # Arrow has no such integers, so its readers get their digits
_NOT_VIEWS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEW_BYTES = 16


def _portable(dtype: Any) -> Any:
    if isinstance(dtype, pl.List):
        return pl.List(_portable(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(_portable(dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _portable(field.dtype) for field in dtype.fields})
    if dtype == pl.Object:
        raise UnsupportedType(
            "a Polars column of the type Object holds pointers: give it another type, "
            "or put column.to_list()"
        )
    return pl.String if str(dtype) in _WIDE else dtype


def encode(_: Any, frame: Any, origin: str, admit: Admit, writing: Writing) -> BasePayload:
    casts = {
        name: own for name, dtype in frame.schema.items() if (own := _portable(dtype)) != dtype
    }
    payload = ArrowPayload(_cast(frame, casts), admit, origin)
    orders = _orders_of(frame)
    if not (casts or orders) and frame.width and all(frame.columns):
        return payload
    payload.write(pa.PythonFile(stream := trailer.Stream(), "w"))
    empty = frame.clear().write_ipc_stream(None).getvalue()
    description = writing.pack((empty, frame.height, *orders))
    return trailer.DescribedStream(payload.layout, stream, description)


def _orders_of(frame: Any) -> list[tuple[int, bool]]:
    """The position of each column that Polars knows to be sorted, and whether it descends."""
    if frame.height < 2:
        return []
    flags = enumerate(column.flags for column in frame.get_columns())
    return [
        (at, own["SORTED_DESC"]) for at, own in flags if own["SORTED_ASC"] or own["SORTED_DESC"]
    ]


def _is_sorted(column: Any, descends: bool) -> bool:
    return bool(column.is_sorted(descending=descends, nulls_last=column[-1] is None))


def _cast(frame: Any, dtypes: dict[str, Any]) -> Any:
    """Not by an expression, for which a column's name may be a pattern."""
    frame = frame.clone()
    for position, column in enumerate(frame.get_columns() if dtypes else ()):
        if column.name in dtypes:
            frame.replace_column(position, column.cast(dtypes[column.name]))
    return frame


def _count_wide(source: trailer.Source, positions: list[int]) -> None:
    what, advice = "a column of 128-bit integers", "give it a narrower type"
    source.reading.convert(what, advice)
    size_bytes = source.table.select(positions).get_total_buffer_size()
    source.reading.count_copy(size_bytes, CopiedPart(what, size_bytes, advice))


def count_string_views(data: Any, reading: Reading) -> None:
    """Polars makes a view of each string that another library has stored."""
    kinds = data.schema.types if isinstance(data, pa.Table) else [data.type]
    size_bytes = _VIEW_BYTES * len(data) * sum(kind in _NOT_VIEWS for kind in kinds)
    if size_bytes:
        remedy = "ask for 'pyarrow', or put it as a Polars frame"
        reading.count_copy(0, CopiedPart("Polars's table of strings", size_bytes, remedy))


def decode(source: trailer.Source, form: str) -> Any:
    empty, height, *orders = source.description
    schema = pl.read_ipc_stream(empty).schema
    if not schema:
        return pl.DataFrame(height=height) if height else pl.DataFrame()
    numbered = source.table.rename_columns([str(n) for n in range(len(schema))])
    frame: Any = pl.from_arrow(numbered, rechunk=False)
    frame.columns = list(schema)
    if casts := {name: dtype for name, dtype in schema.items() if frame.schema[name] != dtype}:
        _count_wide(source, [list(schema).index(name) for name in casts])
    frame = _cast(frame, casts)
    for position, descends in orders:
        column = frame.to_series(position)
        if not source.reading.is_unchecked or _is_sorted(column, descends):
            frame.replace_column(position, column.set_sorted(descending=descends))
    return frame.to_series() if form == "series" else frame
