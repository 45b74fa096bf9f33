"""pandas's frames and series. A series goes as a frame, which keeps its name and its index."""

import sys
from typing import Any

from bridge.errors import UnsupportedType
from bridge.frameworks.base import TableFramework, subclass_refusal
from bridge.tensors.sources import is_a

_UNNAMED = "__series__"


class Pandas(TableFramework):
    name = "pandas"

    def owns(self, x: Any) -> bool:
        return is_a(x, "pandas", "DataFrame") or is_a(x, "pandas", "Series")

    def to_arrow(self, x: Any) -> tuple[Any, str | None]:
        if type(x) not in (sys.modules["pandas"].DataFrame, sys.modules["pandas"].Series):
            raise subclass_refusal(x, "a plain DataFrame or Series")
        if added := [name for name in x._metadata if name != "_name" and name in vars(x)]:
            raise UnsupportedType(
                f"the attribute {added[0]!r} would be lost: keep it in attrs, or connect with "
                "pickle=True"
            )
        if is_a(x, "pandas", "Series"):
            return x.to_frame(_UNNAMED if x.name is None else x.name), "pandas.series"
        return x, "pandas"

    def from_arrow(self, module: Any, data: Any, form: str) -> Any:
        """Copies the data. It is for Arrow data that has no description of a frame with it."""
        if not hasattr(data, "schema"):
            return data.to_pandas()
        frame = data.to_pandas()
        if form != "series":
            return frame
        series = frame.iloc[:, 0]
        return series.rename(None) if series.name == _UNNAMED else series


def with_named_series(data: Any, origin: str | None) -> Any:
    """The stored table, with a series that has no name as the column `values`."""
    if origin != "pandas.series" or data.column_names[0] != _UNNAMED:
        return data
    metadata = {k: v.replace(_UNNAMED.encode(), b"values") for k, v in data.schema.metadata.items()}
    return data.rename_columns(["values", *data.column_names[1:]]).replace_schema_metadata(metadata)
