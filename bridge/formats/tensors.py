"""Tensors to and from the bytes of a block."""

import math
import operator
from typing import Any

import numpy as np

from bridge import dtypes
from bridge._native import Region, Strided
from bridge.descriptor import Layout, Strides, extent, row_major, tensor_bytes
from bridge.errors import BadRequest
from bridge.formats import numpy_types, sources
from bridge.formats.numpy_types import Fields
from bridge.formats.payload import Admit
from bridge.formats.pieces import Pieces
from bridge.formats.sources import Array, array_over


class TensorPayload:
    __slots__ = ("_array", "_strided", "fields", "layout")

    def __init__(self, x: Any, dtype: Any, shape: Any, mutable: bool, admit: Admit) -> None:
        array, name = sources.as_array(x, admit)
        name, fields = (name, None) if name else numpy_types.describe(array.dtype)
        if dtype is not None and (wanted := numpy_types.parse(dtype)) != (name, fields):
            array = _reinterpret(x, array, name, wanted, admit)
            name, fields = wanted
        if shape is not None:
            array = _reshape(array, parse_shape(shape), admit)
        self._array = array
        self._strided = Strided.of_array(array)
        self.fields = fields
        self.layout = Layout("dlpack", name, array.shape, array.nbytes, mutable=mutable)

    def in_place(self) -> tuple[Strided, Strides] | None:
        flags = self._array.flags
        if self.layout.mutable and not flags.writeable:
            return None  # others were promised that these bytes do not change
        return self._strided, None if flags.c_contiguous else self._array.strides

    def stage(self, block: Region, cold: bool) -> Strides:
        """Copies in the source's own axis order, since transposing would be many times slower."""
        array = self._array
        if array.flags.c_contiguous or 0 in array.strides:
            self._strided.copy_to(block, 0, cold)
            return None
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        ordered = array.transpose(order)
        Strided.of_array(ordered).copy_to(block, 0, cold)
        if order == sorted(order):
            return None
        strides = row_major(ordered.shape, array.itemsize)
        return tuple(strides[order.index(axis)] for axis in range(array.ndim))

    def write_to(self, pieces: Pieces) -> None:
        pieces.add(self._strided)

    def packed(self) -> Strided:
        return self._strided

    def contiguous(self) -> Array | None:
        """The array, if its memory is the packed form already."""
        return self._array if self._array.flags.c_contiguous else None


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise BadRequest(f"shape: expected integers, got {shape!r}") from None


def fit_shape(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """A caller's `shape` for that many elements, with its one negative extent worked out."""
    known = [extent for extent in shape if extent >= 0]
    rest, fitted = math.prod(known), shape
    if len(known) == len(shape) - 1 and rest:
        fitted = tuple(extent if extent >= 0 else count // rest for extent in shape)
    if min(fitted, default=0) < 0 or tensor_bytes(fitted, 1) != count:
        raise _misfit(shape, count)
    return fitted


def _misfit(shape: tuple[int, ...], count: int) -> BadRequest:
    return BadRequest(f"shape: {shape} does not fit the data's {count} elements")


def _reinterpret(
    x: Any, array: Array, name: str, wanted: tuple[str, Fields], admit: Admit
) -> Array:
    if name != "uint8" or hasattr(x, "__dlpack__"):
        raise BadRequest(
            f"dtype: the data is {name}, not {wanted[0]}. `dtype` only says how to read raw bytes; "
            "convert a tensor before exporting it"
        )
    size = dtypes.item_bytes(wanted[0])
    if not size or array.size % size:
        raise BadRequest(f"dtype: {array.size} bytes are no whole number of {wanted[0]} elements")
    return np.ascontiguousarray(_reshape(array, (-1,), admit)).view(numpy_types.resolve(*wanted))


def _reshape(array: Array, shape: tuple[int, ...], admit: Admit) -> Array:
    if shape == array.shape:
        return array
    if not array.flags.c_contiguous:
        admit(array.nbytes)  # NumPy may have to copy
    try:
        return array.reshape(shape)
    except ValueError:
        raise _misfit(shape, array.size) from None


def blank(shape: Any, dtype: Any) -> tuple[Layout, np.dtype[Any]]:
    """Check the arguments of `empty`."""
    name, fields = numpy_types.parse(dtype)
    resolved, extents = numpy_types.resolve(name, fields), parse_shape(shape)
    return Layout("dlpack", name, extents, tensor_bytes(extents, resolved.itemsize)), resolved


def read(region: Region, layout: Layout, fields: Fields) -> Array:
    """An array over the region, which it keeps alive."""
    dtype = numpy_types.resolve(layout.dtype, fields)
    if layout.strides is None:
        return array_over(layout.shape, dtype, region)
    below, _ = extent(layout.shape, layout.strides, dtype.itemsize)
    return array_over(layout.shape, dtype, region, below, layout.strides)
