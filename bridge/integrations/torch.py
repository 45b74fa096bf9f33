"""A `DataLoader` whose workers collate straight into the arena, and modules that share weights."""

import copy
import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from bridge import _native
from bridge.client.lowlevel import LowLevel
from bridge.common.pickles import Deferred
from bridge.common.warning import never_raising
from bridge.errors import BridgeError
from bridge.frameworks import torch_storages
from bridge.integrations import _private_parts
from bridge.integrations._modules.loading import load_module
from bridge.integrations._modules.storing import put_module
from bridge.integrations._pickling import Pickler, Reducer, client_at
from bridge.wire.descriptor import extent

__all__ = ["DataLoader", "load_module", "put_module"]

T_co = TypeVar("T_co", covariant=True)

_LEAST_BYTES = 32 << 10  # anything smaller is quicker through the pipe
_PRIVATE_PARTS = (
    "torch._utils:ExceptionWrapper(exc_info, where)",
    "torch.utils.data._utils.collate:collate_tensor_fn(batch, collate_fn_map)",
    "torch.utils.data._utils.collate:default_collate_fn_map",
)


class _Collating(threading.local):
    # The blocks that have been stacked for the batch in hand. Only they are sent with no copy,
    # since any other memory may be the dataset's.
    blocks: list[Any] | None = None


_collating = _Collating()


