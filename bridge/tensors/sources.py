"""A DLPack producer, a capsule or a buffer, seen as a NumPy array over the same memory."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from bridge import _native
from bridge.errors import BridgeError, UnsupportedType
from bridge.tensors import numpy_types
from bridge.tensors.payload import Admit
from bridge.wire import dtypes
from bridge.wire.descriptor import extent, row_major
from bridge.wire.limits import MAX_DIMENSIONS

Array = np.ndarray[Any, np.dtype[Any]]

# `ndarray(shape, dtype, region, offset, strides)`. NumPy's stubs know only the standard buffers.
array_over: Callable[..., Array] = np.ndarray

_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and the pinned host memory of CUDA and ROCm
_GPUS = (2, 10, 13)  # CUDA, ROCm, and CUDA's managed memory
REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)
SPARSE = "a sparse {} cannot be shared: export its {}, or its index and value arrays one by one"


class OnDevice(Exception):
    """The tensor is on a GPU. It is an object with `__dlpack__`, or a capsule that was opened."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def is_a(x: Any, module: str, name: str) -> bool:
    """Imports nothing. Another thread may be half way through importing the module."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def bytes_held_by(x: Any) -> int | None:
    """For any library's array or table. Older pyarrow's `nbytes` raises for the types of views."""
    if hasattr(type(x), "get_total_buffer_size"):
        return int(x.get_total_buffer_size())
    return getattr(x, "nbytes", None)


def as_array(x: Any, admit: Admit) -> tuple[Array, str | None]:
    """The array, and the element type's name where the array's dtype may not tell it.

    Copies only a source whose memory does not hold its values, and asks `admit` first.
    """
    if ".sparse" in f".{type(x).__module__}":
        raise UnsupportedType(SPARSE.format("array", "todense()"))
    if type(x).__name__ == "PyCapsule":
        return read_foreign(open_tensor(x), admit)
    if hasattr(x, "__bridge_array__"):
        array, name = x.__bridge_array__()
        return array, name
    if hasattr(x, "__dlpack__"):
        return from_producer(x, admit)
    return _from_buffer(x), None


def out_of_reach(device: object) -> UnsupportedType:
    return UnsupportedType(
        f"only host, CUDA and ROCm memory can be exported: move the tensor from {device} to cpu"
    )


def from_producer(x: Any, admit: Admit) -> tuple[Array, str]:
    with suppress(AttributeError, *REFUSALS):  # then its capsule tells, or the lack of one
        if x.__dlpack_device__()[0] in _GPUS:
            raise OnDevice(x)
    return read_foreign(open_tensor(x), admit)


def open_tensor(x: Any, stream: int | None = None) -> _native.Foreign:
    """Consume a capsule, or get one from its producer."""
    capsule = x
    if type(x).__name__ != "PyCapsule":
        on_stream = {} if stream is None else {"stream": stream}
        try:
            try:
                capsule = x.__dlpack__(max_version=(1, 1), **on_stream)
            except TypeError:  # a producer from before DLPack 1.0
                capsule = x.__dlpack__(**on_stream)
        except REFUSALS as error:
            raise UnsupportedType(f"{type(x).__name__} gave no DLPack capsule: {error}") from error
    try:
        return _native.open_capsule(capsule)
    except ValueError as error:
        raise _unreadable(error) from None


def _unreadable(cause: object) -> UnsupportedType:
    return UnsupportedType(f"cannot read the DLPack capsule: {cause}")


def describe(tensor: _native.Foreign) -> tuple[str, list[int], list[int]]:
    """Its dtype's name, its shape, and its strides in elements."""
    code, bits, lanes = tensor.dtype
    shape = tensor.shape
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise _unreadable(f"its shape is {shape[:8]}")
    steps = tensor.strides or list(row_major(shape, 1))
    if name := dtypes.DLPACK_NAMES.get((code, bits, lanes)):
        return name, shape, steps
    name = dtypes.DLPACK_NAMES.get((code, bits, 1))  # a vector type becomes one more axis
    if name is None or bits < 8:
        raise _unreadable(f"type code {code} with {bits} bits and {lanes} lanes is not known")
    return name, [*shape, lanes], [*(step * lanes for step in steps), 1]


def read_foreign(tensor: _native.Foreign, admit: Admit) -> tuple[Array, str]:
    if tensor.device_type in _GPUS:
        raise OnDevice(tensor)
    if tensor.device_type not in _HOST_DEVICES:
        raise out_of_reach(f"DLPack device type {tensor.device_type}")
    name, shape, steps = describe(tensor)
    dtype = numpy_types.resolve(name)
    try:
        if dtypes.is_narrow(name) and not tensor.flags & _native.PADDED:
            return _unpack(tensor, shape, steps, tensor.dtype[1], admit).view(dtype), name
        strides = [step * dtype.itemsize for step in steps]
        below, span = extent(shape, strides, dtype.itemsize)
        return array_over(shape, dtype, tensor.region(below, span), below, strides), name
    except BridgeError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise _unreadable(error) from None


def _unpack(
    tensor: _native.Foreign, shape: list[int], steps: list[int], bits: int, admit: Admit
) -> Array:
    """Copies packed narrow elements into a byte each."""
    if any(n > 1 and a != b for n, a, b in zip(shape, steps, row_major(shape, 1), strict=True)):
        raise ValueError("a packed sub-byte tensor must be contiguous")
    admit(count := math.prod(shape))
    size = (count * bits + 7) // 8
    packed = array_over(size, np.uint8, tensor.region(0, size))
    spread = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(spread, axis=1, bitorder="little").reshape(shape)


def _from_buffer(x: Any) -> Array:
    try:
        view = memoryview(x)
    except TypeError:
        table = hasattr(x, "__arrow_c_stream__") or hasattr(x, "__arrow_c_array__")
        advice = "use to_arrow for it" if table else "convert it with numpy.asarray"
        raise UnsupportedType(
            f"{type(x).__name__} is no tensor: it has neither __dlpack__ nor a buffer; {advice}"
        ) from None
    try:
        return np.asarray(view)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise UnsupportedType(
            f"cannot read a buffer of format {view.format!r} ({error}); export bytes(x) instead"
        ) from None
