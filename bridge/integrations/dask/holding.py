"""One process's hold on its host's copy of a value."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

from distributed import Reschedule

from bridge._native import Region
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.errors import HandleNotFound, StorageError, WorkerTimeout, WorkerUnavailable
from bridge.integrations.dask.flat import Flat

_GONE = (HandleNotFound, StorageError, WorkerUnavailable)


class Lost(Reschedule, WorkerUnavailable):
    """Dask runs a task that raises this again."""


class Holding:
    """It has a handle of its own, which ends with it or with its process.

    It also pins the bytes, which then outlast the bridge. It cannot where they are on a GPU, or
    where the bridge is to spill them.
    """

    total_bytes: ClassVar[int] = 0  # of all in this process

    def __init__(
        self,
        client: Client,
        host_id: str,
        ref_id: str,
        on_release: Callable[[], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.host_id = host_id
        self.ref_id = ref_id
        self._client = client
        self._bridge = LowLevel(client)
        self._on_loss = on_loss
        release = weakref.finalize(self, _release, os.getpid(), self._bridge, ref_id, on_release)
        release.atexit = False
        self.layout, buffers = self._bridge.open_tree(ref_id)
        Holding.total_bytes += self.layout.size_bytes
        weakref.finalize(self, _uncount, self.layout.size_bytes)
        for buffer in buffers:
            buffer.unmap_writable_pages()
        self._is_on_gpu = sum(buffer.size for buffer in buffers) < self.layout.size_bytes
        self.pinned: Flat | None = None
        if not (self._is_on_gpu or self._bridge.has_data_dir):
            self.pinned = self._over(buffers)

    @property
    def is_open(self) -> bool:
        with suppress(WorkerUnavailable):
            self._bridge.require_worker()
            return self._bridge.is_open(self.ref_id)
        return False

    def get(self, framework: Any) -> Any:
        try:
            return self._client.get(self.ref_id, framework=framework)[0]
        except _GONE:
            return self.flat().get(framework)

    def flat(self) -> Flat:
        """Copies only what is on a GPU. Raises `Lost` if the bytes have gone with the bridge."""
        try:
            return self.pinned or self._read()
        except WorkerTimeout:
            raise
        except _GONE as error:
            self._on_loss()
            raise Lost(f"a shared value was lost with its host's bridge: {error}") from None

    def _read(self) -> Flat:
        if self._is_on_gpu:
            return self._over([self._bridge.download(self.ref_id)])
        _, buffers = self._bridge.open_tree(self.ref_id)
        return self._over(buffers)

    def _over(self, buffers: list[Region]) -> Flat:
        return Flat(self.layout, [buffer.size for buffer in buffers], buffers)


def _release(pid: int, bridge: LowLevel, ref_id: str, on_release: Callable[[], None]) -> None:
    if os.getpid() == pid:  # or else this is a forked child, and the handle is its parent's
        on_release()
        bridge.discard(ref_id)


def _uncount(size_bytes: int) -> None:
    Holding.total_bytes -= size_bytes