class DataLoader(torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """Takes the arguments of `torch.utils.data.DataLoader`, and yields the same batches.

    It uses the worker that `bridge.connect(endpoint)` finds.
    """

    def __init__(self, *args: Any, endpoint: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.endpoint = endpoint

    def __iter__(self) -> Any:
        if self.num_workers:  # without it, PyTorch would never come to the method below
            _private_parts.are_there("torch.utils.data:DataLoader._get_iterator(self)")
        return super().__iter__()

    def _get_iterator(self) -> Any:
        if not (self.num_workers and _private_parts.are_there(*_PRIVATE_PARTS)):
            return super()._get_iterator()
        client = client_at(self.endpoint)
        if reason := LowLevel(client).fallback_reason():
            LowLevel(client).fall_back(reason)
            return super()._get_iterator()
        loader = copy.copy(self)
        pins = bool(self.pin_memory and torch.cuda.is_available())
        loader.collate_fn = partial(_collate, client.endpoint, pins, self.collate_fn)
        return torch.utils.data.DataLoader._get_iterator(loader)


def _collate(endpoint: str, pins: bool, collate_fn: Callable[[Any], Any], samples: Any) -> Deferred:
    """In a loader's worker. Its handles end with it, so an abandoned epoch leaves none."""
    _end_with_the_trainer(endpoint, os.getpid())
    collate = torch.utils.data._utils.collate
    by_type = collate.default_collate_fn_map  # so a `collate_fn` that calls the default gains too
    if by_type[torch.Tensor] is collate.collate_tensor_fn:
        by_type[torch.Tensor] = partial(_stack, endpoint)
    reducers: dict[type, Reducer] = {
        torch.Tensor: partial(_reduce, pins),
        torch.UntypedStorage: partial(_reduce_storage, pins),
    }
    pickler = Pickler(endpoint, _LEAST_BYTES, more=reducers)
    _collating.blocks = []
    try:
        return pickler.guarded(pickler.pack(collate_fn(samples)), _failed_batch)
    finally:
        _collating.blocks = None


def _failed_batch(error: Exception) -> Any:
    """The loader raises it in the batch's turn, and can go on to the next."""
    about = type(error), error, error.__traceback__
    return torch._utils.ExceptionWrapper(about, "as a batch was received")


@cache
def _end_with_the_trainer(endpoint: str, _pid: int) -> None:
    """Under `forkserver`, PyTorch's workers outlive a trainer that is killed."""

    def watch(trainer: BaseProcess) -> None:
        trainer.join()
        with suppress(BridgeError):
            client_at(endpoint).disconnect()

    if trainer := multiprocessing.parent_process():
        threading.Thread(target=watch, args=[trainer], daemon=True, name="bridge-trainer").start()


def _is_plain(x: Any) -> bool:
    is_dense = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_cpu and not (x.is_quantized or x.requires_grad)


def _stack(endpoint: str, batch: Sequence[Any], **options: Any) -> Any:
    if not _is_plain(first := batch[0]):
        return torch.utils.data._utils.collate.collate_tensor_fn(batch, **options)
    shape, block = (len(batch), *first.shape), None
    size_bytes = len(batch) * first.nbytes
    if size_bytes >= _LEAST_BYTES and _collating.blocks is not None:
        with never_raising(), suppress(BridgeError):
            block = client_at(endpoint).empty(size_bytes, "uint8", timeout_s=0)
            _collating.blocks.append(block)
    if block is None:
        return torch.stack(batch, out=first.new_empty(shape))
    out = torch.from_numpy(block).view(first.dtype).view(shape)
    if first.nbytes < _LEAST_BYTES or not (arrays := _as_arrays(batch)):
        return torch.stack(batch, out=out)
    _native.stack(arrays, block.base)
    return out


def _as_arrays(batch: Sequence[Any]) -> list[Any] | None:
    """The samples' memory, if they are alike and it can go into the batch as it is."""
    dtype, shape = batch[0].dtype, batch[0].shape
    if not all(_is_simple(x) and x.dtype == dtype and x.shape == shape for x in batch):
        return None
    if not all(x.is_contiguous() for x in batch):
        return None
    if dtype.itemsize == 1:  # older capsules lack some such types
        batch = [x.view(torch.uint8) for x in batch]
    return [torch_storages.bytes_of(x) for x in batch]


def _is_simple(x: Any) -> bool:
    """Whether its memory has its values."""
    return _is_plain(x) and not (x.is_conj() or x.is_neg())


def _reduce(pins: bool, pickler: Pickler, x: Any) -> Any:
    """As PyTorch does, it sends the storage, so strides stay and views of it go on sharing it."""
    if not _is_simple(x):
        return None
    storage, item_bytes = x.untyped_storage(), x.element_size()
    start = x.storage_offset() * item_bytes
    end = start + extent(x.shape, [step * item_bytes for step in x.stride()], item_bytes)[1]
    if end > storage.nbytes():
        return None
    if 2 * (end - start) >= storage.nbytes():  # or else it may be one row of a whole data set
        start, end = 0, storage.nbytes()
    sent = _send_storage(pins, pickler, storage, start, end)
    offset = x.storage_offset() - start // item_bytes
    return torch_storages.tensor_in, (sent, x.dtype, offset, tuple(x.shape), x.stride())


def _reduce_storage(pins: bool, pickler: Pickler, storage: Any) -> Any:
    """For any other tensor. PyTorch would share the dataset's own storage with the trainer."""
    if storage.device.type != "cpu":
        return None
    return _itself, (_send_storage(pins, pickler, storage, 0, storage.nbytes()),)


def _send_storage(pins: bool, pickler: Pickler, storage: Any, start: int, end: int) -> Deferred:
    """Stands for a storage that has those of its bytes. Copies them, unless it was just stacked."""
    key = storage.data_ptr() or id(storage), start, end  # an empty one has no address
    if key not in pickler.shared:
        data = torch_storages.as_array(storage)[start:end]
        exported = None
        if len(data) >= pickler.least_bytes:
            is_new = any(block.ctypes.data == key[0] for block in _collating.blocks or ())
            # PyTorch finds that page-locked memory is pinned already, and so does not copy it.
            take = LowLevel.take_page_locked if pins else None
            exported = pickler.export(data, may_share=is_new, take=take)
        call = (
            Deferred(torch_storages.over, exported)
            if exported
            else Deferred(torch_storages.copy_of, data.tobytes())
        )
        pickler.shared[key] = call, storage  # which keeps its address from being reused
    sent: Deferred = pickler.shared[key][0]
    return sent


def _itself(x: Any) -> Any:
    return x
