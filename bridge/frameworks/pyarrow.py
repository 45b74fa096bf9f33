"""pyarrow's data. Any other with the Arrow PyCapsule interface comes back as pyarrow's too."""

from functools import partial
from typing import Any

from bridge.frameworks.base import TableFramework
from bridge.tensors.sources import is_a


class PyArrow(TableFramework):
    name = "pyarrow"

    def owns(self, x: Any) -> bool:
        """Not an image or a labelled array, whose Arrow data is only its elements in a row."""
        offers = partial(hasattr, type(x))
        is_arrow = offers("__arrow_c_stream__") or offers("__arrow_c_array__")
        return is_arrow and not (offers("__array_interface__") or offers("dims"))

    def to_arrow(self, x: Any) -> tuple[Any, str | None]:
        return x, "pyarrow.batch" if is_a(x, "pyarrow", "RecordBatch") else None

    def from_arrow(self, module: Any, data: Any, form: str) -> Any:
        if form == "batch":
            batches = data.combine_chunks().to_batches()
            return batches[0] if batches else module.RecordBatch.from_pylist([], data.schema)
        return data.column(0) if form == "series" else data
