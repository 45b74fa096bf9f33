"""Takes frames and tables apart as pickle does, and makes them again over other memory."""

import io
import pickle
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from bridge.integrations._datasets import arrays
from bridge.tensors.sources import is_a

_FRAMES = {
    "pandas": ("DataFrame", "Series", "Index"),
    "polars": ("DataFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch", "Array", "ChunkedArray"),
}


def is_frame(x: Any) -> bool:
    return any(is_a(x, package, name) for package, names in _FRAMES.items() for name in names)


def reduce_polars(x: Any) -> Any:
    """As Arrow data over the same memory. None if that would change it, or it is not Polars's."""
    polars = sys.modules.get("polars")
    if type(x) not in (getattr(polars, "DataFrame", None), getattr(polars, "Series", None)):
        return None
    assert polars
    is_series = type(x) is polars.Series
    frame = x.to_frame() if is_series else x
    if not frame.width or polars.Object in frame.dtypes:
        return None
    try:
        table = pa.table(frame)
    except pa.ArrowException:  # it has 128-bit integers
        return None
    if _from_arrow(table, False).schema != frame.schema:
        return None
    return _from_arrow, (table, is_series)


def _from_arrow(table: Any, is_series: bool) -> Any:
    import polars

    frame: Any = polars.from_arrow(table, rechunk=False)
    return frame.to_series() if is_series else frame


class Dismantled:
    """A frame's large arrays and buffers, and the rest of it."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.parts: list[Any] = []
        self._file = io.BytesIO()
        _Dismantler(self._file, self.parts).dump(frame)

    def rebuilt(self, replacements: dict[int, Any]) -> Any:
        """With the replacements of its parts, which are by their ids."""
        if not any(id(part) in replacements for part in self.parts):
            return self.frame
        parts = [replacements.get(id(part), part) for part in self.parts]
        self._file.seek(0)
        return _Rebuilder(self._file, parts).load()


class _Dismantler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, parts: list[Any]) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_id(self, x: Any) -> int | None:
        """Arrays of objects are parts too, so the objects in them are not copied."""
        is_part = x.nbytes >= arrays.LEAST_BYTES if type(x) is np.ndarray else type(x) is pa.Buffer
        if not is_part:
            return None
        self._parts.append(x)
        return len(self._parts) - 1

    def reducer_override(self, x: Any) -> Any:
        return reduce_polars(x) or NotImplemented


class _Rebuilder(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, parts: list[Any]) -> None:
        super().__init__(file)
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]
