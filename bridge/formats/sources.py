"""Whatever a caller exports, seen as a NumPy array over the same memory."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from bridge import _native, dtypes
from bridge.descriptor import MAX_DIMENSIONS, extent, row_major
from bridge.errors import BridgeError, UnsupportedType
from bridge.formats import numpy_types
from bridge.formats.payload import Admit

Array = np.ndarray[Any, np.dtype[Any]]

# `ndarray(shape, dtype, region, offset, strides)`. NumPy's stubs know only the standard buffers.
array_over: Callable[..., Array] = np.ndarray

_HOST_DEVICES = (1, 3, 11)  # DLPack's CPU, and the pinned host memory of CUDA and ROCm
_GPUS = (2, 10, 13)  # CUDA, ROCm, and CUDA's managed memory
_REFUSALS = (BufferError, TypeError, ValueError, RuntimeError)
_SPARSE = "a sparse {} cannot be shared: export its {}, or its index and value arrays one by one"
_MASKED = "a masked array would lose its mask: export x.filled(value), or data and mask separately"


class OnDevice(Exception):
    """The tensor is on a GPU. It is an object with `__dlpack__`, or a capsule that was opened."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


def is_a(x: Any, module: str, name: str) -> bool:
    """Imports nothing. Another thread may be half way through importing the module."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def as_array(x: Any, admit: Admit) -> tuple[Array, str | None]:
    """The array, and the element type's name where the array's dtype may not tell it.

    Copies only a source whose memory does not hold its values, and asks `admit` first.
    """
    if type(x) is np.ndarray:
        return x, None
    if is_a(x, "numpy.ma", "MaskedArray"):
        raise UnsupportedType(_MASKED)
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x), None
    if is_a(x, "torch", "Tensor"):
        x = _plain_torch(torch := sys.modules["torch"], x, admit)
        if x.is_cpu and x.element_size() == 1 and x.is_floating_point():  # older capsules lack them
            name = str(x.dtype).removeprefix("torch.")
            return _from_producer(x.view(torch.uint8), admit)[0].view(
                numpy_types.resolve(name)
            ), name
        if type(x) is torch.Tensor and x.is_cpu and x.element_size() > 1:
            with suppress(*_REFUSALS):  # `__dlpack__` takes ten times as long, and has the errors
                return _read_tensor(_native.open_capsule(torch.to_dlpack(x)), admit)
        return _from_producer(x, admit)
    if is_a(x, "jax", "Array"):
        return _from_jax(x, admit)
    if ".sparse" in f".{type(x).__module__}":
        raise UnsupportedType(_SPARSE.format("array", "todense()"))
    if type(x).__name__ == "PyCapsule":
        return _read_tensor(open_tensor(x), admit)
    if hasattr(x, "__bridge_array__"):
        array, name = x.__bridge_array__()
        return array, name
    if hasattr(x, "__dlpack__"):
        return _from_producer(x, admit)
    return _from_buffer(x), None


def _plain_torch(torch: Any, x: Any, admit: Admit) -> Any:
    if type(x) is not torch.Tensor and isinstance(x, torch.masked.MaskedTensor):
        raise UnsupportedType("a masked tensor would lose its mask: export x.to_tensor(value)")
    if x.is_nested:
        raise UnsupportedType("a nested tensor has no one shape: export x.to_padded_tensor(0)")
    if x.layout != torch.strided:
        raise UnsupportedType(_SPARSE.format("tensor", "to_dense()"))
    if x.is_quantized:
        raise UnsupportedType("a quantized tensor would lose its scale: export x.dequantize()")
    if not (x.is_cpu or x.is_cuda):
        raise _out_of_reach(x.device)
    if x.numel() and not _has_storage(x):
        raise UnsupportedType(
            f"this {type(x).__name__} has no memory of its own, as with a DTensor or a sharded "
            "parameter that has been freed: gather it into a plain tensor first"
        )
    x = x.detach()
    if x.is_conj() or x.is_neg():  # PyTorch's capsule refuses the first and ignores the second
        admit(x.numel() * x.element_size())
        x = x.resolve_conj().resolve_neg()
    return x


def _has_storage(x: Any) -> bool:
    """PyTorch would give a capsule all the same, with an offset from address zero."""
    try:
        storage = x.untyped_storage()
        count = x.numel() if x.is_contiguous() else extent(x.shape, x.stride(), 1)[1]
        needed = (x.storage_offset() + count) * x.element_size()
        return bool(storage.data_ptr() and needed <= storage.nbytes())
    except RuntimeError:
        return False


def _from_jax(x: Any, admit: Admit) -> tuple[Array, str | None]:
    try:
        devices = x.devices()
        if away := [device for device in devices if device.platform not in ("cpu", "gpu")]:
            raise _out_of_reach(away[0])
        known = dtypes.DLPACK_TYPES.get(str(x.dtype))
        if len(devices) == 1 and known and known.bits >= 8:
            return _from_producer(x, admit)
        if any(device.platform == "gpu" for device in devices):
            raise UnsupportedType(
                f"a JAX array of {x.dtype} on {len(devices)} GPUs has no usable capsule: "
                "export jax.device_get(x), or its shards one by one"
            )
        # JAX has no capsule for shards, and its capsules do not say how narrow types are packed.
        admit(x.nbytes)
        return np.asarray(x), None
    except BridgeError:
        raise
    except (TypeError, RuntimeError, AttributeError) as error:
        raise UnsupportedType(f"this JAX array has no values to export: {error}") from error


def _out_of_reach(device: object) -> UnsupportedType:
    return UnsupportedType(
        f"only host, CUDA and ROCm memory can be exported: move the tensor from {device} to cpu"
    )


def _from_producer(x: Any, admit: Admit) -> tuple[Array, str]:
    with suppress(AttributeError, *_REFUSALS):  # then its capsule tells, or the lack of one
        if x.__dlpack_device__()[0] in _GPUS:
            raise OnDevice(x)
    return _read_tensor(open_tensor(x), admit)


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
        except _REFUSALS as error:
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


def _read_tensor(tensor: _native.Foreign, admit: Admit) -> tuple[Array, str]:
    if tensor.device_type in _GPUS:
        raise OnDevice(tensor)
    if tensor.device_type not in _HOST_DEVICES:
        raise _out_of_reach(f"DLPack device type {tensor.device_type}")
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
