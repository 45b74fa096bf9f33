"""The memory under PyTorch's tensors. PyTorch resizes it only if it has allocated it itself."""

import sys
import weakref
from types import FunctionType
from typing import Any

import numpy as np

from bridge import _native
from bridge.tensors.sources import Array, array_over

_SMALL_BYTES = 64 << 10
_RESIZING = frozenset({"resize_", "resize_as_"})

_resized_by: "weakref.WeakKeyDictionary[type, set[str]]" = weakref.WeakKeyDictionary()


def as_tensor(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def as_array(storage: Any) -> Array:
    return bytes_of(as_tensor(storage))


def tensor_in(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    """For a storage on the host."""
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
    return tensor.set_(storage, offset, shape, strides)


def over(array: Array) -> Any:
    """A storage that uses the array's memory."""
    import torch

    return torch.from_numpy(array).untyped_storage() if array.size else torch.UntypedStorage()


def copy_of(data: Any) -> Any:
    """A storage that has a copy of those bytes, and can be resized."""
    import torch

    return torch.tensor(np.frombuffer(data, np.uint8), device="cpu").untyped_storage()


def bytes_of(tensor: Any) -> Array:
    """For a contiguous one on the host. `numpy()` would keep it from ever being resized again."""
    size_bytes = tensor.nbytes
    if not size_bytes:
        return np.empty(0, np.uint8)
    opened = _native.open_capsule(sys.modules["torch"].to_dlpack(tensor))
    return array_over(size_bytes, np.uint8, opened.region(0, size_bytes))


def may_grow(module: Any, name: str, buffer: Any) -> bool:
    """Whether a buffer is small, or one of its module's methods names it along with `resize_`."""
    torch = sys.modules["torch"]
    if type(buffer) is not torch.Tensor or buffer.layout is not torch.strided:
        return False
    return buffer.nbytes <= _SMALL_BYTES or name in _names_resized_by(type(module))


def _names_resized_by(kind: type) -> set[str]:
    if kind not in _resized_by:
        members = (member for owner in kind.__mro__ for member in vars(owner).values())
        uses = map(_names_in, members)
        _resized_by[kind] = {name for names in uses if names & _RESIZING for name in names}
    return _resized_by[kind]


def _names_in(method: Any) -> set[str]:
    if type(method) is not FunctionType:
        return set()
    return {*method.__code__.co_names, *_names_in(vars(method).get("__wrapped__"))}
