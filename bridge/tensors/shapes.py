"""A caller's `shape` and `dtype` arguments."""

import math
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from bridge._native import Reader
from bridge.errors import BadRequest
from bridge.tensors import numpy_types
from bridge.wire.descriptor import Layout, tensor_bytes


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        is_sequence = type(shape) is tuple or (type(shape) is not int and np.iterable(shape))
        return tuple(map(operator.index, shape if is_sequence else (shape,)))
    except TypeError:
        raise BadRequest(f"shape: expected integers, got {shape!r}") from None


def fit_shape(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The shape for that many elements, with its one negative extent worked out."""
    known = [extent for extent in shape if extent >= 0]
    rest, fitted = math.prod(known), shape
    if len(known) == len(shape) - 1 and rest:
        fitted = tuple(extent if extent >= 0 else count // rest for extent in shape)
    if min(fitted, default=0) < 0 or tensor_bytes(fitted, 1) != count:
        raise misfit(shape, count)
    return fitted


def misfit(shape: tuple[int, ...], count: int) -> BadRequest:
    return BadRequest(f"shape: {shape} does not fit the data's {count} elements")


def blank(shape: Any, dtype: Any) -> tuple[Layout, Reader]:
    """Check the arguments of `empty`. The reader makes its array."""
    is_hashable = type(dtype) is str or isinstance(dtype, _DTYPE_TYPES)
    for extent in shape if type(shape) is tuple else (None,):
        if type(extent) is not int:  # such as 4.0, which the cache would take for 4
            shape = parse_shape(shape)
            break
    return (_remembered_blank if is_hashable else _blank)(dtype, shape)


def _blank(dtype: Any, shape: tuple[int, ...]) -> tuple[Layout, Reader]:
    name, fields = numpy_types.parse(dtype)
    resolved = numpy_types.resolve(name, fields)
    size_bytes = tensor_bytes(shape, resolved.itemsize)
    return Layout("dlpack", name, shape, size_bytes), Reader.of_array(resolved, shape, size_bytes)


_DTYPE_TYPES = (str, type, np.dtype)
_remembered_blank = lru_cache(maxsize=1024)(_blank)
