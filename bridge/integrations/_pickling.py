"""Pickles for `multiprocessing`'s own pipes, in which large data is only a handle's id.

Only the bytes take another way, so a value comes out as the ordinary pickle would give it. Whatever
the bridge refuses, or could not give back alike, is left to that pickle.
"""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from bridge import api
from bridge.client import references
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs import tensor
from bridge.common.pickles import Deferred
from bridge.common.warning import never_raising, warn
from bridge.errors import BridgeError, FallbackWarning, UnsupportedType
from bridge.integrations._repeats import repeats
from bridge.tensors.sources import Array
from bridge.wire.export_options import make_options

Reducer = Callable[["Pickler", Any], Any]  # gives None to leave it to the ordinary pickle
Take = Callable[[LowLevel, str], Array]


def client_at(endpoint: str | None) -> Client:
    """This process's one for that worker."""
    if endpoint is None:
        with api.connect() as found:
            return client_at(found.endpoint)
    return references.client_at(endpoint)


@cache
def overriding(base: Any) -> Any:
    class Overriding(base):  # type: ignore[misc]
        reduce: Callable[[Any], Any]

        def reducer_override(self, x: Any) -> Any:
            return self.reduce(x) or (usual(self, x) if usual else NotImplemented)

    usual = getattr(base, "reducer_override", None)
    return Overriding


class Pickler:
    """Makes one pickle. Its handles end with the client whose session is `producer`, or ours."""

    is_task = False  # so its arrays may have been in earlier tasks, and may be in later ones

    def __init__(
        self,
        endpoint: str,
        least_bytes: int,
        producer: int = 0,
        protocol: int | None = None,
        more: dict[type, Reducer] | None = None,
    ) -> None:
        self._file = io.BytesIO()
        self._pickler = self.make_pickler(self._file, protocol)
        self.endpoint, self.least_bytes = endpoint, max(least_bytes, 1)
        self.protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol
        self.sent: list[tuple[str, int]] = []  # ids and sizes
        self.shared: dict[object, Any] = {}  # for a reducer's use
        self.has_large_data = False
        self._producer = producer
        own: dict[Any, Reducer] = {
            np.ndarray: _reduce_array,
            getattr(sys.modules.get("pyarrow"), "Buffer", None): _reduce_buffer,
        }
        # A reducer that the program has registered comes first.
        registered = self._pickler.dispatch_table
        self._reducers = {kind: reduce for kind, reduce in own.items() if kind not in registered}
        self._reducers |= more or {}

    def make_pickler(self, file: io.BytesIO, protocol: int | None) -> Any:
        """The one that pickles everything else. Its class must come from `overriding`."""
        return overriding(ForkingPickler)(file, protocol)

    def pack(self, value: Any) -> memoryview:
        self._pickler.reduce = self.reduce
        try:
            with never_raising():
                self._pickler.dump(value)
        except BaseException:
            self.discard()
            raise
        finally:
            del self._pickler  # its memo holds the value
        return self._file.getbuffer()

    def guarded(self, pickled: memoryview, failed: Callable[[Exception], Any]) -> Deferred:
        """Stands for what `pack` was given, or for `failed(error)` if its data has been lost."""
        return Deferred(_open_or_fail, bytes(pickled), failed, self.endpoint, self.sent)

    def discard(self) -> None:
        """Frees whatever of the pickle nobody has taken."""
        _discard(self.endpoint, self.sent)

    def reduce(self, x: Any) -> Any:
        reduce = self._reducers.get(type(x))
        return reduce and reduce(self, x)

    def has_room(self, client: LowLevel, size_bytes: int) -> bool:
        return True

    def export(
        self, x: Array, may_share: bool = False, take: Take | None = None
    ) -> Deferred | None:
        """Stands for an array with the same elements that is the receiver's own to write to."""
        self.has_large_data = True
        try:
            client = LowLevel(client_at(self.endpoint))
            if client.fallback_reason():
                return None
            copy = repeats.find(client, x) if self.is_task else None
            if copy is None and not self.has_room(client, x.nbytes):
                return None
            options = make_options("pickle", transient=True, producer=self._producer)
            if self.is_task:
                ref_id = repeats.export(client, x, copy, options)
            else:  # Unless it may be shared, it is copied, since its sender may go on using it.
                encoder = tensor.encoder_for(mutable=True, packs=not may_share)
                ref_id = client.export(x, options, encoder.encode, timeout_s=0)
        except UnsupportedType:
            return None
        except BridgeError as error:
            warn(f"Bridge is pickling data because of {type(error).__name__}", FallbackWarning)
            return None
        self.sent.append((ref_id, x.nbytes if copy is None else 0))
        take = take or (LowLevel.take_private if self.is_task else LowLevel.take_own)
        return Deferred(_take, take, self.endpoint, ref_id)


def _take(take: Take, endpoint: str, ref_id: str) -> Array:
    with never_raising():
        return take(LowLevel(client_at(endpoint)), ref_id)


def _discard(endpoint: str, sent: list[tuple[str, int]]) -> None:
    if not sent:
        return
    with never_raising(), suppress(BridgeError):  # they have ended with the worker
        client = LowLevel(client_at(endpoint))
        for ref_id, _ in sent:
            client.discard(ref_id)


def _open_or_fail(
    pickled: bytes, failed: Callable[[Exception], Any], endpoint: str, sent: list[tuple[str, int]]
) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        _discard(endpoint, sent)
        return failed(error)


def _reduce_array(pickler: Pickler, x: Array) -> Any:
    """NumPy pickles a dense array's own buffer from protocol 5 on, and otherwise a packed copy."""
    if x.nbytes < pickler.least_bytes or x.dtype.hasobject:
        return None
    if pickler.protocol not in range(5) and _is_dense(x):
        reduced: Any = x.__reduce_ex__(5)
        first, *others = reduced[1]
        if isinstance(first, pickle.PickleBuffer):
            exported = _export_bytes(pickler, first.raw())
            return exported and (reduced[0], (exported, *others), *reduced[2:])
    if not x.dtype.isnative:  # whether the copy is swapped depends on NumPy's version
        return None
    exported = pickler.export(x.T if x.flags.fnc else x)
    return exported and (_as_array, (exported, x.dtype, x.flags.fnc))


def _is_dense(x: Array) -> bool:
    order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
    return x.transpose(order).flags.c_contiguous


def _as_array(taken: Array, dtype: np.dtype[Any], is_fortran: bool) -> Array:
    return taken.view(dtype).T if is_fortran else taken.view(dtype)


def _reduce_buffer(pickler: Pickler, x: Any) -> Any:
    """Arrow pickles a table as its types, its chunks and their buffers."""
    if x.size < pickler.least_bytes or not x.is_cpu:
        return None
    exported = _export_bytes(pickler, memoryview(x))
    return exported and (sys.modules["pyarrow"].py_buffer, (exported,))


def _export_bytes(pickler: Pickler, data: memoryview) -> Deferred | None:
    exported = pickler.export(np.frombuffer(data, np.uint8))
    return exported and Deferred(_as_buffer, exported, data.readonly)


def _as_buffer(taken: Array, is_read_only: bool) -> memoryview:
    return taken.data.toreadonly() if is_read_only else taken.data
