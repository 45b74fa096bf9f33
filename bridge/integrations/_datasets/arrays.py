"""Moves arrays and tensors into blobs. Those that overlap go on sharing their memory."""

import ctypes
import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bridge.frameworks import torch_storages
from bridge.integrations._datasets import blobs
from bridge.integrations._datasets.blobs import Blob, MappedBlobs
from bridge.tensors import numpy_types
from bridge.tensors.overlaps import Span
from bridge.tensors.sources import Array, array_over, is_a

LEAST_BYTES = 64 << 10  # of an array that is worth a blob of its own
_ALIGNMENT = 16  # that `malloc` gives, so it is the same in every process


def is_array(x: Any) -> bool:
    return type(x) is np.ndarray or isinstance(x, torch.Tensor) or is_a(x, "pyarrow", "Buffer")


def span_of(x: Any) -> Span | None:
    """The memory that it uses. None if that is not simply its elements, on the host."""
    if type(x) is np.ndarray:
        if not numpy_types.is_plain(x.dtype):
            return None
        return Span.of(x, x.ctypes.data, x.shape, x.strides, x.itemsize)
    if not isinstance(x, torch.Tensor):
        return Span(x.address, x.address + x.size, id(x)) if x.is_cpu else None
    with torch._C.DisableTorchFunctionSubclass():
        is_dense = x.layout == torch.strided and x.is_cpu and not (x.is_nested or x.is_quantized)
        is_wrapper = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if not is_dense or is_wrapper or x.requires_grad:
            return None
        storage = x.untyped_storage()
    return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), id(x))


class OwnMemory:
    """Tells this process's own memory from files and shared memory, which need no other copy."""

    def __init__(self) -> None:
        self._blobs = MappedBlobs()
        self._others: list[range] = []
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                addresses, access, _, _, inode, *_ = line.split()
                is_a_value = b"bridge-arena" in line and access != b"rw-s"
                if inode != b"0" and not is_a_value:
                    start, end = (int(address, 16) for address in addresses.split(b"-"))
                    self._others.append(range(start, end))
        self._starts = [mapping.start for mapping in self._others]

    def span_of(self, x: Any) -> Span | None:
        """None unless it is an array that may be moved."""
        span = span_of(x)
        if span is None or span.start == span.end:
            return span
        before = bisect_right(self._starts, span.start)
        is_others = before and span.start in self._others[before - 1]
        return None if is_others or self._blobs.locate(span.start) else span


@dataclass
class Run:
    """Arrays that overlap, and the addresses that they cover."""

    start: int
    end: int
    arrays: list[Any]

    @property
    def size_bytes(self) -> int:
        return self.end - self.start


def runs_of(arrays: Iterable[Any], memory: OwnMemory) -> list[Run]:
    """Of those that may be moved. Each comes once."""
    by_id = {id(x): x for x in arrays}
    spans = filter(None, map(memory.span_of, by_id.values()))
    runs: list[Run] = []
    for span in sorted(span for span in spans if span.start < span.end):
        if not runs or span.start >= runs[-1].end:
            runs.append(Run(span.start, span.end, []))
        runs[-1].end = max(runs[-1].end, span.end)
        runs[-1].arrays.append(by_id[span.identity])
    return runs


def share(run: Run, endpoint: str) -> dict[int, Any]:
    """Gives what takes the place of each array, by its id. It copies their memory into a blob."""
    (first, *others) = run.arrays
    if not others and type(first) is np.ndarray and 2 * first.nbytes < run.size_bytes:
        return {id(first): _share_without_gaps(first, endpoint)}
    start = run.start - run.start % _ALIGNMENT
    memory = (ctypes.c_char * (run.end - start)).from_address(start)
    blob = blobs.store(endpoint, np.frombuffer(memoryview(memory), np.uint8))
    return {id(x): _moved(x, blob, start) for x in run.arrays}


def _share_without_gaps(x: Array, endpoint: str) -> Array:
    packed = np.ascontiguousarray(x)
    blob = blobs.store(endpoint, packed.reshape(-1).view(np.uint8))
    return array_in(blob, 0, x.shape, x.dtype, packed.strides, x.flags.writeable)


def _moved(x: Any, blob: Blob, start: int) -> Any:
    """`start` is the address that the blob's first byte had."""
    if type(x) is np.ndarray:
        offset = x.ctypes.data - start
        return array_in(blob, offset, x.shape, x.dtype, x.strides, x.flags.writeable)
    if not isinstance(x, torch.Tensor):
        return buffer_in(blob, x.address - start, x.size)
    # A tensor is changed in place, so it keeps its class and attributes, and its other owners.
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(x.is_inference()):
        old = x.untyped_storage()
        storage = storage_in(blob, old.data_ptr() - start, old.nbytes())
        x.set_(storage, x.storage_offset(), x.shape, x.stride())
    return x


def array_in(
    blob: Blob, offset: int, shape: Any, dtype: Any, strides: Any, is_writable: bool
) -> Array:
    array = array_over(shape, dtype, blob.as_array(), offset, strides)
    array.flags.writeable = is_writable
    return array


def storage_in(blob: Blob, offset: int, size_bytes: int) -> Any:
    return torch_storages.over(blob.as_array()[offset : offset + size_bytes])


def buffer_in(blob: Blob, offset: int, size_bytes: int) -> Any:
    part = blob.as_array()[offset : offset + size_bytes]
    return sys.modules["pyarrow"].py_buffer(part.data.toreadonly())
