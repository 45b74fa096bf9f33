"""A real cluster of four processes, with two bridges as its two hosts."""

import os
import pickle
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster, get_worker

import bridge
from bridge.integrations import dask as bd
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena
from tests.support.processes import kill, kill_service

MODEL = {"w": np.arange(MiB), "rows": pa.table({"a": ["x", "y"]})}
TOTAL = int(MODEL["w"].sum())


def start(stack):
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    cluster = stack.enter_context(LocalCluster(n_workers=4, **options))
    client = stack.enter_context(Client(cluster, set_as_default=False))
    client.register_plugin(
        bd.BridgePlugin(host=lambda w: w.name // 2, capacity="256MiB", timeout_s=5)
    )
    found = client.run(lambda dask_worker: (dask_worker.name, host_of(dask_worker).endpoint.url))
    client.by_name = {name: worker for worker, (name, _) in found.items()}
    client.hosts = [found[client.by_name[name]][1] for name in (0, 2)]
    assert len({url for _, url in found.values()}) == 2
    return client


def host_of(worker):
    return worker.plugins["bridge"].host


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        yield start(stack)


def copies(client):
    """On each host."""
    found = []
    for endpoint in client.hosts:
        with bridge.connect(endpoint) as local:
            found.append(round(local.stats().used_bytes / MODEL["w"].nbytes, 1))
    return found


def read(shared):
    model = shared.get()
    assert in_arena(address(model["w"])) and model["rows"] == MODEL["rows"]
    return int(model["w"].sum())


def on(client, name, function, *arguments):
    return client.submit(function, *arguments, workers=[client.by_name[name]], pure=False)


def everywhere(client, future):
    return client.gather([on(client, name, read, future) for name in range(4)])


def fetches(events):
    found = 0
    with pytest.raises(TimeoutError):
        while True:
            found += events.receive(0.3).name.endswith("fallback")
    return found


def test_a_broadcast_has_one_copy_a_host_until_its_last_future_goes(cluster, stack):
    events = [stack.enter_context(bridge.subscribe(host)) for host in cluster.hosts]
    future = bd.broadcast(cluster, MODEL)
    assert copies(cluster) == [1, 1] and everywhere(cluster, future) == [TOTAL] * 4
    eventually(lambda: len(cluster.who_has([future])[future.key]) == 1)  # Dask drops replicas
    assert everywhere(cluster, future) == [TOTAL] * 4 and copies(cluster) == [1, 1]
    assert sum(map(fetches, events)) == 1
    assert future.result().get()["w"].sum() == TOTAL
    future.release()
    eventually(lambda: copies(cluster) == [0, 0])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_tasks_value_is_fetched_once_by_a_host_that_uses_it(cluster, stack, is_nested):
    events = stack.enter_context(bridge.subscribe(cluster.hosts[0]))
    made = on(cluster, 0, lambda: [bd.put(MODEL)] if is_nested else bd.put(MODEL))

    def use(*names):
        return cluster.gather(
            [on(cluster, n, lambda x: read(x[0] if is_nested else x), made) for n in names]
        )

    assert use(1) == [TOTAL] and copies(cluster) == [1, 0]
    assert use(2, 3, 2, 3) == [TOTAL] * 4 and fetches(events) == 1
    eventually(lambda: len(cluster.who_has([made])[made.key]) == 1)  # Dask drops replicas
    assert copies(cluster) == [1, 1]
    made.release()
    eventually(lambda: copies(cluster) == [0, 0])


def test_a_broadcast_from_another_machine(cluster, monkeypatch):
    def absent(_):
        raise bridge.WorkerUnavailable("not on this machine")

    monkeypatch.setattr(bridge.common.endpoint.Endpoint, "probe", absent)
    future = bd.broadcast(cluster, MODEL)
    assert everywhere(cluster, future) == [TOTAL] * 4


def test_the_port_needs_the_clusters_key(cluster):
    url = on(cluster, 0, lambda: host_of(get_worker()).url).result()
    with pytest.raises(bridge.NotAuthorized):
        bridge.connect(url)
    shared = bd.broadcast(cluster, 1).result()
    secret = on(cluster, 0, lambda: host_of(get_worker()).cluster.keys.secret).result()
    assert secret not in pickle.dumps(shared)


def test_misuse():
    with pytest.raises(bridge.BadRequest, match="broadcast"):
        bd.put(1)
    with pytest.raises(bridge.BadRequest, match="'strict'"):
        bd.BridgePlugin(strict=True)


@pytest.mark.slow
def test_a_lost_host_gives_an_error_or_a_recomputation_and_bridges_end_with_the_cluster(stack):
    client = start(stack)
    hosts = [bridge.common.endpoint.Endpoint.parse(host) for host in client.hosts]
    spread = bd.broadcast(client, MODEL).result()
    weights = bd.broadcast(client, MODEL)
    client.amm.stop()
    client.replicate([weights])
    made = client.submit(bd.put, MODEL, workers=[client.by_name[0]], allow_other_workers=True)
    stub = made.result()
    kill_service(hosts[0].worker_pid())
    for pid in client.run(os.getpid, workers=[client.by_name[0], client.by_name[1]]).values():
        kill(pid)
    with pytest.raises(bridge.WorkerUnavailable, match="lost with the hosts"):
        on(client, 2, read, stub).result(60)
    with pytest.raises(bridge.WorkerUnavailable, match="lost with the hosts"):
        eventually(lambda: spread.get() is None)
    assert on(client, 3, read, made).result(60) == TOTAL
    assert on(client, 3, read, weights).result(60) == TOTAL
    client.wait_for_workers(4)  # their nannies bring them back, and they a new bridge
    eventually(lambda: all(host.is_live() for host in hosts))
    stack.close()
    eventually(lambda: not any(os.path.exists(host.lock_path) for host in hosts))
