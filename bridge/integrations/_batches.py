"""Has a loader's workers collate straight into the arena, and send each batch from there.

A `SharedCollate` only asks for that. The batch is packed as PyTorch's fetcher returns it, so code
that wraps the collate function still gets an ordinary batch.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from multiprocessing.context import get_spawning_popen
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from bridge import _native
from bridge.client.lowlevel import LowLevel
from bridge.common.warning import never_raising
from bridge.errors import BridgeError
from bridge.frameworks import torch_storages
from bridge.integrations import _batch_pickles, _private_parts
from bridge.integrations._batch_pickles import LEAST_BYTES, is_plain, is_simple
from bridge.integrations._pickling import client_at

Collate = Callable[[Any], Any]

_PRIVATE_PARTS = (
    "torch._utils:ExceptionWrapper(exc_info, where)",
    "torch.utils.data._utils.collate:collate_tensor_fn(batch, collate_fn_map)",
    "torch.utils.data._utils.collate:default_collate_fn_map",
    "torch.utils.data._utils.fetch:_IterableDatasetFetcher.fetch(self, possibly_batched_index)",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch(self, possibly_batched_index)",
)


@dataclass
class _Fetch:
    """The making of one batch."""

    fetcher: Any
    is_nested: bool  # in another, as when a dataset reads a loader of its own
    endpoint: str | None = None  # once the batch is to go through the arena
    # Only these are sent with no copy, since any other memory may be the dataset's.
    stacked: list[Any] = field(default_factory=list)

    @property
    def is_for_the_trainer(self) -> bool:
        worker = torch.utils.data.get_worker_info()
        return bool(worker and worker.dataset is self.fetcher.dataset and not self.is_nested)


class _Fetching(threading.local):
    current: _Fetch | None = None


_fetching = _Fetching()


class SharedCollate:
    """A collate function that also has the attributes of the one that it wraps."""

    __slots__ = ("_can_share", "_collate_fn", "_endpoint")
    _can_share: bool
    _collate_fn: Collate | None
    _endpoint: str | None

    def __init__(self, collate_fn: Collate | None, endpoint: str | None) -> None:
        self._collate_fn = collate_fn
        self._endpoint = endpoint
        self._can_share = _private_parts.are_there(*_PRIVATE_PARTS)
        if self._can_share:
            _watch_fetchers()

    def __call__(self, samples: Any) -> Any:
        fetch = _fetching.current
        if self._can_share and fetch and fetch.is_for_the_trainer:
            fetch.endpoint = _prepare_worker(self._endpoint, os.getpid())
        if self._collate_fn is not None:
            return self._collate_fn(samples)
        if fetch and not fetch.fetcher.auto_collation:
            return torch.utils.data.default_convert(samples)
        return torch.utils.data.default_collate(samples)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._collate_fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self._collate_fn, name, value)

    def __reduce__(self) -> Any:
        """The workers of a fork server have its environment, which may name another service."""
        endpoint = self._endpoint
        if endpoint is None and get_spawning_popen():
            endpoint = client_at(None).endpoint
        return SharedCollate, (self._collate_fn, endpoint)

    def __repr__(self) -> str:
        return f"shared_collate({self._collate_fn!r})"


@cache
def _watch_fetchers() -> None:
    module = torch.utils.data._utils.fetch
    for fetcher in (module._IterableDatasetFetcher, module._MapDatasetFetcher):
        fetcher.fetch = _packing(fetcher.fetch)


def _packing(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(usual)
    def fetch(self: Any, possibly_batched_index: Any) -> Any:
        outer = _fetching.current
        own = _Fetch(self, is_nested=outer is not None and outer.is_for_the_trainer)
        if own.is_for_the_trainer:
            _spare_inherited_objects(os.getpid())
        _fetching.current = own
        try:
            batch = usual(self, possibly_batched_index)
            if own.endpoint is None:
                return batch
            return _batch_pickles.pack(batch, own.endpoint, own.stacked)
        finally:
            _fetching.current = outer

    return fetch


@cache
def _spare_inherited_objects(_pid: int) -> None:
    """A collection writes to each object, so a forked worker would copy all of PyTorch's."""
    gc.freeze()


@cache
def _prepare_worker(endpoint: str | None, _pid: int) -> str | None:
    """Gives the endpoint that this process is to use. None if it cannot share memory."""
    client = client_at(endpoint)
    if reason := LowLevel(client).fallback_reason():
        with never_raising():
            LowLevel(client).fall_back(reason)
        return None
    if trainer := multiprocessing.parent_process():
        watch = partial(_end_with, trainer, client.endpoint)
        threading.Thread(target=watch, daemon=True, name="bridge-trainer").start()
    collate = torch.utils.data._utils.collate
    by_type = collate.default_collate_fn_map  # so a `collate_fn` that calls the default gains too
    if by_type[torch.Tensor] is collate.collate_tensor_fn:
        by_type[torch.Tensor] = _stack
    return client.endpoint


def _end_with(trainer: BaseProcess, endpoint: str) -> None:
    """PyTorch's workers watch only their parent, which under `forkserver` is not the trainer."""
    is_watched = os.getppid() == trainer.pid
    trainer.join()
    with suppress(BridgeError):
        client_at(endpoint).disconnect()
    if not is_watched:  # or it would hold the dataset for good
        os.kill(os.getpid(), signal.SIGTERM)


def _stack(batch: Sequence[Any], **options: Any) -> Any:
    first = batch[0]
    if not is_plain(first):
        return torch.utils.data._utils.collate.collate_tensor_fn(batch, **options)
    shape = (len(batch), *first.shape)
    block = _block_for(len(batch) * first.nbytes)
    if block is None:
        return torch.stack(batch, out=first.new_empty(shape))
    out = torch.from_numpy(block).view(first.dtype).view(shape)
    if first.nbytes < LEAST_BYTES or not (arrays := _as_arrays(batch)):
        return torch.stack(batch, out=out)
    _native.stack(arrays, block.base)
    return out


def _block_for(size_bytes: int) -> Any:
    """None if the batch is better off in private memory, or the arena has no room."""
    fetch = _fetching.current
    if size_bytes < LEAST_BYTES or fetch is None or fetch.endpoint is None:
        return None
    with never_raising(), suppress(BridgeError):
        block = client_at(fetch.endpoint).empty(size_bytes, "uint8", timeout_s=0)
        fetch.stacked.append(block)
        return block
    return None


def _as_arrays(batch: Sequence[Any]) -> list[Any] | None:
    """The samples' memory, if they are alike and it can go into the batch as it is."""
    dtype = batch[0].dtype
    shape = batch[0].shape
    if not all(is_simple(x) and x.dtype == dtype and x.shape == shape for x in batch):
        return None
    if not all(x.is_contiguous() for x in batch):
        return None
    if dtype.itemsize == 1:  # older capsules lack some such types
        batch = [x.view(torch.uint8) for x in batch]
    return [torch_storages.bytes_of(x) for x in batch]
