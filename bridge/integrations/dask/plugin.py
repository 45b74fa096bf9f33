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
from bridge.integrations.dask.cluster import Cluster
from bridge.integrations.dask.directory import DROP
from bridge.integrations.dask.directory_link import DirectoryLink
from bridge.integrations.dask.host_bridge import HostBridge
from bridge.integrations.dask.host_store import HostStore
from bridge.integrations.dask.sharing import Shared

log = logging.getLogger("bridge.dask")

_SWEEP_S = 0.5
_SETTINGS = (
    "capacity",
    "reserve",
    "max_bytes",
    "lease_s",
    "max_restarts",
    "data_dir",
    "disk_capacity",
)


class BridgePlugin(distributed.WorkerPlugin):
    """Runs one bridge on each host. They admit only each other, by a key that is made here.

    `host(worker)` may name a worker's host, by default its machine. `port` and the next one are
    for the other hosts, by default any. `timeout_s` bounds a wait for room or for a silent host.
    `encrypt=False` sends data unencrypted, on a third port. `pickle` allows pickled objects.
    """

    name = sharing.NAME

    def __init__(
        self,
        *,
        host: Callable[[Any], object] | None = None,
        port: int = 0,
        timeout_s: float | None = 30,
        encrypt: bool = True,
        pickle: bool = False,
        **settings: Any,
    ) -> None:
        for unknown in settings.keys() - set(_SETTINGS):
            raise BadRequest(f"BridgePlugin takes {', '.join(_SETTINGS)}, and not {unknown!r}")
        self._settings = config.load("worker", settings, {})
        self._data_dir = settings.get("data_dir")  # as given, since each host resolves it
        if self._settings.disk_capacity and not self._data_dir:
            raise BadRequest("disk_capacity: has no effect without a data_dir")
        if not isinstance(encrypt, bool):
            raise BadRequest(f"encrypt: expected True or False, got {encrypt!r}")
        self._host, self._port, self._encrypt = host, port, encrypt
        public, secret = zmq.curve_keypair()
        own = config.load("client", {"timeout_s": timeout_s, "pickle": pickle}, {})
        keys = Keys(public, secret, public)
        self._cluster = Cluster(os.urandom(8).hex(), keys, own.timeout_s, own.pickle)
        sharing.clusters[self._cluster.id] = self._cluster

    async def setup(self, worker: Any) -> None:
        if not self._encrypt and worker.address.startswith(("tls://", "wss://")):
            raise BadRequest(
                "encrypt: this cluster's own connections are encrypted, so leave it on"
            )
        self._link = DirectoryLink(worker)
        await self._link.install()
        self.host = await asyncio.to_thread(self._open_store, worker)
        worker.stream_handlers[DROP] = self.host.drop
        self._worker = worker
        self._kept: dict[Any, dict[str, Shared]] = {}  # by Dask's key, and then by its own
        self._fetcher = ThreadPoolExecutor(4, "bridge-fetch")
        self._chores = [*map(asyncio.create_task, (self._sweep(), self._renew()))]

    def _open_store(self, worker: Any) -> HostStore:
        folder, port = runtime_directory(), self._port
        identity = self._cluster.id, socket.gethostname(), folder, self._host and self._host(worker)
        name = "d-" + hashlib.sha256(" ".join(map(str, identity)).encode()).hexdigest()[:10]
        data_dir = config.load("worker", {"data_dir": self._data_dir}, {}).data_dir
        settings = replace(
            self._settings,
            listen=Remote(worker.ip, port).url,
            data_dir=data_dir and f"{data_dir}/bridge-{name}",
        )
        bridge = HostBridge(self._cluster, Endpoint.parse(f"{folder}/{name}"), settings)
        plain_at = None if self._encrypt else Remote(worker.ip, port and port + 2)
        return HostStore(bridge, self._link, plain_at)

    async def teardown(self, worker: Any) -> None:
        if not hasattr(self, "_chores"):  # its setup failed
            return
        for chore in self._chores:
            chore.cancel()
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

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._link.renew()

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
