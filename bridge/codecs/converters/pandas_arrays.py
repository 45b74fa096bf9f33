"""Takes pandas's arrays and indexes apart into NumPy arrays and plain values, and joins them."""

from types import NoneType
from typing import Any

import numpy as np
import pandas as pd

from bridge.codecs.converters.numpy import objects_in
from bridge.codecs.interface import Part, Reading, require
from bridge.errors import UnsupportedType
from bridge.tensors.sources import Array

Parts = tuple[Any, ...]  # begins with the name of the `Joiner`'s method for it

_ARRAYS = pd.arrays
_MASKED = {
    kind.__name__: kind
    for kind in (_ARRAYS.BooleanArray, _ARRAYS.FloatingArray, _ARRAYS.IntegerArray)
}
_INDEXES = (
    pd.Index,
    pd.CategoricalIndex,
    pd.DatetimeIndex,
    pd.IntervalIndex,
    pd.PeriodIndex,
    pd.TimedeltaIndex,
)
_MOST_LISTED = 64  # so few strings are quicker as a list than as Arrow data


def _refusal(x: Any) -> UnsupportedType:
    return UnsupportedType(
        f"Bridge does not know {type(x).__name__}: convert it with astype, "
        "or connect with pickle=True"
    )


class Splitter:
    """A `number` is that of the Arrow column that was made from the array, if there is one."""

    def place(self, array: Array) -> Any:
        """What stands for the array's elements."""
        return Part(array)

    def column(self, number: int | None) -> Any:
        return None

    def index(self, x: Any, number: int | None = None) -> Parts:
        if type(x) is pd.RangeIndex:
            return "range", x.name, x.start, x.stop, x.step
        if type(x) is pd.MultiIndex:
            levels, codes = (
                list(map(self.index, x.levels)),
                [self.place(np.asarray(c)) for c in x.codes],
            )
            return "multi", list(x.names), levels, codes, x.sortorder
        if type(x) not in _INDEXES:
            raise _refusal(x)
        is_numpy = type(x.array) is _ARRAYS.NumpyExtensionArray
        step = x.freq if type(x) in (pd.DatetimeIndex, pd.TimedeltaIndex) else None
        return "flat", x.name, self.array(np.asarray(x) if is_numpy else x.array, number), step

    def array(self, x: Any, number: int | None = None) -> Parts:
        kind = type(x)
        if kind is np.ndarray:
            return self._objects(x, number) if x.dtype == object else ("numpy", self.place(x))
        if kind is _ARRAYS.NumpyExtensionArray:
            return "wrapped", self.array(np.asarray(x))
        if kind in (_ARRAYS.DatetimeArray, _ARRAYS.TimedeltaArray):
            return "times", self.place(x._ndarray), getattr(x, "tz", None)
        if kind is _ARRAYS.PeriodArray:
            return "periods", self.place(x.asi8), x.freq
        if _MASKED.get(kind.__name__) is kind:
            return "masked", kind.__name__, self.place(x._data), self.place(x._mask)
        if kind is pd.Categorical:
            return "categorical", self.place(x.codes), self.index(x.categories), x.ordered
        if kind is _ARRAYS.IntervalArray:
            return "intervals", self.index(x.left), self.index(x.right), x.closed
        if kind is _ARRAYS.SparseArray:
            positions = self.place(x.sp_index.to_int_index().indices)
            return "sparse", self.array(x.sp_values), positions, len(x), x.fill_value, x.kind
        if type(x.dtype) is pd.StringDtype:
            return "strings", x.dtype.storage, x.dtype.na_value is pd.NA, self._strings(x, number)
        if kind is _ARRAYS.ArrowExtensionArray:
            return "arrow", self._arrow(x.__arrow_array__(), number)
        raise _refusal(x)

    def _objects(self, x: Array, number: int | None) -> Parts:
        items, column = x.tolist(), self.column(number)
        if column is not None and str(column.type) in ("string", "large_string"):
            kinds = set(map(type, items))
            if kinds <= {str, NoneType} or kinds == {str, float}:  # Arrow takes only NaN for text
                return "texts", number, float in kinds
        return "objects", items

    def _strings(self, x: Any, number: int | None) -> Any:
        if len(x) <= _MOST_LISTED and number is None:
            return x.to_numpy(object, na_value=None).tolist()
        if x.dtype.storage != "python":
            return self._arrow(x.__arrow_array__(), number)
        return (
            number
            if self.column(number) is not None
            else x.to_numpy(object, na_value=None).tolist()
        )

    def _arrow(self, chunks: Any, number: int | None) -> Any:
        column = self.column(number)
        return number if column is not None and column.type == chunks.type else Part(chunks)


