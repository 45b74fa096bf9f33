"""Dask on hosts that share nothing but a switch. They run in order, and the last kills a host."""

import gc
import time

import numpy as np
import pytest
from distributed import get_worker, wait

import bridge
from benchmarks import hosts
from bridge.integrations import dask as bd
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena

SIZE = 32 * MiB
TIMEOUT_S = 7
SLOW = "16mbit"  # at which the value would take twice `TIMEOUT_S`


def model():
    return {"w": np.arange(SIZE // 8)}


def read(shared):
    value = shared.get()["w"]
    return in_arena(address(value)) and np.array_equal(value, model()["w"])


def failure(shared):
    """The error, and whether it came before anyone would have waited a second time."""
    started = time.monotonic()
    with pytest.raises(bridge.WorkerUnavailable) as caught:
        shared.get()
    return str(caught.value), time.monotonic() - started < 2 * TIMEOUT_S


class Rig:
    def __init__(self, client, machines):
        self.client, self.hosts = client, machines

    def on(self, host, function, *arguments, process=0, **options):
        name = self.hosts[host].workers[process]
        return self.client.submit(function, *arguments, workers=[name], pure=False, **options)

    def everywhere(self, function, *arguments):
        places = [(n, p) for n, host in enumerate(self.hosts) for p in range(len(host.workers))]
        return self.client.gather([self.on(n, function, *arguments, process=p) for n, p in places])

    def copies(self, *numbers):
        def used():
            return get_worker().plugins["bridge"].host.bridge.live().stats().used_bytes

        return [round(self.on(n, used).result() / SIZE, 1) for n in numbers or range(4)]

    def made_on(self, host, **options):
        """The future that keeps a value, and a `Shared` of it that Dask knows nothing about."""
        made = self.on(host, lambda: bd.put(model()), **options)
        return made, made.result()

    def in_the_middle(self, host, start):
        """Gives what `start` does, once that host has got a part of the value."""
        self.hosts[host].limit_download(SLOW)
        before, started = self.hosts[host].received_bytes, start()
        eventually(lambda: self.hosts[host].received_bytes > before + 2 * MiB)
        return started


@pytest.fixture(scope="module", params=["encrypted", "plain"])
def cluster(request):
    with hosts.cluster([1, 2, 1, 1]) as (client, machines):
        settings = {"capacity": "256MiB", "lease_s": 2, "timeout_s": TIMEOUT_S, "port": 7000}
        client.register_plugin(bd.BridgePlugin(encrypt=request.param == "encrypted", **settings))
        yield Rig(client, machines)


@pytest.fixture
def rig(cluster):
    """Nothing may be left once a test has dropped its futures."""
    yield cluster
    gc.collect()
    eventually(lambda: not any(cluster.copies(*range(len(cluster.hosts)))), 60)
    eventually(lambda: cluster.client.run_on_scheduler(_known_values) == 0)


def _known_values(dask_scheduler):
    return len(dask_scheduler.plugins["bridge-directory"].values)


def sent_by_each(rig, action):
    before = [host.sent_bytes for host in rig.hosts]
    action()
    return [
        round((host.sent_bytes - b) / SIZE, 1) for host, b in zip(rig.hosts, before, strict=True)
    ]


def test_a_broadcast_reaches_each_host_once_and_leaves_none_more_than_twice(rig):
    futures = []
    sent = sent_by_each(rig, lambda: futures.append(bd.broadcast(rig.client, model())))
    assert max(sent) <= 2.2 and round(sum(sent)) == 3
    assert rig.everywhere(read, futures[0]) == [True] * 5 and rig.copies() == [1] * 4
    assert np.array_equal(futures[0].result().get()["w"], model()["w"])


def test_so_does_a_tasks_value(rig):
    _made, shared = rig.made_on(0)
    sent = sent_by_each(rig, lambda: rig.everywhere(read, shared))
    assert sent[0] <= 2.2 and round(sum(sent)) == 3


def test_a_value_is_built_once_and_kept_once_on_each_host(rig, tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as builds:
            builds.write("x")
        return model()

    assert rig.everywhere(lambda: bd.get_or_put("model", build)["w"][-1]) == [SIZE // 8 - 1] * 5
    assert (tmp_path / "builds").read_text() == "x" and rig.copies() == [1] * 4
    bd.close(rig.client, "model")


def test_a_cut_link_to_the_only_source_is_an_error_for_all_who_wait(rig):
    _made, shared = rig.made_on(0)
    tasks = rig.in_the_middle(1, lambda: [rig.on(1, failure, shared, process=p) for p in (0, 1)])
    rig.hosts[0].cut()
    try:
        tasks += [rig.on(host, failure, shared) for host in (2, 3)]
        for message, is_prompt in rig.client.gather(tasks):
            assert "lost with the hosts" in message and "10.77.0.1" in message and is_prompt
        eventually(lambda: rig.copies(1, 2, 3) == [0, 0, 0])
    finally:
        rig.hosts[0].mend()
        rig.hosts[1].limit_download(None)
    assert rig.on(1, read, shared).result()


def test_a_fetch_whose_source_is_cut_off_goes_on_from_another(rig):
    _made, shared = rig.made_on(0)
    _held = rig.on(2, lambda: (shared.get(), shared)[1])
    wait(_held)
    before = [host.sent_bytes for host in rig.hosts]
    task = rig.in_the_middle(1, lambda: rig.on(1, read, shared))
    source = max((0, 2), key=lambda n: rig.hosts[n].sent_bytes - before[n])
    rig.hosts[source].cut()
    rig.hosts[1].limit_download(None)
    try:
        assert task.result(60) and rig.copies(1) == [1]
    finally:
        rig.hosts[source].mend()


def test_a_host_that_is_cut_off_gives_up_and_holds_up_no_other(rig, tmp_path):
    _made, shared = rig.made_on(0)
    told = tmp_path / "told"
    task = rig.in_the_middle(3, lambda: rig.on(3, lambda: told.write_text(repr(failure(shared)))))
    rig.hosts[3].cut()
    try:
        assert rig.client.gather([rig.on(host, read, shared) for host in (1, 2)]) == [True] * 2
        eventually(lambda: told.exists() and told.read_text(), 60)
        assert "lost with the hosts" in told.read_text() and told.read_text().endswith("True)")
    finally:
        rig.hosts[3].mend()
        rig.hosts[3].limit_download(None)
    wait(task)


def test_a_killed_host_means_an_error_and_then_a_recomputation(rig):
    made, shared = rig.made_on(3, allow_other_workers=True)
    assert rig.on(3, lambda: bd.get_or_put("which", lambda: "first")).result() == "first"
    task = rig.in_the_middle(1, lambda: rig.on(1, failure, shared))
    lost = rig.client.who_has([made])[made.key]
    rig.hosts.pop().kill()
    message, is_prompt = task.result(60)
    assert "lost with the hosts" in message and is_prompt
    rig.hosts[1].limit_download(None)
    assert rig.on(1, lambda: bd.get_or_put("which", lambda: "second")).result(60) == "second"
    # Dask would take `worker-ttl` to see that, if the host's last packets did not get out.
    rig.client.run_on_scheduler(_remove, lost[0])
    assert rig.everywhere(read, made) == [True] * 4
    bd.close(rig.client, "which")


async def _remove(worker, dask_scheduler):
    await dask_scheduler.remove_worker(worker, stimulus_id="killed")
