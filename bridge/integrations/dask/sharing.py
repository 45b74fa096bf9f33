"""The calls that programs make, and `Shared`, which is what Dask moves in a value's place."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import distributed

from bridge.client.builds.recipe import check_build
from bridge.client.builds.rules import BUILD_WAIT_S
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.waiting import limit_of
from bridge.errors import BadRequest, NotAuthorized, WorkerUnavailable
from bridge.integrations.dask import host_store, plain
from bridge.integrations.dask.cluster import Cluster, Source
from bridge.integrations.dask.host_store import HostStore, RetainedRef
from bridge.integrations.dask.search import Attempt, Search
from bridge.ref import check_name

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
            return retained.get(framework)
        if (cluster := clusters.get(self._cluster_id)) is None:
            raise NotAuthorized(
                "only a task, or the process that made the BridgePlugin, may read this"
            )

        def read(attempt: Attempt) -> Any:
            with cluster.dial(attempt.source.url, attempt.patience_s) as client:
                return client.get(attempt.source.ref_id, framework=framework)[0]

        sources = dict.fromkeys((*_holders(self._key, cluster), *self._sources))
        return Search(cluster, self._key, tuple(sources)).run(read)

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
    plugin = _require_plugin("put", "broadcast")
    here: HostStore = plugin.host
    retained = here.put(key := _new_key(), value)
    task = distributed.get_worker().get_current_task()
    shared = Shared(here.cluster.id, key, (retained.source,), task)
    shared._retained = retained
    plugin.keep(task, shared)
    return shared


def get_or_put(
    name: str,
    build: Callable[[], Any],
    *,
    version: str | int | None = None,
    framework: Any = None,
    timeout_s: float | None = BUILD_WAIT_S,
) -> Any:
    """In a task: this host's copy of the value that has this name, which the cluster builds once.

    The other tasks wait for the builder, each for at most `timeout_s`. If it fails, or every host
    that had the value is lost, the next one builds. A value of another `version` is replaced.
    """
    here: HostStore = _require_plugin("get_or_put", "submit a task that calls it").host
    check_build(build)
    if not isinstance(version, str | int | None):
        raise BadRequest(f"version: expected a str or an int, got {type(version).__name__}")
    name, limit_s = check_name(name, "name"), limit_of(timeout_s, None)
    return here.hold_named(f"{here.cluster.id} {name}", version, build, limit_s).get(framework)


def close(client: distributed.Client, name: str) -> None:
    """Free every host's copy of a value from `get_or_put`. What tasks have got stays valid."""
    name, scheduler = check_name(name, "name"), _scheduler_of(client)
    for cluster_id in {cluster.id for cluster, _, _ in _hosts(client, "close")}:
        scheduler("bridge_close", name=f"{cluster_id} {name}")


def broadcast(client: distributed.Client, value: Any) -> "distributed.Future[Shared]":
    """Put one copy of the value on each host, and give a future of its `Shared`.

    The copies are freed when the last such future has gone. The client must be a blocking one.
    """
    run: Any = client.run
    scatter: Any = client.scatter
    cluster, bridge, place = _nearest(_hosts(client, "broadcast"))
    with bridge, _exported(cluster, bridge, place, key := _new_key(), value) as source:
        shared = Shared(cluster.id, key, (source,))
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


def _require_plugin(call: str, otherwise: str) -> Any:
    if (plugin := _plugin()) is None:
        raise BadRequest(
            f"{call} is for a task on a cluster with a BridgePlugin; elsewhere, {otherwise}"
        )
    return plugin


def _scheduler_of(client: Any) -> Callable[..., Any]:
    return lambda op, **fields: client.sync(getattr(client.scheduler, op), **fields)


def _holders(key: str, cluster: Cluster) -> list[Source]:
    """Those that the directory has, if this process's default client can ask it."""
    with suppress(ValueError, OSError):
        find: Any = distributed.default_client
        if not (client := find()).asynchronous:
            ask = _scheduler_of(client)
            found = ask("bridge_holders", key=key, callback_timeout=cluster.patience_s)
            return [Source(*place) for place in found or ()]
    return []


def _hosts(client: Any, call: str) -> set[Any]:
    hosts = set(client.run(_describe).values())
    if not hosts or None in hosts:
        raise BadRequest(f"{call} needs workers, and client.register_plugin(BridgePlugin())")
    return hosts


def _describe(dask_worker: Any) -> tuple[Any, ...] | None:
    plugin = dask_worker.plugins.get(NAME)
    return plugin and (plugin.host.cluster, plugin.host.bridge.endpoint, plugin.host.place)


def _nearest(hosts: set[Any]) -> tuple[Cluster, Client, Source]:
    """This host's bridge if it has one, which saves a transfer."""
    for cluster, endpoint, place in hosts:
        clusters[cluster.id] = cluster
        with suppress(WorkerUnavailable, NotAuthorized):
            client = cluster.connect(endpoint, cluster.timeout_s)
            if not LowLevel(client).fallback_reason():
                return cluster, client, place
    return cluster, cluster.connect(cluster.remote(place.url), cluster.timeout_s), place


@contextmanager
def _exported(
    cluster: Cluster, bridge: Client, place: Source, key: str, value: Any
) -> Iterator[Source]:
    if place.plain_url and LowLevel(bridge).fallback_reason():
        payload = LowLevel(bridge).encode(value, host_store.encode)
        with plain.uploaded(cluster, place.plain_url, key, payload) as ref_id:
            yield place._replace(ref_id=ref_id)
    else:
        retained = host_store.export(bridge, place, key, value)
        yield retained.source


async def _receive(key: Any, shared: Shared, dask_worker: Any) -> None:
    plugin = dask_worker.plugins[NAME]
    await asyncio.to_thread(shared._hold, plugin.host)
    plugin.keep(key, shared)