class Joiner:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._is_unchecked = reading.is_unchecked
        self._is_data = True  # rather than labels or categories, which `strict` lets be copied

    def take(self, placed: Any) -> Array:
        require(type(placed) is np.ndarray, "an array is missing")
        array: Array = placed
        return array

    def column(self, number: int) -> Any:
        raise ValueError("only a frame has columns")

    def index(self, parts: Parts, is_data: bool = True) -> Any:
        was_data, self._is_data = self._is_data, self._is_data and is_data
        index = getattr(self, f"_{parts[0]}_index")(*parts[1:])
        self._is_data = was_data
        return index

    def array(self, parts: Parts) -> Any:
        return getattr(self, f"_{parts[0]}_array")(*parts[1:])

    def _copying(self, length: int) -> None:
        if length and self._is_data:
            self._reading.convert(
                "a column or an index of Python objects",
                "give it a dtype such as 'string[pyarrow]' or 'category', or ask for 'pyarrow'",
            )

    def _range_index(self, name: Any, start: int, stop: int, step: int) -> Any:
        return pd.RangeIndex.from_range(range(start, stop, step), name)

    def _multi_index(self, names: Any, levels: Any, codes: Any, sortorder: Any) -> Any:
        return pd.MultiIndex(
            [self.index(level, is_data=False) for level in levels],
            list(map(self.take, codes)),
            sortorder,
            names,
            verify_integrity=self._is_unchecked,
        )

    def _flat_index(self, name: Any, parts: Parts, step: Any) -> Any:
        values = self.array(parts)
        index = pd.Index(values, values.dtype, False, name, tupleize_cols=False)
        if step is not None:  # the public setter would compute the whole range to compare it
            require(isinstance(step, pd.offsets.BaseOffset), "a frequency is no offset")
            (index if hasattr(type(index), "_freq") else index.array)._freq = step
        return index

    def _numpy_array(self, placed: Any) -> Any:
        return self.take(placed)

    def _objects_array(self, items: list[Any]) -> Any:
        self._copying(len(items))
        return objects_in(items)

    def _texts_array(self, number: int, has_nan: bool) -> Any:
        column = self.column(number)
        self._copying(len(column))
        self._reading.count_copy(column.get_total_buffer_size())
        values = column.to_numpy()
        if has_nan:
            values[column.is_null().to_numpy()] = np.nan
        return values

    def _wrapped_array(self, parts: Parts) -> Any:
        return _ARRAYS.NumpyExtensionArray(self.array(parts))

    def _times_array(self, placed: Any, zone: Any) -> Any:
        values = self.take(placed)
        unit, count = np.datetime_data(values.dtype)
        require(unit in ("s", "ms", "us", "ns") and count == 1, "times have no such unit")
        kind = _ARRAYS.DatetimeArray if values.dtype.kind == "M" else _ARRAYS.TimedeltaArray
        return kind._simple_new(
            values, dtype=pd.DatetimeTZDtype(unit, zone) if zone else values.dtype
        )

    def _periods_array(self, placed: Any, step: Any) -> Any:
        return _ARRAYS.PeriodArray(self.take(placed), dtype=pd.PeriodDtype(step))

    def _masked_array(self, name: str, values: Any, mask: Any) -> Any:
        return _MASKED[name](self.take(values), self.take(mask))

    def _categorical_array(self, codes: Any, categories: Parts, is_ordered: bool) -> Any:
        dtype = pd.CategoricalDtype(self.index(categories, is_data=False), is_ordered)
        return pd.Categorical.from_codes(self.take(codes), dtype=dtype, validate=self._is_unchecked)

    def _intervals_array(self, left: Parts, right: Parts, closed: str) -> Any:
        return _ARRAYS.IntervalArray.from_arrays(self.index(left), self.index(right), closed)

    def _sparse_array(self, parts: Parts, positions: Any, length: int, fill: Any, kind: str) -> Any:
        values, index = self.array(parts), pd._libs.sparse.IntIndex(length, self.take(positions))
        require(len(values) == index.npoints, "a sparse array lacks values")
        index = index.to_block_index() if kind == "block" else index
        return _ARRAYS.SparseArray._simple_new(values, index, pd.SparseDtype(values.dtype, fill))

    def _strings_array(self, storage: str, has_na: bool, data: Any) -> Any:
        options = {} if has_na or storage == "pyarrow_numpy" else {"na_value": np.nan}
        if pd.__version__ < "2.3" and options:
            storage, options = "pyarrow_numpy", {}
        elif pd.__version__ >= "3" and storage == "pyarrow_numpy":
            storage, options = "pyarrow", {"na_value": np.nan}
        dtype = pd.StringDtype(storage, **options)
        strings = self.column(data) if type(data) is int else data
        if storage == "python":
            self._copying(len(strings))
            if type(strings) is not list:
                self._reading.count_copy(strings.get_total_buffer_size())
        return pd.array(strings, dtype) if type(strings) is list else dtype.__from_arrow__(strings)

    def _arrow_array(self, data: Any) -> Any:
        return _ARRAYS.ArrowExtensionArray(self.column(data) if type(data) is int else data)
