"""Lets the tasks that are given one array share one copy of it.

The sender may have changed the array between two tasks, so it is always compared with the copy.
"""

import os
import threading
from contextlib import suppress
from typing import Any

from bridge._native import ExportOptions, Strided
from bridge.client.lowlevel import LowLevel
from bridge.codecs import tensor
from bridge.errors import BridgeError
from bridge.tensors.sources import Array
from bridge.wire.export_options import make_options

_MOST_ARRAYS = 64
# A quick receiver takes its handle before the next task is pickled. A spare one spans that gap.
_SPARE = make_options("pickle", ttl_s=1, transient=True)
_copy, _share = tensor.encoder_for(packs=True).encode, tensor.encoder_for().encode


class Repeats(threading.local):
    """Each thread has its own. It remembers only ids, and so keeps no memory in use."""

    def __init__(self) -> None:
        self._handles: dict[object, tuple[str, str]] = {}  # the spare one, and the last task's
        self._spares: list[tuple[LowLevel, str]] = []  # of the task in hand
        self._last_spares: list[tuple[LowLevel, str]] = []

    def find(self, client: LowLevel, x: Array) -> Array | None:
        """An earlier task's copy of this array, if that is still the same."""
        for ref_id in self._handles.get(_key(x), ()):
            with suppress(BridgeError):
                copy = client.load(ref_id, _as_it_is)
                is_same = Strided.of_array(x).equals(copy.region)
                found: Array | None = copy.numpy() if is_same else None
                return found
        return None

    def export(self, client: LowLevel, x: Array, copy: Array | None, options: ExportOptions) -> str:
        """`copy` is what `find` gave."""
        # A view, since an export makes an array that is in the arena read-only.
        source, encoder = (x.view(), _copy) if copy is None else (copy, _share)
        ref_id = client.export(source, options, encoder, timeout_s=0)
        with suppress(BridgeError):
            copy = client.load(ref_id, _as_it_is).numpy() if copy is None else copy
            self._spares.append((client, spare := client.export(copy, _SPARE, _share, timeout_s=0)))
            self._handles.pop(key := _key(x), None)
            self._handles[key] = spare, ref_id
            if len(self._handles) > _MOST_ARRAYS:
                del self._handles[next(iter(self._handles))]
        return ref_id

    def end_task(self) -> None:
        for client, spare in self._last_spares:
            client.discard(spare)
        self._last_spares, self._spares = self._spares, []


def _key(x: Array) -> object:
    return x.ctypes.data, x.shape, x.strides, x.dtype


def _as_it_is(data: Any) -> Any:
    return data


repeats = Repeats()
os.register_at_fork(after_in_child=repeats.__init__)  # type: ignore[misc]
