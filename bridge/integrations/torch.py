"""A `DataLoader` whose workers collate straight into the arena."""

import copy
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data._utils import collate

from bridge._native import Strided
from bridge.client.client import connection_of
from bridge.errors import BridgeError
from bridge.formats.tensors import TensorPayload
from bridge.integrations._parcels import Packer, client_at, direct_of

__all__ = ["DataLoader"]

T_co = TypeVar("T_co", covariant=True)

_LEAST_BYTES = 32 << 10  # anything smaller is quicker through the pipe
_STREAMED_BYTES = 16 << 20  # a batch that would not stay in the cache is written past it


class DataLoader(torch.utils.data.DataLoader[T_co]):  # type: ignore[misc]
    """Takes the arguments of `torch.utils.data.DataLoader`, and yields the same batches.

    It uses the worker that `bridge.connect(endpoint)` finds.
    """

    def __init__(self, *args: Any, endpoint: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.endpoint = endpoint

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return super()._get_iterator()
        client = client_at(self.endpoint)
        if direct_of(client) is None:
            connection = connection_of(client)
            connection.fall_back(connection.obstacle("dlpack"))
            return super()._get_iterator()
        loader = copy.copy(self)
        loader.collate_fn = partial(_collate, client.endpoint, self.collate_fn)
        return torch.utils.data.DataLoader._get_iterator(loader)


class _Pickled:
    """Turns into its batch as it comes out of the loader's queue."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


def _collate(endpoint: str, collate_fn: Callable[[Any], Any], samples: Any) -> _Pickled:
    """In a loader's worker. Its handles end with it, so an abandoned epoch leaves none."""
    by_type = collate.default_collate_fn_map  # so a `collate_fn` that calls the default gains too
    if by_type[torch.Tensor] is collate.collate_tensor_fn:
        by_type[torch.Tensor] = partial(_stack, endpoint)
    packer = Packer(endpoint, _LEAST_BYTES)
    return _Pickled(bytes(packer.dumps(collate_fn(samples), more={torch.Tensor: _reduce})))


def _is_plain(x: Any) -> bool:
    is_dense = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_cpu and not (x.is_quantized or x.requires_grad)


def _stack(endpoint: str, batch: Sequence[Any], **options: Any) -> Any:
    if not _is_plain(first := batch[0]):
        return collate.collate_tensor_fn(batch, **options)
    shape, block = (len(batch), *first.shape), None
    if (size_bytes := len(batch) * first.nbytes) >= _LEAST_BYTES:
        with suppress(BridgeError):
            block = client_at(endpoint).empty(size_bytes, "uint8")
    if block is None:
        return torch.stack(batch, out=first.new_empty(shape))
    out = torch.from_numpy(block).view(first.dtype).view(shape)
    if size_bytes < _STREAMED_BYTES or not all(_is_like(x, first) for x in batch):
        return torch.stack(batch, out=out)
    for index, x in enumerate(batch):
        source = Strided.of_array(x.view(-1).view(torch.uint8).numpy())
        source.copy_by(block.base.slice(index * first.nbytes, first.nbytes), 1, True)
    return out


def _is_like(x: Any, first: Any) -> bool:
    """Whether its bytes can go into the batch as they are, and are worth a call."""
    is_same = _is_plain(x) and (x.dtype, x.shape) == (first.dtype, first.shape)
    is_lazy = is_same and (x.is_conj() or x.is_neg())
    return is_same and not is_lazy and x.is_contiguous() and x.nbytes >= _LEAST_BYTES


def _reduce(packer: Packer, x: Any) -> Any:
    """Never through /dev/shm, unless the tensor is there already."""
    if not _is_plain(x) or x.is_shared():
        return None
    if x.nbytes < packer.least_bytes:
        with suppress(TypeError, RuntimeError):  # NumPy lacks its dtype
            return _from_numpy, (x.numpy(),)
    if ref_id := packer.export(x.nbytes, lambda admit: TensorPayload(x, None, None, True, admit)):
        return _take, (packer.endpoint, ref_id)
    return pickle.loads, (pickle.dumps(x.clone()),)


def _from_numpy(array: Any) -> Any:
    return torch.from_numpy(array).clone()


def _take(endpoint: str, ref_id: str) -> Any:
    return client_at(endpoint).from_dlpack(ref_id, take=True).torch()
