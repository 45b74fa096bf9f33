"""Any other value, as a pickle whose arrays and buffers are leaves of the tree beside it."""

import copyreg
import io
import pickle
import sys
from typing import Any

import numpy as np

from bridge.codecs.converters import records, registered
from bridge.codecs.interface import Annotated, Part, Reading, Writing
from bridge.common.pickles import Deferred, Unpickler, leaf
from bridge.errors import BridgeError, UnsupportedType
from bridge.tensors import numpy_types
from bridge.tensors.sources import Array, is_a

_LEAST_BYTES = 1024  # anything smaller is quicker inside the pickle
_PLAIN_ARGUMENTS = 6  # of PyTorch's `_rebuild_tensor_v2`. A seventh has flags, such as `conj`.


class _LimitedFile(io.BytesIO):
    def __init__(self, writing: Writing) -> None:
        super().__init__()
        self._check_size = writing.context.policy.check_size

    def write(self, data: Any, /) -> int:
        self._check_size(self.tell() + memoryview(data).nbytes, False)
        return super().write(data)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shares_cupy: bool) -> None:
        self._shares_cupy = shares_cupy  # whose own pickle gives each reader a copy
        self.leaves: list[Any] = []
        self.buffers: list[Part] = (buffers := [])

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LEAST_BYTES:
                buffers.append(Part(np.frombuffer(raw, np.uint8)))
            return raw.nbytes < _LEAST_BYTES

        super().__init__(file, 5, buffer_callback=is_in_band)

    def reducer_override(self, x: Any) -> Any:
        kind = type(x)
        if split := registered.splitters.get(kind):
            return registered.rebuild, split(x)[1:]
        if kind is records.Records:
            return leaf, (self._add_leaf(x),)
        # NumPy keeps in the pickle any array that has gaps, or a dtype such as datetime64.
        if isinstance(x, np.ndarray) and x.nbytes >= _LEAST_BYTES and _is_reduced_as_usual(x):
            part = Deferred(leaf, self._add_leaf(Part(np.asarray(x))))
            return _array, (part, kind, x.flags.writeable)
        if self._shares_cupy and kind is getattr(sys.modules.get("cupy"), "ndarray", None):
            return leaf, (self._add_leaf(Part(x)),)
        if is_a(x, "torch", "Tensor") and kind not in copyreg.dispatch_table:
            return _reduce_tensor(x)
        if is_a(x, "torch", "TypedStorage"):
            return _typed_storage, (x._untyped_storage, x.dtype)
        if is_a(x, "torch", "UntypedStorage") and x.device.type in ("cpu", "cuda"):
            torch = sys.modules["torch"]
            data = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x)
            if x.device.type == "cpu":
                return _storage, (data.numpy(),)
            return _storage_under, (Deferred(leaf, self._add_leaf(Part(data))),)
        return NotImplemented

    def _add_leaf(self, value: Any) -> int:
        self.leaves.append(value)
        return len(self.leaves) - 1


def _is_reduced_as_usual(x: Array) -> bool:
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    is_usual = all(getattr(type(x), hook) is getattr(np.ndarray, hook) for hook in hooks)
    if not (is_usual and numpy_types.is_plain(x.dtype)):
        return False
    try:
        return bool(numpy_types.describe(x.dtype))
    except UnsupportedType:
        return False


def _reduce_tensor(x: Any) -> Any:
    """The same as PyTorch's own way for an ordinary tensor, but several times as quick to open."""
    torch = sys.modules["torch"]
    if type(x) is not torch.Tensor or not x.is_cpu or x.requires_grad:
        return NotImplemented
    rebuild, arguments = x.__reduce_ex__(5)
    if rebuild is not torch._utils._rebuild_tensor_v2 or len(arguments) != _PLAIN_ARGUMENTS:
        return rebuild, arguments
    storage, offset, shape, strides, *_ = arguments
    return _tensor, (storage._untyped_storage, x.dtype, offset, shape, strides)


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
    return tensor.set_(storage, offset, shape, strides)


def _array(part: Array, kind: type[Array], is_writable: bool) -> Array:
    array = part.view(kind)
    array.flags.writeable = is_writable
    return array


def _storage(array: Array) -> Any:
    import torch

    return torch.from_numpy(array).untyped_storage() if array.size else torch.UntypedStorage()


def _storage_under(data: Any) -> Any:
    return data.untyped_storage()


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def annotate(value: Any, writing: Writing) -> Annotated:
    if not writing.context.can_pass_pickles:
        raise UnsupportedType(
            f"this {type(value).__name__} could only be pickled, and no reader unpickles what a "
            "client sends without shared memory: register its classes with bridge.register"
        )
    pickler = _Pickler(file := _LimitedFile(writing), writing.context.is_memoizing)
    try:
        pickler.dump(value)
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedType(f"this {type(value).__name__} cannot be pickled: {error}") from error
    writing.vouch()
    stream = np.frombuffer(file.getbuffer(), np.uint8)
    plain = {"pickle": Part(stream), "buffers": pickler.buffers, "leaves": pickler.leaves}
    return Annotated("pickle", plain)


def _unpickle(plain: Any, _: Any, reading: Reading) -> Any:
    if not reading.context.may_pickle:
        raise UnsupportedType(
            "the value was pickled, and unpickling runs code: to allow it, connect with pickle=True"
        )
    if not reading.is_trusted:
        raise UnsupportedType(
            "the value was pickled, and Bridge unpickles only what this user's own processes pass "
            "through shared memory on one machine"
        )
    try:
        return Unpickler(plain["pickle"], plain["leaves"], plain["buffers"]).load()
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedType(f"unpickling the value raised {error!r}") from error


REBUILDERS = {"pickle": _unpickle}
