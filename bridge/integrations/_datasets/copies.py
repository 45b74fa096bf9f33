"""The copies that a loader makes of a dataset's arrays, once for all of its workers."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from bridge._native import Strided
from bridge.client.lowlevel import LowLevel
from bridge.codecs import tensor
from bridge.common.pickles import Deferred
from bridge.common.warning import warn
from bridge.errors import BridgeError, FallbackWarning, UnsupportedType
from bridge.frameworks import torch_storages
from bridge.integrations._pickling import client_at
from bridge.tensors.sources import Array
from bridge.wire.export_options import make_options

_SAMPLED_ELEMENTS = 64
_OPTIONS = make_options("dataset", transient=True)


class _Copy:
    """Its handle closes when it is dropped."""

    def __init__(self, endpoint: str, x: Array, source: Any, is_refreshed: bool) -> None:
        self._endpoint = endpoint
        self._client = LowLevel(client_at(endpoint))
        self.source: Callable[[], Any] = weakref.ref(source)
        packs = is_refreshed or not x.flags.c_contiguous
        encoder = tensor.encoder_for(mutable=is_refreshed, packs=packs)
        # A view, since an export makes an array that is in the arena read-only.
        self._ref_id = self._client.export(x.view(), _OPTIONS, encoder.encode, timeout_s=0)
        self._client.close_with(self, self._ref_id)

    def equals(self, x: Array) -> bool:
        return Strided.of_array(x).equals(self._client.open_tensor(self._ref_id).region)

    def refresh(self, x: Array) -> None:
        region = self._client.open_tensor(self._ref_id).region
        if region.size == x.nbytes and not Strided.of_array(x).equals(region):
            Strided.of_array(x).copy_to(region, 0, False)

    def reference(self) -> Deferred:
        return Deferred(_open, self._endpoint, self._ref_id)


def _open(endpoint: str, ref_id: str) -> Array:
    return LowLevel(client_at(endpoint)).open_private(ref_id).numpy()


class Copies:
    """Its methods give what stands for a writable array, or None to have the data pickled."""

    def __init__(self, endpoint: str | None) -> None:
        self._endpoint = endpoint
        self._of_arrays: dict[object, list[_Copy]] = defaultdict(list)  # by a sample of each
        self._of_storages: dict[int, _Copy] = {}  # by id

    def of_array(self, x: Array, source: Any) -> Deferred | None:
        """`source` is the object being pickled. A dataset may make it anew for each worker."""
        sample = x.flat[:: max(x.size // _SAMPLED_ELEMENTS, 1)]
        alike = self._of_arrays[x.shape, x.dtype, sample.tobytes()]
        with suppress(BridgeError):
            for known in alike:
                if known.source() is source or known.equals(x):
                    return known.reference()
        copy = self._copy(x, source if isinstance(source, np.ndarray) else x, False)
        if copy is None:
            return None
        alike.append(copy)
        return copy.reference()

    def of_storage(self, storage: Any) -> Deferred | None:
        copy = self._of_storages.get(id(storage))
        if copy is None or copy.source() is not storage:
            copy = self._copy(torch_storages.as_array(storage), storage, True)
        if copy is None:
            return None
        self._of_storages[id(storage)] = copy
        return copy.reference()

    def refresh_tensors(self) -> None:
        """Under PyTorch's own loader, persistent workers see changes to the dataset's tensors."""
        for copy in self._of_storages.values():
            if (storage := copy.source()) is not None:
                copy.refresh(torch_storages.as_array(storage))

    def _copy(self, x: Array, source: Any, is_refreshed: bool) -> _Copy | None:
        try:
            client = client_at(self._endpoint)
            self._endpoint = client.endpoint
            if LowLevel(client).fallback_reason():
                return None
            return _Copy(client.endpoint, x, source, is_refreshed)
        except UnsupportedType:
            return None
        except BridgeError as error:
            warn(f"Bridge is pickling a dataset because of {type(error).__name__}", FallbackWarning)
            return None
