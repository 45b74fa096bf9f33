"""The worker plugin: it joins its host's bridge, and holds values while Dask has their keys."""

import asyncio
import hashlib
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import distributed
import zmq
from msgspec.structs import replace

from bridge.common import config
from bridge.common.endpoint import Endpoint, Remote, runtime_directory
from bridge.common.keys import Keys
from bridge.errors import BadRequest, BridgeError
from bridge.integrations.dask import sharing
from bridge.integrations.dask.host_store import Cluster, HostStore
from bridge.integrations.dask.sharing import Shared

log = logging.getLogger("bridge.dask")

_SWEEP_S = 0.5
_SETTINGS = ("capacity", "max_bytes", "lease_s", "max_restarts")


class BridgePlugin(distributed.WorkerPlugin):
    """Runs one bridge on each host. They admit only each other, by a key that is made here.

    `host(worker)` may name a worker's host, by default its machine. `port` and the next one are
    for the other hosts, by default any. `timeout_s` bounds a wait for room or for a silent host.
    """

    name = sharing.NAME

    def __init__(
        self,
        *,
        host: Callable[[Any], object] | None = None,
        port: int = 0,
        timeout_s: float | None = 30,
        **settings: Any,
    ) -> None:
        for unknown in settings.keys() - set(_SETTINGS):
            raise BadRequest(f"BridgePlugin takes {', '.join(_SETTINGS)}, and not {unknown!r}")
        self._settings = config.load("worker", settings, {})
        self._host, self._port = host, port
        public, secret = zmq.curve_keypair()
        waits = config.load("client", {"timeout_s": timeout_s}, {}).timeout_s
        self._cluster = Cluster(os.urandom(8).hex(), Keys(public, secret, public), waits)
        sharing.clusters[self._cluster.id] = self._cluster

    async def setup(self, worker: Any) -> None:
        identity = f"{self._cluster.id} {socket.gethostname()} {self._host and self._host(worker)}"
        name = hashlib.sha256(identity.encode()).hexdigest()[:10]
        endpoint = Endpoint.parse(f"{runtime_directory()}/d-{name}")
        settings = replace(self._settings, listen=Remote(worker.ip, self._port).url)
        self.host = await asyncio.to_thread(HostStore, self._cluster, endpoint, settings)
        self._worker = worker
        self._kept: dict[Any, dict[str, Shared]] = {}  # by Dask's key, and then by its own
        self._fetcher = ThreadPoolExecutor(4, "bridge-fetch")
        self._sweeper = asyncio.create_task(self._sweep())

    async def teardown(self, worker: Any) -> None:
        if not hasattr(self, "_sweeper"):  # its setup failed
            return
        self._sweeper.cancel()
        self._fetcher.shutdown(wait=False, cancel_futures=True)
        self._kept.clear()
        await asyncio.to_thread(self.host.close)

    def keep(self, key: Any, shared: Shared) -> None:
        """Dask drops spare replicas and spills results, and neither may release the host's copy."""
        kept = self._kept.setdefault(key, {})
        if shared._retained or shared._key not in kept:  # an unfetched one holds nothing
            kept[shared._key] = shared

    def transition(self, key: Any, start: str, finish: str, **kwargs: Any) -> None:
        """Dask counts a `Shared` that has arrived as a replica, so it is made one."""
        if finish == "memory" and self._worker.state.tasks[key].type is Shared:
            self.keep(key, shared := self._worker.data[key])
            self._fetcher.submit(self._fetch, shared)

    def _fetch(self, shared: Shared) -> None:
        try:
            shared._hold(self.host)
        except BridgeError as error:  # a task that needs it tries again, and raises
            log.warning("could not fetch %r: %s", shared, error)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            if spare := [key for key in list(self._kept) if not self._has(key)]:
                try:
                    holders = await self._worker.scheduler.who_has(keys=spare)
                except OSError:
                    continue
                for key in spare:
                    if not (holders.get(key) or self._has(key)):
                        del self._kept[key]

    def _has(self, key: Any) -> bool:
        task = self._worker.state.tasks.get(key)
        return task is not None and task.state not in ("released", "forgotten", "error")
