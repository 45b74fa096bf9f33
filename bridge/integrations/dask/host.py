"""A host's bridge, which has one copy of each value however many of its processes hold that."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from bridge._native import ExportOptions
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.config import Settings
from bridge.common.endpoint import Endpoint, runtime_directory
from bridge.common.warning import never_raising, warn
from bridge.errors import (
    BridgeError,
    CapacityExceeded,
    FallbackWarning,
    WorkerTimeout,
    WorkerUnavailable,
)
from bridge.integrations.dask.flat import Flat, encode
from bridge.integrations.dask.holders import Holders
from bridge.integrations.dask.holding import Holding
from bridge.supervisor import launch
from bridge.tensors.payload import Payload
from bridge.wire.export_options import make_options

T = TypeVar("T")

_IDLE_EXIT_S = 3.0
_MOST_STARTS = 3  # the last bridge may answer a probe as it leaves


class Host:
    """The bridge is started when it is needed, and exits once no process uses it."""

    def __init__(self, name: str, settings: Settings, on_loss: Callable[[], None]) -> None:
        """`on_loss` is called when a value turns out to have gone with the bridge."""
        self.endpoint = Endpoint.parse(f"{runtime_directory()}/{name}")
        data_dir = settings.data_dir and f"{settings.data_dir}/bridge-{name}"
        self._settings = replace(settings, data_dir=data_dir, idle_exit_s=_IDLE_EXIT_S)
        self._on_loss = on_loss
        self._holders = Holders(f"{self.endpoint.path}.holders")
        self._scratch = [str(self._holders.folder), *filter(None, [data_dir])]
        self._held: weakref.WeakValueDictionary[str, Holding] = weakref.WeakValueDictionary()
        self.client = self._starting(partial(Client, self.endpoint, settings))
        self.id = self._holders.agree_on_id(os.urandom(16).hex())

    def put(self, key: str, value: Any) -> Holding | Flat:
        """Copies a new value into the arena, or into this process's memory if that has no room."""
        payload = self._bridge().encode(value, encode)
        try:
            return self._export(key, payload)
        except (CapacityExceeded, WorkerUnavailable) as error:
            _warn_of_private_copy(error)
        return Flat.borrowing(payload).copy()

    def land(self, key: str, flat: Flat) -> Holding | None:
        """Copies the bytes into the arena, unless it has them already. None if it cannot."""
        try:
            if found := self.find(key):
                return found
            with self.client.lock(key):
                return self.find(key) or self._export(key, flat)
        except BridgeError as error:
            _warn_of_private_copy(error)
            return None

    def find(self, key: str, *likely_ids: str) -> Holding | None:
        """A hold on the copy that any process on this host has."""
        own = self._held.get(key)
        if own and own.is_open:
            return own
        bridge = self._bridge()
        for ref_id in (*likely_ids, *self._holders.ref_ids(key)):
            if own_id := bridge.retain(ref_id, _options_for(key)):
                return self._hold(key, own_id)
            self._holders.remove(key, ref_id)
        return None

    def _export(self, key: str, payload: Payload) -> Holding:
        """It never waits for room, since Dask makes room only between its transfers and tasks."""
        ref_id = self._bridge().export(payload, _options_for(key), _as_encoded, timeout_s=0)
        return self._hold(key, ref_id)

    def _hold(self, key: str, ref_id: str) -> Holding:
        self._holders.add(key, ref_id)
        on_release = partial(self._holders.remove, key, ref_id)
        holding = Holding(self.client, self.id, ref_id, on_release, self._on_loss)
        self._held[key] = holding
        return holding

    def _bridge(self) -> LowLevel:
        return self._starting(partial(LowLevel.live, self.client))

    def _starting(self, connect: Callable[[], T]) -> T:
        for _ in range(_MOST_STARTS):
            try:
                return connect()
            except WorkerTimeout:
                raise
            except WorkerUnavailable:
                launch.ensure(self.endpoint, self._settings, os.environ, self._scratch)
        return connect()


def _options_for(key: str) -> ExportOptions:
    """For a handle that ends with its process. `bridge ls` shows the key as its owner."""
    return make_options(f"dask {key}", transient=True)


def _as_encoded(payload: Payload, *_: object) -> Payload:
    return payload


def _warn_of_private_copy(error: BridgeError) -> None:
    cause = "does not answer" if isinstance(error, WorkerUnavailable) else "has no room for it"
    message = f"a Dask worker keeps its own copy of a value while its host's bridge {cause}"
    with never_raising():
        warn(message, FallbackWarning)
