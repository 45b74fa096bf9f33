"""Drops the data that a slice of an Arrow array no longer refers to.

Arrow's IPC writer cuts most slices by itself. It writes whole the data buffers of string and binary
views, the children of list views and dense unions, and the offsets of an empty slice. A dictionary
is kept whole on purpose: Arrow counts arrays with different dictionaries as unequal.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

_SLACK_BYTES = 1024  # waste below this is not worth a copy
_SLACK_ITEMS = 64
_BUFFER_COST_BYTES = 1024  # what each of a view's data buffers costs a reader, as bytes copied
_INLINE_BYTES = 12  # a view this short holds its own data


def may_waste(data_type: Any) -> bool:
    """False where a non-empty array of this type never needs `trim`."""
    special = isinstance(data_type, pa.BaseExtensionType) or types.is_dictionary(data_type)
    return special or _is_view(data_type) or data_type.num_fields > 0


def trim(array: Any) -> Any:
    """An equal array. Copies what the array refers to, and only if it drags much more along."""
    if not _wasteful(array):
        return array
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, trim(array.storage))
    if types.is_dictionary(kind):
        indices, dictionary = trim(array.indices), trim(array.dictionary)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered, safe=False)
    if _is_view(kind):
        plain = pa.large_string() if types.is_string_view(kind) else pa.large_binary()
        try:
            return array.cast(plain).cast(kind)
        except pa.ArrowCapacityError:  # one data buffer holds 2 GiB at most
            half = len(array) // 2
            return pa.concat_arrays([trim(array[:half]), trim(array[half:])])
    if _is_list_view(kind):
        sizes = _list_sizes(array).astype(array.sizes.type.to_pandas_dtype())
        offsets = np.cumsum(sizes, dtype=sizes.dtype) - sizes
        values = trim(array.flatten())
        return type(array).from_arrays(offsets, sizes, values, type=kind, mask=array.is_null())
    if _is_dense(kind):
        return _trim_dense_union(array)
    array = pa.concat_arrays([array])  # at offset zero, with its children cut to fit
    if not kind.num_fields:
        return array
    children = [trim(child) for child in _children(array)]
    buffers = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)


def _trim_dense_union(array: Any) -> Any:
    _, code_buffer, offset_buffer = array.buffers()[:3]
    codes = np.frombuffer(code_buffer or b"", np.int8, len(array), array.offset)
    offsets = np.frombuffer(offset_buffer or b"", np.int32, len(array), 4 * array.offset).copy()
    children = []
    for code, child in zip(array.type.type_codes, _children(array), strict=True):
        used = offsets[codes == code]
        start, end = (int(used.min()), int(used.max()) + 1) if used.size else (0, 0)
        offsets[codes == code] -= start
        children.append(trim(child[start:end]))
    buffers = [None, pa.py_buffer(codes), pa.py_buffer(offsets)]
    return pa.Array.from_buffers(array.type, len(array), buffers, children=children)


def dictionaries(array: Any) -> Iterator[Any]:
    """The dictionaries in the array, at any depth."""
    if types.is_dictionary(array.type):
        yield array.dictionary
    else:
        for child in _children(array):
            yield from dictionaries(child)


def _wasteful(array: Any) -> bool:
    kind = array.type
    if not len(array) and not types.is_dictionary(kind):
        return bool(array.get_total_buffer_size() > _SLACK_BYTES)
    if _is_view(kind):
        views, *data = array.buffers()[1:]
        lengths = np.frombuffer(views, np.int32, 4 * len(array), 16 * array.offset)[::4]
        needed = int(lengths.sum(where=lengths > _INLINE_BYTES, dtype=np.int64))
        cost = sum(_BUFFER_COST_BYTES + (buffer.size if buffer else 0) for buffer in data)
        return bool(cost > 2 * needed + _BUFFER_COST_BYTES + _SLACK_BYTES)
    children = _children(array)
    if _is_list_view(kind) or _is_dense(kind):
        needed = len(array) if _is_dense(kind) else int(_list_sizes(array).sum())
        if sum(map(len, children)) > 2 * needed + _SLACK_ITEMS:
            return True
    return any(map(_wasteful, children))


def _children(array: Any) -> list[Any]:
    """The parts of its children that the IPC writer would write."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return [array.storage]
    if types.is_dictionary(kind):
        return [array.indices, array.dictionary]
    if types.is_struct(kind) or types.is_union(kind):
        return [array.field(index) for index in range(kind.num_fields)]
    if types.is_run_end_encoded(kind):
        start, length = array.find_physical_offset(), array.find_physical_length()
        return [array.run_ends.slice(start, length), array.values.slice(start, length)]
    if types.is_fixed_size_list(kind):
        return [array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)]
    if _is_list_view(kind):
        return [array.values]
    if not kind.num_fields:
        return []
    if not len(array):
        return [array.values[:0]]
    return [array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]]


def _list_sizes(array: Any) -> Any:
    sizes = pa.Array.from_buffers(
        array.sizes.type, len(array), array.buffers()[0:3:2], -1, array.offset
    )
    return sizes.fill_null(0).to_numpy()


def _is_view(kind: Any) -> bool:
    return bool(types.is_string_view(kind) or types.is_binary_view(kind))


def _is_list_view(kind: Any) -> bool:
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def _is_dense(kind: Any) -> bool:
    return bool(types.is_union(kind) and kind.mode == "dense")
