"""`Shared`, which is what Dask moves in a value's place, and the two ways to make one."""

import asyncio
import os
from contextlib import suppress
from typing import Any

import distributed

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.config import Settings
from bridge.errors import BadRequest, NotAuthorized, WorkerUnavailable
from bridge.integrations.dask import host_store
from bridge.integrations.dask.host_store import Cluster, HostStore, RetainedRef, Source

NAME = "bridge"  # the plugin's
_MOST_SOURCES = 4

clusters: dict[str, Cluster] = {}  # those whose keys this process has


class Shared:
    """Names a value in the bridges of a cluster. It is small, whatever the value's size."""

    def __init__(
        self, cluster_id: str, key: str, sources: tuple[Source, ...], task: Any = None
    ) -> None:
        """`task` is Dask's key of the task that put it, whose result it may be deep inside."""
        self._task = task
        self._cluster_id, self._key, self._sources = cluster_id, key, sources
        self._retained: RetainedRef | None = None

    def get(self, *, framework: Any = None) -> Any:
        """The value, as `Client.get` gives it. In a task, it is read from the host's one copy."""
        if plugin := _plugin():
            retained = self._hold(plugin.host)
            if self._task is not None:
                plugin.keep(self._task, self)
            return retained.client.get(retained.source.ref_id, framework=framework)[0]
        if (cluster := clusters.get(self._cluster_id)) is None:
            raise NotAuthorized(
                "only a task, or the process that made the BridgePlugin, may read this"
            )
        return cluster.read(
            self._key, self._sources, lambda client, ref: client.get(ref, framework=framework)[0]
        )

    def _hold(self, here: HostStore) -> RetainedRef:
        self._retained = retained = here.hold(self._key, self._sources)
        others = (source for source in self._sources if source.url != retained.source.url)
        self._sources = (retained.source, *others)[:_MOST_SOURCES]
        return retained

    def __reduce__(self) -> Any:
        return Shared, (self._cluster_id, self._key, self._sources, self._task)

    def __dask_tokenize__(self) -> str:
        return self._key

    def __repr__(self) -> str:
        return f"<bridge Shared {self._key}>"


def put(value: Any) -> Shared:
    """In a task: copy anything that `Client.put` takes into this host's bridge.

    Return the result from the task. Its copies last as long as Dask keeps that task's result.
    """
    if (plugin := _plugin()) is None:
        raise BadRequest("put is for a task on a cluster with a BridgePlugin; elsewhere, broadcast")
    here: HostStore = plugin.host
    retained = here.put(key := _new_key(), value)
    task = distributed.get_worker().get_current_task()
    shared = Shared(here.cluster.id, key, (retained.source,), task)
    shared._retained = retained
    plugin.keep(task, shared)
    return shared


def broadcast(client: distributed.Client, value: Any) -> "distributed.Future[Shared]":
    """Put one copy of the value on each host, and give a future of its `Shared`.

    The copies are freed when the last such future has gone. The client must be a blocking one.
    """
    run: Any = client.run
    scatter: Any = client.scatter
    hosts = set(run(_describe).values())
    if not hosts or None in hosts:
        raise BadRequest("broadcast needs workers, and client.register_plugin(BridgePlugin())")
    cluster, bridge, url = _nearest(hosts)
    with bridge:
        retained = host_store.export(bridge, url, key := _new_key(), value)
        shared = Shared(cluster.id, key, (retained.source,))
        (future,) = scatter([shared], broadcast=True, hash=False)
        run(_receive, future.key, shared)
    result: distributed.Future[Shared] = future
    return result


def _new_key() -> str:
    return os.urandom(16).hex()


def _plugin() -> Any:
    with suppress(ValueError):  # this is no task
        return distributed.get_worker().plugins.get(NAME)
    return None


def _describe(dask_worker: Any) -> tuple[Any, ...] | None:
    plugin = dask_worker.plugins.get(NAME)
    return plugin and (plugin.host.cluster, plugin.host.endpoint, plugin.host.url)


def _nearest(hosts: set[Any]) -> tuple[Cluster, Client, str]:
    """This host's bridge if it has one, which saves a transfer."""
    for cluster, endpoint, url in hosts:
        clusters[cluster.id] = cluster
        with suppress(WorkerUnavailable, NotAuthorized):
            client = Client(endpoint, Settings(timeout_s=cluster.timeout_s))
            if not LowLevel(client).fallback_reason():
                return cluster, client, url
    return cluster, cluster.dial(url), url


async def _receive(key: Any, shared: Shared, dask_worker: Any) -> None:
    plugin = dask_worker.plugins[NAME]
    await asyncio.to_thread(shared._hold, plugin.host)
    plugin.keep(key, shared)
