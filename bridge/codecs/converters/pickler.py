"""Makes a pickle whose arrays and buffers are leaves of the tree beside it."""

import copyreg
import io
import pickle
import sys
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

from bridge.codecs.converters import class_names, indexes, pickled, registered
from bridge.codecs.converters.own import COLLECTIONS
from bridge.codecs.converters.pandas_owners import PandasArrays
from bridge.codecs.copies.libraries import loaded_copiers
from bridge.codecs.interface import Annotated, Part, Writing, unshareable
from bridge.common.pickles import Deferred, LimitedFile, leaf
from bridge.errors import BridgeError, UnsupportedType
from bridge.frameworks import torch_storages
from bridge.tensors import numpy_types
from bridge.tensors.sources import Array, is_a

_LEAST_BYTES = 1024  # anything smaller is quicker inside the pickle
_PLAIN_ARGUMENTS = 6  # of PyTorch's `_rebuild_tensor_v2`. A seventh has flags, such as `conj`.


def annotate(value: Any, writing: Writing) -> Annotated:
    if not writing.context.can_pass_pickles:
        raise UnsupportedType(
            f"this {type(value).__name__} could only be pickled, and no reader unpickles what a "
            "client sends without shared memory: register its classes with bridge.register"
        )
    file = LimitedFile(partial(writing.context.policy.check_size, exact=False))
    pickler = _Pickler(file, writing)
    try:
        pickler.dump(value)
    except (BridgeError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedType(f"this {type(value).__name__} cannot be pickled: {error}") from error
    writing.vouch()
    writing.count_rebuilt(file.tell())
    plain = {
        "pickle": Part(np.frombuffer(file.getbuffer(), np.uint8)),
        "buffers": pickler.buffers,
        "leaves": pickler.of_pandas.kept_apart(pickler.leaves, pickler.buffers),
    }
    return Annotated("pickle", plain, sys.implementation.cache_tag if pickler.has_code else None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, writing: Writing) -> None:
        self._writing = writing
        self._least_bytes = least_bytes = 1 if writing.mutable else _LEAST_BYTES
        # CuPy's own pickle gives each reader a copy.
        self._shares_cupy = writing.context.is_memoizing or writing.mutable
        self._growing: set[int] = set()  # the identities of storages that a module may resize
        self._copiers = loaded_copiers()
        self.leaves: list[Any] = []
        self.buffers: list[Part] = (buffers := [])
        self.of_pandas = PandasArrays()
        self.has_code = False

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= least_bytes:
                buffers.append(Part(np.frombuffer(raw, np.uint8)))
            return raw.nbytes < least_bytes

        super().__init__(file, 5, buffer_callback=is_in_band)

    def reducer_override(self, x: Any) -> Any:
        kind = type(x)
        if split := registered.splitters.get(kind):
            return registered.rebuild, split(x)[1:]
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_code(x)
        if kind in COLLECTIONS or indexes.is_index(x):
            return leaf, (self._add_leaf(x),)
        if (copier := self._copiers.get(kind)) and copier.pickles_arrays:
            self._writing.count_rebuilt(copier.size_of(x))
        if kind in copyreg.dispatch_table:
            return NotImplemented
        if kind is CodeType:
            self.has_code = True
        elif kind is io.TextIOWrapper:  # cloudpickle would give a `StringIO` of all its text
            raise pickle.PicklingError("it has an open file")
        elif is_a(x, "onnxruntime", "InferenceSession"):
            raise pickle.PicklingError("share its model with integrations.onnx.inference_session")
        elif issubclass(kind, np.ndarray):
            return self._reduce_array(x)
        elif self.of_pandas.is_owner(x):
            return self.of_pandas.renewed(x.__reduce_ex__(5), self._can_be_leaf)
        elif self._shares_cupy and kind is getattr(sys.modules.get("cupy"), "ndarray", None):
            return leaf, (self._add_leaf(Part(x)),)
        elif "torch" in sys.modules:
            return self._reduce_for_torch(x)
        return NotImplemented

    def _add_leaf(self, value: Any) -> int:
        self.leaves.append(value)
        return len(self.leaves) - 1

    def _part(self, value: Any) -> Deferred:
        return Deferred(leaf, self._add_leaf(Part(value)))

    def _reduce_code(self, x: Any) -> Any:
        if not class_names.is_in_main(x):
            return super().reducer_override(x)
        definition = self._writing.definition_of(x)
        return (pickled._from_main, (x.__qualname__, definition)) if definition else NotImplemented

    def _can_be_leaf(self, x: Array) -> bool:
        return x.nbytes >= self._least_bytes and is_reduced_as_usual(x)

    def _reduce_array(self, x: Array) -> Any:
        """NumPy keeps in the pickle any array that has gaps, or a dtype such as datetime64."""
        if self._can_be_leaf(x):
            return pickled._array, (self._part(np.asarray(x)), type(x), x.flags.writeable)
        if not self._writing.mutable or not x.size or self.of_pandas.owns(x):
            return NotImplemented
        if type(x) in (np.ndarray, np.ma.MaskedArray):  # the tree shares it, or says why not
            return leaf, (self._add_leaf(x),)
        if x is np.ma.masked:
            return NotImplemented
        raise unshareable(f"a {type(x).__name__}, which is pickled in a way of its own,")

    def _reduce_for_torch(self, x: Any) -> Any:
        if is_a(x, "torch", "Tensor"):
            return _reduce_tensor(x)
        if is_a(x, "torch", "TypedStorage"):
            return pickled._typed_storage, (x._untyped_storage, x.dtype)
        if is_a(x, "torch", "UntypedStorage") and x.device.type in ("cpu", "cuda"):
            return self._reduce_storage(x)
        if is_a(x, "torch.nn", "Module") and not self._writing.mutable:
            self._note_growing_buffers(x)
        return NotImplemented

    def _note_growing_buffers(self, module: Any) -> None:
        """Not views of larger storages, which would be copied whole."""
        attributes = vars(module)
        for name, buffer in (*attributes.get("_buffers", {}).items(), *attributes.items()):
            if torch_storages.may_grow(module, name, buffer):
                storage = buffer.untyped_storage()
                if storage.nbytes() <= buffer.nbytes:
                    self._growing.add(storage._cdata)

    def _reduce_storage(self, x: Any) -> Any:
        may_grow = x._cdata in self._growing
        if x.device.type != "cpu":
            rebuild = pickled._copy_of_storage_under if may_grow else pickled._storage_under
            return rebuild, (self._part(torch_storages.as_tensor(x)),)
        data = torch_storages.as_array(x)
        if data.nbytes < self._least_bytes:
            return pickled._copy_of_storage, (data.tobytes(),)
        return pickled._copy_of_storage if may_grow else pickled._storage, (self._part(data),)


def is_reduced_as_usual(x: Array) -> bool:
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
    return pickled._tensor, (storage._untyped_storage, x.dtype, offset, shape, strides)
