"""Which framework a tensor or table came from, and the way back into one for a table."""

from importlib import import_module
from typing import Any

from bridge.errors import BadRequest, MissingFramework
from bridge.formats.sources import is_a

FOR_TENSORS = ("numpy", "torch", "jax", "cupy")
FOR_TABLES = ("pyarrow", "pandas", "polars")
_TENSOR_TYPES = (("torch", "Tensor"), ("jax", "Array"), ("cupy", "ndarray"))
_UNNAMED = "__series__"


def load(name: str, needed_by: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        missing = MissingFramework(
            f"{needed_by} needs the {name} package, which is not installed "
            f"or does not import: {error}"
        )
        missing.name = name
        raise missing from error


def parse(framework: object) -> tuple[str | None, str | None]:
    """Read `framework=`: the one for tensors and the one for tables, where it names them."""
    if framework is None:
        return None, None
    names = framework if isinstance(framework, tuple | list) else [framework]
    found: list[list[Any]] = [
        [name for name in names if name in known] for known in (FOR_TENSORS, FOR_TABLES)
    ]
    if sum(map(len, found)) != len(names) or max(map(len, found)) > 1:
        raise BadRequest(
            f"framework: expected one of {', '.join(FOR_TENSORS)}, one of {', '.join(FOR_TABLES)}, "
            f"or a pair of them, got {framework!r}"
        )
    return next(iter(found[0]), None), next(iter(found[1]), None)


def of_tensor(x: Any) -> str | None:
    """None for NumPy's, and for any other that has no way back."""
    return next((module for module, name in _TENSOR_TYPES if is_a(x, module, name)), None)


def is_table(x: Any) -> bool:
    has_capsule = hasattr(type(x), "__arrow_c_stream__") or hasattr(type(x), "__arrow_c_array__")
    return has_capsule or is_a(x, "pandas", "Series")  # which has none before pandas 3


def of_table(x: Any) -> tuple[Any, str | None]:
    """What to export, and its origin. A series goes as a frame, which keeps its name and index."""
    if is_a(x, "pandas", "Series"):
        return x.to_frame(_UNNAMED if x.name is None else x.name), "pandas.series"
    if is_a(x, "polars", "Series"):
        return x.to_frame(), "polars.series"
    if is_a(x, "pyarrow", "RecordBatch"):
        return x, "pyarrow.batch"
    return x, next((name for name in ("pandas", "polars") if is_a(x, name, "DataFrame")), None)


def with_named_series(data: Any, origin: str | None) -> Any:
    """The stored table, with a pandas series that has no name as the column `values`."""
    if origin != "pandas.series" or data.column_names[0] != _UNNAMED:
        return data
    metadata = {k: v.replace(_UNNAMED.encode(), b"values") for k, v in data.schema.metadata.items()}
    return data.rename_columns(["values", *data.column_names[1:]]).replace_schema_metadata(metadata)


def table_in(data: Any, origin: str | None, wanted: str | None) -> Any:
    """Arrow data in the framework that is wanted, or else in its own. pandas copies it."""
    own, _, form = (origin or "pyarrow").partition(".")
    name = wanted or (own if own in FOR_TABLES else "pyarrow")
    as_put = "getting this table as it was put, rather than with framework='pyarrow',"
    module = load(name, f"framework={name!r}" if wanted else as_put)
    if name == "pandas":
        frame = data.to_pandas()
        if form != "series":
            return frame
        series = frame.iloc[:, 0]
        return series.rename(None) if series.name == _UNNAMED else series
    if name == "polars":
        frame = module.from_arrow(data, rechunk=False)
        return frame.to_series() if form == "series" else frame
    if form == "batch":
        batches = data.combine_chunks().to_batches()
        return batches[0] if batches else module.RecordBatch.from_pylist([], data.schema)
    return data.column(0) if form == "series" else data
