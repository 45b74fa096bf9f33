"""Pickles a batch in a loader's worker. Its handles end with that, so an epoch leaves none."""

import threading
from functools import partial
from typing import Any

import torch

from bridge.client.lowlevel import LowLevel
from bridge.common.pickles import Deferred
from bridge.frameworks import torch_storages
from bridge.integrations._pickling import Pickler, Reducer
from bridge.tensors.sources import Array
from bridge.wire.descriptor import extent

LEAST_BYTES = 32 << 10  # anything smaller is quicker through the pipe


def pack(batch: Any, endpoint: str, stacked: list[Array]) -> Deferred:
    """Copies the batch's large data into the arena, but for the blocks that it was `stacked` in."""
    addresses = {block.ctypes.data for block in stacked}
    reducers: dict[type, Reducer] = {
        torch.Tensor: partial(_reduce, addresses),
        torch.UntypedStorage: partial(_reduce_storage, addresses),
    }
    pickler = Pickler(endpoint, LEAST_BYTES, more=reducers)
    return pickler.guarded(pickler.pack(batch), _failed_batch)


def is_plain(x: Any) -> bool:
    is_dense = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_cpu and not (x.is_quantized or x.requires_grad)


def is_simple(x: Any) -> bool:
    """Whether its memory has its values."""
    return is_plain(x) and not (x.is_conj() or x.is_neg())


def _failed_batch(error: Exception) -> Any:
    """The loader raises it in the batch's turn, and can go on to the next."""
    about = type(error), error, error.__traceback__
    return torch._utils.ExceptionWrapper(about, "as a batch was received")


def _reduce(stacked: set[int], pickler: Pickler, x: Any) -> Any:
    """As PyTorch does, it sends the storage, so strides stay and views of it go on sharing it."""
    if not is_simple(x):
        return None
    storage = x.untyped_storage()
    item_bytes = x.element_size()
    start = x.storage_offset() * item_bytes
    end = start + extent(x.shape, [step * item_bytes for step in x.stride()], item_bytes)[1]
    if end > storage.nbytes():
        return None
    if 2 * (end - start) >= storage.nbytes():  # or else it may be one row of a whole data set
        start, end = 0, storage.nbytes()
    sent = _send_storage(stacked, pickler, storage, start, end)
    offset = x.storage_offset() - start // item_bytes
    return torch_storages.tensor_in, (sent, x.dtype, offset, tuple(x.shape), x.stride())


def _reduce_storage(stacked: set[int], pickler: Pickler, storage: Any) -> Any:
    """For any other tensor. PyTorch would share the dataset's own storage with the trainer."""
    if storage.device.type != "cpu":
        return None
    return _itself, (_send_storage(stacked, pickler, storage, 0, storage.nbytes()),)


def _send_storage(
    stacked: set[int], pickler: Pickler, storage: Any, start: int, end: int
) -> Deferred:
    """Stands for a storage that has those of its bytes. Copies them, unless it was just stacked."""
    address = storage.data_ptr()
    key = address or id(storage), start, end  # an empty one has no address
    if key not in pickler.shared:
        data = torch_storages.as_array(storage)[start:end]
        exported = None
        if len(data) >= pickler.least_bytes:
            exported = pickler.export(data, may_share=address in stacked, take=_take)
        call = (
            Deferred(torch_storages.over, exported)
            if exported
            else Deferred(torch_storages.copy_of, data.tobytes())
        )
        pickler.shared[key] = call, storage  # which keeps its address from being reused
    sent: Deferred = pickler.shared[key][0]
    return sent


def _take(client: LowLevel, ref_id: str) -> Array:
    """A loader that pins its batches receives them on a thread that is named after its function.

    PyTorch finds that page-locked memory is pinned already, and so does not copy it.
    """
    will_pin = "_pin_memory_loop" in threading.current_thread().name
    if will_pin and torch.cuda.is_available():
        return client.take_page_locked(ref_id)
    return client.take_own(ref_id)


def _itself(x: Any) -> Any:
    return x
