"""A real cluster of four processes, with two bridges as its two hosts."""

import os
import pickle
import socket
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster, get_worker

import bridge
from bridge.common.endpoint import Endpoint
from bridge.common.keys import Keys
from bridge.integrations import dask as bd
from bridge.integrations.dask import plain
from bridge.integrations.dask.search import Attempt
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena, resident_bytes
from tests.support.processes import kill, kill_service

MODEL = {"w": np.arange(MiB), "rows": pa.table({"a": ["x", "y"]})}
TOTAL = int(MODEL["w"].sum())


def start(stack, **more):
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    cluster = stack.enter_context(LocalCluster(n_workers=4, **options))
    client = stack.enter_context(Client(cluster, set_as_default=False))
    return register(client, **more)


def register(client, **more):
    settings = {"capacity": "256MiB", "timeout_s": 5} | more
    client.register_plugin(bd.BridgePlugin(host=lambda w: w.name // 2, **settings))
    found = client.run(lambda dask_worker: (dask_worker.name, host_of(dask_worker).endpoint.url))
    client.by_name = {name: worker for worker, (name, _) in found.items()}
    client.hosts = [found[client.by_name[name]][1] for name in (0, 2)]
    assert len({url for _, url in found.values()}) == 2
    return client


def host_of(worker):
    return worker.plugins["bridge"].host.bridge


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        yield start(stack)


@pytest.fixture
def with_plugin(cluster):
    """The same processes, with new bridges."""
    yield partial(register, cluster)
    register(cluster)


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


def elsewhere():
    absent = bridge.WorkerUnavailable("not on this machine")
    return patch.object(bridge.common.endpoint.Endpoint, "probe", side_effect=absent)


def test_a_broadcast_from_another_machine(cluster):
    with elsewhere():
        future = bd.broadcast(cluster, MODEL)
    assert everywhere(cluster, future) == [TOTAL] * 4


def test_the_port_needs_the_clusters_key(cluster):
    url = on(cluster, 0, lambda: host_of(get_worker()).url).result()
    with pytest.raises(bridge.NotAuthorized):
        bridge.connect(url)
    shared = bd.broadcast(cluster, 1).result()
    secret = on(cluster, 0, lambda: host_of(get_worker()).cluster.keys.secret).result()
    assert secret not in pickle.dumps(shared)


class Opaque:
    def __init__(self, array):
        self.array = array


def samples():
    frame = pd.DataFrame({"a": [1.5, None], "b": pd.Categorical(["x", "y"])}, index=["p", "q"])
    plain_values = [None, 2**70, b"", {1, 2}, pd.Timestamp("2020-01-01", tz="UTC")]
    return [*plain_values, frame, frame["b"], np.ma.masked_less(np.arange(3), 1), MODEL["rows"]]


@pytest.mark.parametrize("encrypt", [True, False])
def test_any_value_crosses_hosts(with_plugin, encrypt):
    client = with_plugin(encrypt=encrypt)
    made = on(client, 0, lambda: [*map(bd.put, [*samples(), bridge.Records(range(3))])])
    shown = on(client, 2, lambda all: [repr(x.get()) for x in all[:-1]], made)
    assert shown.result() == [*map(repr, samples())]
    assert on(client, 3, lambda all: list(all[-1].get()), made).result() == [0, 1, 2]


@pytest.mark.parametrize("encrypt", [True, False])
@pytest.mark.parametrize("is_remote", [False, True])
def test_pickles_cross_hosts_if_the_plugin_allows_them(with_plugin, encrypt, is_remote):
    client = with_plugin(encrypt=encrypt, pickle=True)
    with elsewhere() if is_remote else ExitStack():
        future = bd.broadcast(client, [Opaque(MODEL["w"]), bridge.Records([Opaque(7)])])

    def use(shared):
        own, records = shared.get()
        return in_arena(address(own.array)), int(own.array.sum()), records[0].array

    assert client.gather([on(client, n, use, future) for n in range(4)]) == [(True, TOTAL, 7)] * 4
    assert future.result().get()[0].array.sum() == TOTAL and copies(client) == [1, 1]


def test_and_not_otherwise(cluster):
    with pytest.raises(bridge.UnsupportedType, match=r"^value: .*BridgePlugin\(pickle=True\)"):
        bd.broadcast(cluster, Opaque(1))

    def put_a_pickle():
        store = get_worker().plugins["bridge"].host
        context = store.bridge.live()._connection.context
        context.may_pickle = True
        try:
            return bd.put(Opaque(1))
        finally:
            context.may_pickle = False

    with pytest.raises(bridge.UnsupportedType, match="was pickled"):
        on(cluster, 2, lambda shared: shared.get(), on(cluster, 0, put_a_pickle)).result()


def test_unencrypted_data_is_only_for_those_with_the_key(with_plugin):
    client = with_plugin(encrypt=False)
    future = bd.broadcast(client, MODEL)
    source, own = future.result()._sources[0], on(client, 0, lambda: host_of(get_worker()).cluster)
    attempt, cluster = Attempt(source, 5, lambda: None), own.result()
    assert plain.download(cluster, attempt, bridge._native.Region.allocate)[0].size > 8 * MiB
    with pytest.raises(bridge.NotAuthorized, match="does not have this cluster's key"):
        plain.download(cluster._replace(keys=Keys(b"", b"guess")), attempt, None)
    place = cluster.remote(source.plain_url)
    with socket.create_connection((place.host, place.port)) as peer, peer.makefile("rb") as reply:
        peer.sendall(bytes(64))
        assert len(reply.read()) == 64  # a challenge and a signature, and then it hangs up


def test_a_cluster_of_threads_with_tls_keeps_its_data_encrypted(stack):
    options = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "processes": False}
    cluster = stack.enter_context(
        LocalCluster(n_workers=1, security=True, protocol="tls", **options)
    )
    client = stack.enter_context(Client(cluster, set_as_default=False))
    with pytest.raises(bridge.BadRequest, match="own connections are encrypted"):
        client.register_plugin(bd.BridgePlugin(encrypt=False))
    client.register_plugin(bd.BridgePlugin(capacity="256MiB"))
    assert client.submit(read, bd.broadcast(client, MODEL)).result() == TOTAL
    assert client.submit(bd.get_or_put, "one", lambda: 1).result() == 1


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_host_that_is_short_of_memory_spills(with_plugin, tmp_path, encrypt):
    client = with_plugin(capacity="20MiB", data_dir=tmp_path, encrypt=encrypt)
    futures = [on(client, 0, bd.put, MODEL) for _ in range(5)]
    assert [on(client, 2, read, future).result() for future in futures] == [TOTAL] * 5
    assert len(list(tmp_path.iterdir())) == 2 and max(copies(client)) < 2.5


def test_each_host_takes_its_reserve(with_plugin):
    hosts = map(Endpoint.parse, with_plugin(reserve="64MiB").hosts)
    assert [resident_bytes(host.worker_pid()) for host in hosts] == [64 * MiB] * 2


def test_a_fetch_never_lists_handles(cluster):
    def without_listing(shared):
        from bridge.wire.transport import Transport

        asked, ask = [], Transport.ask
        Transport.ask = lambda self, request, *more: (
            asked.append(request) or ask(self, request, *more)
        )
        try:
            return read(shared[0]), {type(request).__name__ for request in asked}
        finally:
            Transport.ask = ask

    total, asked = on(cluster, 2, without_listing, on(cluster, 0, lambda: [bd.put(MODEL)])).result()
    assert total == TOTAL and "Hello" in asked and "List" not in asked


def test_load_once(cluster, tmp_path):
    def use(version, fails=False):
        def build():
            with open(tmp_path / "builds", "a") as builds:
                builds.write(str(version))
            return 1 / 0 if fails else {**MODEL, "version": version}

        model = bd.get_or_put("model", build, version=version)
        return model["version"], in_arena(address(model["w"]))

    def by_all(version):
        return set(cluster.gather([on(cluster, name, use, version) for name in range(4)]))

    with pytest.raises(ZeroDivisionError):
        on(cluster, 0, use, 1, True).result()
    assert by_all(1) == by_all(1) == by_all(None) == {(1, True)} and copies(cluster) == [1, 1]
    assert on(cluster, 3, use, 2).result() == (2, True)
    eventually(lambda: copies(cluster) == [0, 1])
    assert by_all(None) == {(2, True)} and (tmp_path / "builds").read_text() == "112"
    bd.close(cluster, "model")
    eventually(lambda: copies(cluster) == [0, 0])
    assert by_all(2) == {(2, True)} and (tmp_path / "builds").read_text() == "1122"
    bd.close(cluster, "model")


def test_a_wait_for_a_builder_has_its_limit(cluster, tmp_path):
    def build():
        (tmp_path / "begun").touch()
        eventually((tmp_path / "finish").exists)
        return 1

    first = on(cluster, 0, bd.get_or_put, "slow", build)
    eventually((tmp_path / "begun").exists)
    with pytest.raises(TimeoutError, match="for another task"):
        on(cluster, 2, lambda: bd.get_or_put("slow", build, timeout_s=0)).result()
    (tmp_path / "finish").touch()
    assert first.result() == 1
    bd.close(cluster, "slow")


def test_a_task_that_is_a_coroutine_can_read(cluster):
    async def use(shared):
        return read(shared[0])

    assert on(cluster, 2, use, on(cluster, 0, lambda: [bd.put(MODEL)])).result() == TOTAL


def test_misuse():
    with pytest.raises(bridge.BadRequest, match="submit a task"):
        bd.get_or_put("model", dict)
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
