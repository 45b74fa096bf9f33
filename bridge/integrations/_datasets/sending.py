"""Pickles a process that is being started, so that its dataset's data travels as references."""

import weakref
from collections.abc import Callable
from functools import cache, wraps
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from multiprocessing.process import BaseProcess
from typing import IO, Any

import numpy as np
import pyarrow as pa
import torch

from bridge.codecs.converters.pickler import is_reduced_as_usual
from bridge.common.pickles import Deferred
from bridge.common.warning import warn
from bridge.errors import BridgeError, FallbackWarning
from bridge.frameworks import torch_storages
from bridge.integrations._datasets import arrays, frames, items
from bridge.integrations._datasets.blobs import Blob, MappedBlobs
from bridge.integrations._datasets.collections import SharedMap, SharedRecords
from bridge.integrations._datasets.copies import Copies
from bridge.integrations._pickling import Pickler, Take
from bridge.tensors.sources import Array

# The workers of Bridge's own loader, with the copies that they are to use
loader_workers: "weakref.WeakKeyDictionary[BaseProcess, Copies]" = weakref.WeakKeyDictionary()
# A child needs these until it has started, and its parent may drop the dataset before that.
_sent: "weakref.WeakKeyDictionary[Any, list[Blob]]" = weakref.WeakKeyDictionary()


@cache
def install() -> None:
    """The standard library calls `reduction.dump` only to start a process."""
    reduction.dump = _sending_references(reduction.dump)


def _sending_references(usual: Callable[..., None]) -> Callable[..., None]:
    @wraps(usual)
    def dump(obj: Any, file: IO[bytes], protocol: int | None = None) -> None:
        if not (isinstance(obj, BaseProcess) and get_spawning_popen()):
            return usual(obj, file, protocol)
        copies = loader_workers.pop(obj, None)
        mapped = MappedBlobs()
        if not (copies or mapped):
            return usual(obj, file, protocol)
        items.forget_unused_items()
        file.write(_Sender(mapped, copies, protocol).pack(obj))
        return None

    return dump


class _Sender(Pickler):
    def __init__(self, mapped: MappedBlobs, copies: Copies | None, protocol: int | None) -> None:
        super().__init__("", arrays.LEAST_BYTES, protocol=protocol)
        self._mapped = mapped
        self._copies = copies
        self._reducing: Any = None

    def reduce(self, x: Any) -> Any:
        kind = type(x)
        if kind is Blob:
            return _reduce_blob(x)
        if kind is SharedRecords or kind is SharedMap:
            return x.as_reference()
        self._reducing = x
        if kind is torch.UntypedStorage:
            return self._reduce_storage(x)
        if kind is np.ndarray:
            return self._reduce_array(x) or super().reduce(x)
        if kind is pa.Buffer:
            return self._reduce_buffer(x) or super().reduce(x)
        if issubclass(kind, np.ndarray) and self._copies and is_reduced_as_usual(x):
            return _as_subclass(x)
        return frames.reduce_polars(x)

    def export(
        self, x: Array, may_share: bool = False, take: Take | None = None
    ) -> Deferred | None:
        return self._copies.of_array(x, self._reducing) if self._copies else None

    def _reduce_array(self, x: Array) -> Any:
        found = self._mapped.locate(x.ctypes.data) if x.size else None
        return found and (arrays.array_in, (*found, x.shape, x.dtype, x.strides, x.flags.writeable))

    def _reduce_buffer(self, x: Any) -> Any:
        found = self._mapped.locate(x.address) if x.is_cpu and x.size else None
        return found and (arrays.buffer_in, (*found, x.size))

    def _reduce_storage(self, x: Any) -> Any:
        """One that is in shared memory is there so that all processes see each other's writes."""
        if x.device.type != "cpu" or x.is_shared() or not x.nbytes():
            return None
        if found := self._mapped.locate(x.data_ptr()):
            return arrays.storage_in, (*found, x.nbytes())
        copy = self._copies.of_storage(x) if self._copies else None
        return copy and (torch_storages.over, (copy,))


def _as_subclass(x: Array) -> Any:
    """Such as a `memmap`, which NumPy pickles with all of its elements and without its file."""
    if x.nbytes < arrays.LEAST_BYTES:
        return None
    return np.ndarray.view, (np.asarray(x), type(x))


def _reduce_blob(blob: Blob) -> Any:
    try:
        current = blob.as_it_is_now()
    except BridgeError as error:
        warn(f"Bridge is pickling a dataset because of {type(error).__name__}", FallbackWarning)
        return _open_blob, (Blob.private, blob.endpoint, blob.as_array().tobytes())
    _sent.setdefault(get_spawning_popen(), []).append(current)
    return _open_blob, (Blob.open, current.endpoint, current.ref_id)


def _open_blob(make: Callable[..., Blob], *arguments: Any) -> Blob:
    install()  # for this process's own children
    return make(*arguments)
