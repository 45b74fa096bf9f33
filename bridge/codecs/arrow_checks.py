"""Checks that Arrow data from a file or a peer is safe to read."""

from typing import Any

import pyarrow as pa


def check_names(fields: Any) -> None:
    """Arrow's validation skips them, and pyarrow would raise whenever one is used."""
    for field in fields:
        field.name.encode()
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        check_names(map(kind.field, range(kind.num_fields)))


def check_values(data: Any) -> None:
    """Validate a table or a batch in full, except for the ranges of numbers.

    Real files have dates with a time of day, and decimals past their precision. Every reader opens
    those, and they lead to no memory outside the data.
    """
    try:
        data.validate(full=True)
    except pa.ArrowInvalid:
        data.validate()
        for column in data.columns:
            plain = _without_ranges(column.type)
            for chunk in getattr(column, "chunks", [column]):
                (chunk if plain == column.type else chunk.view(plain)).validate(full=True)


def _without_ranges(kind: Any) -> Any:
    """A type with the same layout."""
    types = pa.types
    if types.is_date64(kind) or types.is_time(kind) or types.is_decimal(kind):
        return pa.binary(kind.byte_width)
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_ranges(kind.value_type), kind.ordered)
    fields = [f.with_type(_without_ranges(f.type)) for f in map(kind.field, range(kind.num_fields))]
    if types.is_struct(kind):
        return pa.struct(fields)
    if types.is_list(kind) or types.is_map(kind):
        return pa.list_(fields[0]) if fields[0] != kind.field(0) else kind
    if types.is_large_list(kind):
        return pa.large_list(fields[0])
    return pa.list_(fields[0], kind.list_size) if types.is_fixed_size_list(kind) else kind
