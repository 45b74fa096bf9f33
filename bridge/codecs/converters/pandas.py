"""pandas's scalars, offsets and dtypes, and its indexes and arrays outside a frame."""

from typing import Any

import numpy as np
import pandas as pd

from bridge.codecs.converters.pandas_arrays import Joiner, Splitter
from bridge.codecs.interface import Annotated, Reading, Writing, require
from bridge.errors import UnsupportedType


def split(x: Any, _: Writing) -> Annotated | None:
    kind = type(x)
    if x is pd.NA or x is pd.NaT:
        return Annotated("pandas.na" if x is pd.NA else "pandas.nat", None)
    if kind is pd.Timestamp:
        return Annotated("pandas.timestamp", x.isoformat(), (*_ticks(x), x.tz, x.fold))
    if kind is pd.Timedelta:
        return Annotated("pandas.timedelta", str(x), _ticks(x))
    if kind is pd.Period:
        return Annotated("pandas.period", str(x), (x.ordinal, x.freq))
    if kind is pd.Interval:
        return Annotated("pandas.interval", (x.left, x.right), x.closed)
    if isinstance(x, pd.offsets.BaseOffset):
        return _split_offset(x)
    if isinstance(x, pd.Index):
        return Annotated("pandas.index", Splitter().index(x))
    if isinstance(x, pd.api.extensions.ExtensionArray):
        return Annotated("pandas.array", Splitter().array(x))
    if isinstance(x, pd.api.extensions.ExtensionDtype):
        if kind is pd.CategoricalDtype:
            return Annotated("pandas.category", str(x), (x.categories, x.ordered))
        return Annotated("pandas.dtype", str(x), pd.array([], x))
    return None


def _ticks(x: Any) -> tuple[int, str]:
    return int(x.asm8.view(np.int64)), x.unit


def _timestamp(_: Any, detail: Any, __: Reading) -> Any:
    ticks, unit, zone, fold = detail
    naive = pd.Timestamp(np.datetime64(ticks, unit))
    if zone is None:
        return naive.replace(fold=1) if fold else naive
    return naive.tz_localize("UTC").tz_convert(zone)


def _split_offset(x: Any) -> Annotated:
    options = {key: value for key, value in x.kwds.items() if key != "calendar"}
    detail = type(x).__name__, x.n, x.normalize, options
    if getattr(pd.offsets, detail[0], None) is not type(x) or _offset(None, detail) != x:
        raise UnsupportedType(f"Bridge cannot store the offset {x!r}: connect with pickle=True")
    return Annotated("pandas.offset", x.freqstr, detail)


def _offset(_: Any, detail: Any, *__: object) -> Any:
    name, count, normalize, options = detail
    require(issubclass(kind := getattr(pd.offsets, name), pd.offsets.BaseOffset), "it is no offset")
    return kind(count, normalize, **options)


REBUILDERS = {
    "pandas.array": lambda parts, _, reading: Joiner(reading).array(parts),
    "pandas.category": lambda _, detail, __: pd.CategoricalDtype(*detail),
    "pandas.dtype": lambda _, empty, __: empty.dtype,
    "pandas.index": lambda parts, _, reading: Joiner(reading).index(parts),
    "pandas.interval": lambda ends, closed, _: pd.Interval(*ends, closed),
    "pandas.na": lambda *_: pd.NA,
    "pandas.nat": lambda *_: pd.NaT,
    "pandas.offset": _offset,
    "pandas.period": lambda _, detail, __: pd.Period(ordinal=detail[0], freq=detail[1]),
    "pandas.timedelta": lambda _, ticks, __: pd.Timedelta(np.timedelta64(*ticks)),
    "pandas.timestamp": _timestamp,
}
