"""The worker plugin, which has each Dask worker join its host's bridge."""

import asyncio
import hashlib
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import distributed
from msgspec.structs import replace

from bridge.common import config
from bridge.errors import BadRequest
from bridge.integrations.dask import built, memory, on_scheduler
from bridge.integrations.dask.deliveries import Deliveries
from bridge.integrations.dask.host import Host
from bridge.integrations.dask.member import Member, members, restart
from bridge.integrations.dask.on_scheduler.plugin import Coordinator

_SETTINGS = (
    "capacity",
    "reserve",
    "max_bytes",
    "max_restarts",
    "unused_ttl_s",
    "data_dir",
    "disk_capacity",
)

cloudpickle.register_pickle_by_value(on_scheduler)


class BridgePlugin(distributed.WorkerPlugin):
    """Runs one bridge on each host of the cluster.

    Args:
        host: A function of a Dask worker that names its host. By default, that is its machine.
        timeout_s: How long a Dask worker waits for its host's bridge to answer.
        pickle: Whether a value may hold objects that have to be pickled.
        **settings: Those of each host's bridge, such as `capacity`.

    Raises:
        BadRequest: A setting is unknown, or its value is wrong.
    """

    name = "bridge"

    def __init__(
        self,
        *,
        host: Callable[[Any], object] | None = None,
        timeout_s: float | None = 30,
        pickle: bool = False,
        **settings: Any,
    ) -> None:
        for unknown in settings.keys() - set(_SETTINGS):
            known = ", ".join(["host", "timeout_s", "pickle", *_SETTINGS])
            raise BadRequest(f"BridgePlugin takes {known}, and not {unknown!r}")
        own = config.load("client", {"timeout_s": timeout_s, "pickle": pickle}, {})
        hosts = config.load("worker", settings, {})
        if hosts.disk_capacity and not hosts.data_dir:
            raise BadRequest("disk_capacity: has no effect without a data_dir")
        self._settings = replace(hosts, timeout_s=own.timeout_s, pickle=own.pickle)
        self._data_dir = settings.get("data_dir")  # as given, since each host resolves it
        self._host_of = host
        self._deliveries: Deliveries | None = None

    async def setup(self, worker: Any) -> None:
        self._worker = worker
        scheduler = worker.scheduler
        await scheduler.register_scheduler_plugin(
            plugin=cloudpickle.dumps(Coordinator()), name=Coordinator.name, idempotent=True
        )
        cluster_id = await scheduler.bridge_cluster_id()
        host = await asyncio.to_thread(self._join_host, worker, cluster_id)
        await scheduler.bridge_join(worker=worker.contact_address, host_id=host.id)
        members[worker] = Member(worker, host, self._settings.unused_ttl_s)
        self._deliveries = Deliveries(worker, host.id)
        memory.count_once(worker)
        if worker.nanny:
            worker.loop.add_callback(memory.tell_nanny, worker)

    def _join_host(self, worker: Any, cluster_id: str) -> Host:
        """A plugin that is registered again with the same settings finds the same bridge."""
        data_dir = config.load("worker", {"data_dir": self._data_dir}, {}).data_dir
        settings = replace(self._settings, data_dir=data_dir)
        place = socket.gethostname(), self._host_of and str(self._host_of(worker))
        identity = repr((cluster_id, place, settings))
        name = "d-" + hashlib.sha256(identity.encode()).hexdigest()[:10]
        return Host(name, settings, partial(restart, worker))

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if start in ("executing", "long-running") and (member := members.get(self._worker)):
            member.on_task_ended(key)

    def teardown(self, worker: Any) -> None:
        # A worker that closes goes on answering requests for data, and may have lost some.
        if self._deliveries and worker.status != distributed.Status.closing:
            self._deliveries.remove()
            memory.count_as_usual(worker)
        asyncio.get_running_loop().call_soon(self._leave, worker)

    def _leave(self, worker: Any) -> None:
        """If another has taken this one's place, running tasks use the old bridge meanwhile."""
        if self.name not in worker.plugins:
            members.pop(worker, None)
            built.release_all(worker)
