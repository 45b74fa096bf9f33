"""Dask on four hosts that share nothing but a switch. The tests of each class run in order."""

import gc
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import SpecCluster, as_completed, wait
from distributed.comm import get_address_host
from distributed.deploy.spec import ProcessInterface

from benchmarks import hosts
from bridge.integrations import dask as bd
from bridge.integrations.dask.member import members
from tests.support.common import MiB, eventually
from tests.support.dask_cluster import waiters
from tests.support.observe import address, in_arena
from tests.support.processes import kill
from tests.system.hosts.translation import PRIVATE_PORT, PUBLIC_PORT

SIZE = 32 * MiB
PARTS = 24
SETTINGS = {  # Dask's, so that it notices a cut link as soon as it can
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10s",
}


def model():
    return {"w": np.arange(SIZE // 8)}


def read(shared):
    value = shared.get()["w"]
    return in_arena(address(value)) and np.array_equal(value, model()["w"])


def make_part(number):
    return {"number": number, "part": bd.put(np.full(MiB // 8, number))}


def add_parts(first, second, weights, pause_s):
    time.sleep(pause_s)
    one = bd.get_or_put("ones", lambda: np.ones(MiB // 8, int))
    return {
        "number": None,
        "part": bd.put(first["part"].get() + second["part"].get() + one * weights.get()),
    }


def value_of(result):
    (only,) = np.unique(result["part"].get())
    return int(only)


def usage(dask_worker):
    stats = members[dask_worker].host.client.stats()
    return stats.handles, stats.used_bytes


def having(host, argument):
    """Those of its processes that were started with that argument."""
    found = []
    for process in host.processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if argument in process.cmdline() else []
    return found


def end(process):
    """On SIGTERM, a Dask worker that is closing can hang, and a nanny lets a new one join first."""
    with suppress(psutil.NoSuchProcess):
        process.kill()


def services_of(host):
    """Its supervisors and their workers."""
    return having(host, "bridge.supervisor")


class Load:
    """Rounds of tasks, each of which reads two results, a broadcast and a built value."""

    def __init__(self, client, rounds=3, pause_s=0.05):
        self.client = client
        weights = bd.broadcast(client, 1000)
        layer = client.map(make_part, range(PARTS), pure=False)
        self.futures, self.expected = [*layer], [*range(PARTS)]
        for _ in range(rounds):
            pairs = zip(layer, layer[7:] + layer[:7], strict=True)
            layer = [
                client.submit(add_parts, *pair, weights, pause_s, pure=False) for pair in pairs
            ]
            last = self.expected[-PARTS:]
            self.futures += layer
            self.expected += [a + b + 1000 for a, b in zip(last, last[7:] + last[:7], strict=True)]
        self._weights = weights

    def await_half(self):
        finished = as_completed(self.futures)
        for _ in range(len(self.futures) // 2):
            next(finished)

    def check(self):
        values = self.client.map(value_of, self.futures, pure=False)
        assert self.client.gather(values) == self.expected
        self.futures.clear()
        self._weights.release()
        bd.close(self.client, "ones")


class Rig:
    def __init__(self, client, machines):
        self.client, self.hosts = client, machines
        client.register_plugin(bd.BridgePlugin(capacity="256MiB"))

    def on(self, host, function, *arguments, **options):
        name = self.hosts[host].workers[-1]
        return self.client.submit(function, *arguments, workers=[name], pure=False, **options)

    def everywhere(self, function, *arguments):
        submit = self.client.submit
        futures = [submit(function, *arguments, workers=[w], pure=False) for w in self.workers()]
        return self.client.gather(futures)

    def workers(self):
        return list(self.client.nthreads())

    def copies(self):
        """As each Dask worker sees its host."""
        return [round(used / SIZE, 1) for _, used in self.client.run(usage).values()]

    def traffic(self, action):
        """The copies that each host has sent, and those that each has received."""

        def counts():
            return np.array([(host.sent_bytes, host.received_bytes) for host in self.hosts])

        before = counts()
        action()
        return np.round((counts() - before) / SIZE, 1).T.tolist()

    def await_empty(self):
        """A host that has no Dask worker has no bridge either."""
        gc.collect()
        eventually(lambda: set(self.client.run(usage).values()) <= {(0, 0)}, 60)
        eventually(lambda: not any(map(services_of, self._hosts_without_workers())), 60)

    def _hosts_without_workers(self):
        in_use = set(map(get_address_host, self.workers()))
        return [host for host in self.hosts if host.address not in in_use]


def started(processes, tls):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(name, value)
        with hosts.cluster(processes, tls) as (client, machines):
            yield Rig(client, machines)


@pytest.fixture
def rig(cluster):
    """Nothing may be left once a test has dropped its futures."""
    yield cluster
    cluster.await_empty()


class TestFixed:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        yield from started([1, 2, 1, 1], tls=True)

    def test_a_broadcast_reaches_each_host_once_in_two_rounds_after_the_first(self, rig):
        futures = []
        sent, received = rig.traffic(lambda: futures.append(bd.broadcast(rig.client, model())))
        assert received == [1] * 4 and max(sent) <= 2 and sum(sent) == 3
        rig.client.amm.run_once()
        assert rig.everywhere(read, futures[0]) == [True] * 5 and rig.copies() == [1] * 5
        assert np.array_equal(futures[0].result().get()["w"], model()["w"])

    def test_a_tasks_value_reaches_each_other_host_once(self, rig):
        made = rig.on(0, lambda: {"number": 1, "part": bd.put(model())})
        wait(made)
        _, received = rig.traffic(lambda: rig.everywhere(lambda x: read(x["part"]), made))
        assert received == [0, 1, 1, 1]

    def test_a_value_is_built_once_and_reaches_each_other_host_once(self, rig, tmp_path):
        def build():
            with open(tmp_path / "builds", "a") as builds:
                builds.write("x")
            return model()

        def use():
            assert bd.get_or_put("model", build)["w"][-1] == SIZE // 8 - 1

        sent, received = rig.traffic(lambda: rig.everywhere(use))
        assert sorted(received) == [0, 1, 1, 1] and max(sent) <= 2
        assert (tmp_path / "builds").read_text() == "x" and rig.copies() == [1] * 5
        bd.close(rig.client, "model")

    def test_hosts_that_have_a_file_each_build_side_by_side(self, rig, tmp_path):
        def path():
            return Path(os.environ["BRIDGE_RUNTIME_DIR"], "weights")

        def build():
            """The first waits for the test, and the other three for each other."""
            (tmp_path / (text := path().read_text())).touch()
            is_first = not (tmp_path / "go").exists()
            eventually(lambda: len(os.listdir(tmp_path)) >= (2 if is_first else 5))
            return text

        wait([rig.on(n, lambda n: path().write_text(str(n)), n) for n in range(4)])
        use = [rig.on(n, lambda: bd.get_or_put("own", build, ignore=[tmp_path])) for n in range(4)]
        eventually(lambda: rig.client.run_on_scheduler(waiters) == 3 and os.listdir(tmp_path))
        (tmp_path / "go").touch()
        assert rig.client.gather(use) == [*"0123"]
        bd.close(rig.client, "own")

    @pytest.mark.parametrize("victim", ["worker", "supervisor"])
    def test_a_kill_of_a_bridge_loses_nothing(self, rig, victim):
        load = Load(rig.client)
        load.await_half()
        before = rig.workers()
        for host in rig.hosts:
            supervisor, worker = sorted(services_of(host), key=lambda own: len(own.parents()))
            kill((worker if victim == "worker" else supervisor).pid)
        load.check()
        assert rig.workers() == before
        made = rig.on(1, lambda: bd.put(model()))
        assert rig.everywhere(read, made) == [True] * 5

    def test_a_kill_of_a_dask_worker_leaves_its_neighbour_the_hosts_copy(self, rig):
        sent = bd.broadcast(rig.client, model())
        load = Load(rig.client)
        load.await_half()
        (victim,) = having(rig.hosts[1], f"--name={rig.hosts[1].workers.pop()}")
        kill(victim.pid)
        load.check()
        _, received = rig.traffic(lambda: rig.on(1, read, sent).result())
        assert received == [0] * 4 and rig.everywhere(read, sent) == [True] * 4

    def test_a_link_that_is_cut_in_the_middle_of_a_value_has_it_computed_again(self, rig):
        load = Load(rig.client, rounds=1)
        wait(load.futures)  # or another worker may steal the next task
        made = rig.on(3, lambda: [0, bd.put(model())], allow_other_workers=True)
        wait(made)
        assert rig.client.who_has([made])[made.key][0].startswith(f"tls://{rig.hosts[3].address}")
        rig.hosts[1].limit_download("16mbit")
        before = rig.hosts[1].received_bytes
        task = rig.on(1, lambda result: read(result[1]), made)
        eventually(lambda: rig.hosts[1].received_bytes > before + 2 * MiB)
        rig.hosts[3].cut()
        rig.hosts[1].limit_download(None)
        assert task.result(120)
        load.check()
        assert len(rig.workers()) == 3


class Running(ProcessInterface):
    """The scheduler that the hosts already have."""

    def __init__(self, address, **_):
        super().__init__()
        self.address = address


class OnHost(ProcessInterface):
    """A Dask worker, as a resource manager starts and ends it."""

    def __init__(self, scheduler, name, machines):
        super().__init__()
        host = machines[name % len(machines)]
        limit = "--memory-limit=1GiB"  # without which Dask retires no idle worker that has results
        host.start_worker("--no-nanny", f"--host={host.address}", limit, name=str(name))
        eventually(lambda: having(host, f"--name={name}"))
        (self._process,) = having(host, f"--name={name}")

    async def close(self):
        """One that is given up as it starts would otherwise join later."""
        end(self._process)
        await super().close()


class TestChanging:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        yield from started([0] * 4, tls=False)

    def test_hosts_that_have_one_private_address_are_still_told_apart(self, rig):
        for host in rig.hosts[:2]:
            host.start_worker(
                "--no-nanny",
                "--preload=tests.system.hosts.translation",
                f"--listen-address=tcp://127.0.0.1:{PRIVATE_PORT}",
                f"--contact-address=tcp://{host.address}:{PUBLIC_PORT}",
            )
        rig.client.wait_for_workers(2, 60)
        assert (
            len(set(rig.client.run(lambda dask_worker: dask_worker.listen_address).values())) == 1
        )
        assert rig.everywhere(read, rig.on(0, lambda: bd.put(model()))) == [True] * 2
        assert rig.everywhere(read, bd.broadcast(rig.client, model())) == [True] * 2
        Load(rig.client, rounds=1).check()
        rig.await_empty()
        rig.client.retire_workers(rig.workers())

    def test_workers_that_reach_their_lifetime_hand_their_values_on(self, rig):
        """One has no lifetime, since restarts can overlap and there must be a worker to hand to."""
        *restarting, steady = rig.hosts
        steady.start_worker()
        for number, host in enumerate(restarting):
            lifetime = f"--lifetime={10 + 2 * number}s"
            host.start_worker(f"--host={host.address}", lifetime, "--lifetime-restart")
        rig.client.wait_for_workers(4, 60)
        first = {own for own in rig.workers() if get_address_host(own) != steady.address}
        drawn = rig.on(0, lambda: make_part(secrets.randbits(60)), allow_other_workers=True)
        number = drawn.result()["number"]
        load = Load(rig.client, pause_s=0.4)
        eventually(lambda: not first & set(rig.workers()), 120)
        assert rig.client.submit(value_of, drawn).result() == number
        drawn.release()
        load.check()
        gc.collect()
        eventually(lambda: set(rig.client.run(usage, on_error="ignore").values()) == {(0, 0)}, 60)
        eventually(lambda: len(rig.workers()) > 1, 60)
        for host in restarting:
            # Dask ends a nanny if its worker's heartbeat crosses the worker's retirement.
            for nanny in having(host, "--lifetime-restart"):
                end(nanny)
        eventually(lambda: len(rig.workers()) == 1, 60)
        rig.client.retire_workers(rig.workers())

    def test_an_adaptive_cluster_scales_down_under_load(self, rig, stack):
        spec = SpecCluster(
            scheduler={"cls": Running, "options": {"address": rig.client.scheduler.address}},
            worker={"cls": OnHost, "options": {"machines": rig.hosts}},
            shutdown_scheduler=False,
        )
        stack.enter_context(spec).scale(6)
        rig.client.wait_for_workers(6, 120)
        load = Load(rig.client, pause_s=0.1)
        load.await_half()
        spec.adapt(minimum=1, maximum=2, interval="200ms", wait_count=1)
        eventually(lambda: len(rig.workers()) == 1, 120)
        load.check()
        rig.await_empty()  # while the last worker is still there
