"""Polars's frames and series."""

import sys
from typing import Any

from bridge.frameworks.base import TableFramework, subclass_refusal
from bridge.tensors.sources import is_a


class Polars(TableFramework):
    name = "polars"

    def owns(self, x: Any) -> bool:
        return is_a(x, "polars", "DataFrame") or is_a(x, "polars", "Series")

    def to_arrow(self, x: Any) -> tuple[Any, str | None]:
        if type(x) not in (sys.modules["polars"].DataFrame, sys.modules["polars"].Series):
            raise subclass_refusal(x, "a plain DataFrame or Series")
        return (x.to_frame(), "polars.series") if is_a(x, "polars", "Series") else (x, "polars")

    def from_arrow(self, module: Any, data: Any, form: str) -> Any:
        frame = module.from_arrow(data, rechunk=False)
        return frame.to_series() if form == "series" else frame
