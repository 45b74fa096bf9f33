"""`put`, `broadcast` and `Shared`."""

import asyncio
import copy
import gc
import os
import pickle
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, get_client, get_worker
from distributed.worker import get_data_from_worker

import bridge
from bridge.integrations import dask as bd
from bridge.integrations.dask import scattering
from bridge.integrations.dask.member import members
from bridge.integrations.dask.on_scheduler.plugin import Coordinator
from tests.support.common import MiB, eventually
from tests.support.dask_cluster import LOCAL, MODEL, SIZE, TOTAL, Rig, finish, make, read
from tests.support.observe import address, in_arena, resident_bytes
from tests.support.processes import python


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        rig = Rig(stack)
        rig.client.amm.stop()  # so that a test drops replicas only where it means to
        yield rig


@pytest.fixture
def with_plugin(cluster):
    """Nothing may be left once a test has dropped its futures."""
    cluster.sent()
    yield cluster.register
    cluster.await_empty()


@pytest.fixture
def rig(with_plugin):
    return with_plugin()


def test_a_broadcast_has_one_copy_a_host_until_its_last_future_goes(rig):
    future = bd.broadcast(rig.client, MODEL)
    assert rig.copies() == [1, 1] and rig.sent() == 1
    rig.client.amm.run_once()
    assert len(rig.client.who_has([future])[future.key]) == 4
    assert rig.everywhere(read, future) == [TOTAL] * 4 and rig.sent() == 0
    future.release()
    eventually(lambda: rig.copies() == [0, 0])


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_large_broadcast_passes_the_scheduler_only_if_it_must(rig, monkeypatch, is_reachable):
    value = np.arange(3 * MiB)
    monkeypatch.setattr(scattering, "_PROBE_S", 20 if is_reachable else 0)

    def relayed():
        return sum(event["action"] == "scatter" for _, event in rig.client.get_events("all"))

    before = relayed()
    future = bd.broadcast(rig.client, value)
    assert relayed() - before == (not is_reachable)
    assert rig.everywhere(lambda shared: int(shared.get().sum()), future) == [value.sum()] * 4
    assert np.array_equal(value, np.arange(3 * MiB)) and rig.copies() == [3, 3]


def test_a_broadcast_does_not_follow_later_writes_to_its_value(rig):
    def from_a_task():
        value = np.ones(SIZE, np.uint8)
        future = bd.broadcast(get_client(), value)
        value[:] = 0
        return int(future.result().get().sum())

    value = np.ones(SIZE, np.uint8)
    future = bd.broadcast(rig.client, value)
    value[:] = 0
    assert future.result().get().sum() == rig.on(0, from_a_task).result() == SIZE


@dataclass
class Box:
    part: object


WRAPPINGS = {
    "itself": (lambda x: x, lambda x: x),
    "first": (lambda x: [x, 1], lambda x: x[0]),
    "deep": (lambda x: {"n": 1, "more": [0, (1, x)]}, lambda x: x["more"][1][1]),
    "object": (Box, lambda x: x.part),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_result_goes_as_a_ref_within_a_host_and_once_as_bytes_to_another(rig, wrapping):
    wrap, unwrap = WRAPPINGS[wrapping]
    made = rig.on(0, lambda: wrap(make()))

    def use(result):
        return read(unwrap(result))

    assert rig.on(1, use, made).result() == TOTAL
    assert rig.sent() == 0 and rig.copies() == [1, 0]
    assert rig.client.gather([rig.on(name, use, made) for name in (2, 3)]) == [TOTAL] * 2
    assert rig.copies() == [1, 1]
    rig.client.amm.run_once()  # which leaves one replica, and so one copy
    eventually(lambda: sorted(rig.copies()) == [0, 1])
    assert rig.everywhere(use, made) == [TOTAL] * 4


def test_workers_of_one_host_that_ask_at_once_are_sent_the_bytes_once(rig):
    made = rig.on(0, make)
    finish(made)

    async def ask_twice(source, key, dask_worker):
        asks = [get_data_from_worker(dask_worker.rpc, [key], source) for _ in range(2)]
        return [read(answer["data"][key]) for answer in await asyncio.gather(*asks)]

    def hold_back(dask_worker):
        """The first transfer is not acknowledged before the second has been asked for."""
        deliver = dask_worker.handlers["get_data"]
        both = asyncio.Barrier(2)

        async def together(comm, **request):
            await both.wait()
            dask_worker.handlers["get_data"] = deliver
            return await deliver(comm, **request)

        dask_worker.handlers["get_data"] = together

    source, asker = rig.address(0), rig.address(2)
    rig.client.run(hold_back, workers=[source])
    assert rig.client.run(ask_twice, source, made.key, workers=[asker]) == {asker: [TOTAL] * 2}
    assert rig.sent() == 1


def test_a_gathered_value_has_its_bytes_and_outlasts_the_hosts_copies(rig):
    shared = rig.on(0, lambda: {"n": 1, "part": make()}).result()["part"]
    rig.await_empty()
    assert shared.get()["w"].sum() == TOTAL
    with warnings.catch_warnings(action="ignore"):  # of a large graph
        assert rig.everywhere(read, shared) == [TOTAL] * 4


def test_a_write_to_a_gathered_value_reaches_no_other_reader(rig):
    frame = pd.DataFrame({"a": np.ones(MiB)})
    shared = rig.on(0, bd.put, frame).result()
    own = shared.get()
    own.iloc[0, 0] = 5
    assert shared.get().equals(frame)


def test_a_pickle_of_it_can_be_read_any_number_of_times(rig):
    def reread(shared):
        sums = [read(copy.deepcopy(shared)), read(pickle.loads(pickle.dumps(shared, 2)))]
        buffers = []
        data = pickle.dumps(make(), 5, buffer_callback=buffers.append)
        buffers = [bytearray(buffer) for buffer in buffers]  # the value has now left the arena
        return sums + [read(pickle.loads(data, buffers=buffers)) for _ in range(2)]

    assert rig.on(2, reread, rig.on(0, make)).result() == [TOTAL] * 4


class Opaque:
    def __init__(self, array):
        self.array = array


def samples():
    frame = pd.DataFrame({"a": [1.5, None], "b": pd.Categorical(["x", "y"])}, index=["p", "q"])
    large = pd.DataFrame({"a": np.arange(MiB), "b": np.arange(MiB) / 2})
    plain_values = [None, 2**70, b"", {1, 2}, pd.Timestamp("2020-01-01", tz="UTC")]
    arrays = [np.ma.masked_less(np.arange(3), 1), np.arange(MiB)[::-2], np.zeros(0)]
    return [*plain_values, *arrays, frame, frame["b"], large, MODEL["rows"]]


def test_any_value_crosses_hosts(rig):
    made = rig.on(0, lambda: [*map(bd.put, [*samples(), bridge.Records(range(3))])])
    sent = [bd.broadcast(rig.client, own) for own in [*samples(), bridge.Records(range(3))]]

    def show(all):
        return [*(repr(own.get()) for own in all[:-1]), list(all[-1].get())]

    expected = [*map(repr, samples()), [0, 1, 2]]
    assert rig.on(2, show, made).result() == rig.on(2, show, sent).result() == expected
    assert show(made.result()) == expected


def test_an_array_that_takes_several_frames_arrives_whole(rig):
    made = rig.on(0, lambda: bd.put(np.arange(9 * MiB + 1)))
    assert rig.on(2, lambda x: np.array_equal(x.get(), np.arange(9 * MiB + 1)), made).result()


def test_pickles_cross_hosts_if_the_plugin_allows_them(with_plugin):
    rig = with_plugin(pickle=True)
    future = bd.broadcast(rig.client, [Opaque(MODEL["w"]), bridge.Records([Opaque(7)])])

    def use(shared):
        own, records = shared.get()
        return in_arena(address(own.array)), int(own.array.sum()), records[0].array

    assert rig.everywhere(use, future) == [(True, TOTAL, 7)] * 4
    assert future.result().get()[0].array.sum() == TOTAL and rig.copies() == [1, 1]


def test_what_the_plugin_does_not_allow_is_refused_at_once(with_plugin):
    rig = with_plugin(max_bytes="1MiB")
    for send in (lambda x: bd.broadcast(rig.client, x), lambda x: rig.on(0, bd.put, x).result()):
        with pytest.raises(bridge.UnsupportedType, match=r"^value: .*BridgePlugin\(pickle=True\)"):
            send(Opaque(1))
        with pytest.raises(bridge.TooLarge, match="max_bytes is"):
            send(np.ones(MiB // 4))


def test_rebalancing_moves_the_values_themselves(rig):
    made = [rig.on(0, make) for _ in range(4)]
    finish(*made)

    def by_the_values_alone(dask_scheduler):
        dask_scheduler.MEMORY_REBALANCE_MEASURE = "managed"
        dask_scheduler.MEMORY_REBALANCE_SENDER_MIN = dask_scheduler.MEMORY_REBALANCE_HALF_GAP = 0

    rig.client.run_on_scheduler(by_the_values_alone)
    rig.client.rebalance(made, workers=[rig.address(0), rig.address(2)])
    eventually(lambda: rig.copies() == [2, 2])
    assert rig.client.gather(rig.client.map(read, made)) == [TOTAL] * 4


def spill(dask_worker):
    while dask_worker.data.fast:
        assert dask_worker.data.evict() >= 0


@pytest.mark.parametrize("wrapping", ["itself", "object"])
def test_dask_spills_it_and_that_frees_the_arena(rig, wrapping):
    wrap, unwrap = WRAPPINGS[wrapping]
    made = rig.on(0, lambda: wrap(make()))
    finish(made)
    rig.run(spill)
    eventually(lambda: rig.copies() == [0, 0])
    assert rig.on(1, lambda x: read(unwrap(x)), made).result() == TOTAL
    rig.client.run(spill, workers=[rig.address(0)])
    assert rig.everywhere(lambda x: read(unwrap(x)), made) == [TOTAL] * 4
    assert rig.copies() == [1, 1]


def test_a_value_that_finds_no_room_is_its_workers_own_until_there_is_some(with_plugin):
    rig = with_plugin(capacity="12MiB")

    def where(shared):
        array = shared.get()["w"]
        return int(array.sum()), in_arena(address(array))

    first = bd.broadcast(rig.client, MODEL)
    second = rig.on(0, make)
    assert rig.everywhere(where, second) == [(TOTAL, False)] * 4
    first.release()
    eventually(lambda: rig.everywhere(where, second) == [(TOTAL, True)] * 4)
    assert rig.copies() == [1, 1]


def test_with_a_data_dir_the_bridge_spills_to_a_folder_that_ends_with_it(with_plugin, tmp_path):
    rig = with_plugin(capacity="20MiB", data_dir=tmp_path)
    futures = [rig.on(0, make) for _ in range(5)]
    assert [rig.on(2, read, future).result() for future in futures] == [TOTAL] * 5
    assert len(list(tmp_path.iterdir())) == 2 and max(rig.copies()) < 2.5
    folders = [Path(f"{host.path}.holders") for host in rig.hosts]
    assert all(folder.exists() for folder in folders)
    futures.clear()
    with_plugin()
    eventually(lambda: not any(tmp_path.iterdir()) and not any(map(Path.exists, folders)))


def test_each_host_takes_its_reserve(with_plugin):
    hosts = with_plugin(reserve="64MiB").hosts
    assert [resident_bytes(host.worker_pid()) for host in hosts] == [64 * MiB] * 2


@pytest.mark.parametrize("options", [{}, {"capacity": "128MiB"}])
def test_values_outlast_another_registration_of_the_plugin(rig, with_plugin, options):
    made, hosts = rig.on(0, make), rig.hosts
    finish(made)
    with_plugin(**options)
    assert (rig.hosts == hosts) == (not options)
    assert rig.everywhere(read, made) == [TOTAL] * 4


def test_a_tasks_own_threads_and_a_coroutine_can_use_it(rig):
    def with_threads(shared):
        with ThreadPoolExecutor(2) as pool:
            return [*pool.map(read, [shared, pool.submit(make).result()])]

    async def as_a_coroutine(shared):
        return [read(shared), read(make())]

    made = rig.on(0, make)
    assert rig.on(2, with_threads, made).result() == [TOTAL] * 2
    assert rig.on(2, as_a_coroutine, made).result() == [TOTAL] * 2


def test_a_task_that_fails_does_not_keep_its_values(rig):
    def fail(shared):
        model, own = shared.get(), make()
        raise KeyError(len([model, own]))

    failed = rig.on(2, fail, rig.on(0, make))
    assert isinstance(failed.exception(), KeyError)
    rig.run(lambda: gc.collect())  # after which only a full collection would find its cycles


def test_a_forked_child_that_drops_it_leaves_the_parent_its_handle(rig):
    def fork():
        shared = make()
        ref_id = shared._held.ref_id
        with warnings.catch_warnings(action="ignore"):
            if not (pid := os.fork()):
                is_right = read(shared) == TOTAL
                del shared
                os._exit(not is_right)
        assert os.waitpid(pid, 0)[1] == 0
        return read(shared), shared._held.ref_id == ref_id

    assert rig.on(0, fork).result() == (TOTAL, True)


class Maker:
    def make(self):
        return make()


def test_an_actor_can_return_one_that_it_does_not_keep(rig):
    actor = rig.on(0, Maker, actor=True)
    assert rig.on(1, lambda own: read(own.make().result()), actor).result() == TOTAL


def test_a_value_counts_once_as_resident_whether_it_was_put_or_has_arrived(rig):
    def shared_mib():
        return psutil.Process().memory_info().shared / MiB

    def make_and_read():
        before = shared_mib()
        shared = bd.put(np.ones(64 * MiB, np.uint8))
        assert shared.get().all()
        return shared, shared_mib() - before

    before = rig.on(2, shared_mib).result()
    made = rig.on(0, make_and_read)
    after = rig.on(2, lambda result: (result[0].get().all(), shared_mib())[1], made).result()
    assert rig.on(0, lambda result: result[1], made).result() < 80 and after - before < 80


def test_a_tasks_original_goes_back_to_the_system(monkeypatch, stack):
    def private_mib():
        usage = psutil.Process().memory_info()
        return (usage.rss - usage.shared) / MiB

    def make_many():
        np.ones(16 * MiB, np.uint8)  # after which `malloc` keeps what is smaller
        arrays = [np.ones(MiB, np.uint8) for _ in range(128)]
        return bd.put(arrays), [np.ones(MiB // 8, np.uint8) for _ in range(16)], arrays[::16]

    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    with dask.config.set({"distributed.nanny.pre-spawn-environ": {}}):
        rig = Rig(stack, 1).register()
    finish(rig.on(0, make))
    before = rig.on(0, private_mib).result()
    finish(made := rig.on(0, make_many))
    eventually(lambda: rig.on(0, private_mib).result() < before + 50)
    made.release()


@pytest.mark.slow
def test_many_readers_in_one_process_neither_pause_it_nor_have_it_killed(stack):
    rig = Rig(stack, 1, memory_limit="1GiB").register()

    def read_many(shared):
        frames = [shared.get() for _ in range(12)]
        assert all(frame["a"].to_numpy().all() for frame in frames)
        time.sleep(1)  # for ten of the nanny's checks
        return psutil.Process().memory_info().rss > 1 << 30, get_worker().status.name, os.getpid()

    pid = rig.pid(0)
    made = rig.on(0, lambda: bd.put(pd.DataFrame({"a": np.ones(16 * MiB)})))
    assert rig.on(0, read_many, made).result() == (True, "running", pid)

    def hoard():
        kept = np.ones(1 << 30, np.uint8)
        eventually(lambda: not kept.any())

    greedy = rig.on(0, hoard)
    eventually(lambda: not psutil.pid_exists(pid))
    greedy.cancel()


@pytest.mark.slow
def test_a_job_that_is_larger_than_its_workers_limits_spills_and_has_none_killed(stack):
    def make_part(number):
        return {"number": number, "part": bd.put(np.full(5 * MiB, number))}

    def add(first, second):
        return int(first["part"].get().max() + second["part"].get().min())

    rig = Rig(stack, 2, memory_limit="800MiB").register(capacity="2GiB")
    pids = rig.run(os.getpid)
    parts = rig.client.map(make_part, range(40))
    finish(*parts)
    assert any(rig.run(lambda dask_worker: len(dask_worker.data.slow)))
    assert set(rig.client.gather(rig.client.map(add, parts, parts[::-1]))) == {39}
    assert rig.run(os.getpid) == pids


@pytest.mark.parametrize("protocol", ["tls", "inproc"])
def test_a_cluster_of_threads(stack, protocol):
    options = LOCAL | {"security": True} if protocol == "tls" else LOCAL | {"host": None}
    cluster = LocalCluster(n_workers=2, processes=False, protocol=protocol, **options)
    client = stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
    with pytest.raises(bridge.BadRequest, match="register_plugin"):
        bd.broadcast(client, 1)
    client.register_plugin(bd.BridgePlugin(capacity="256MiB"))
    for future in (bd.broadcast(client, MODEL), client.submit(make, workers=[0])):
        assert client.submit(read, future, workers=[1]).result() == TOTAL
    assert client.submit(bd.get_or_put, "one", lambda: 1).result() == 1
    stack.close()
    eventually(lambda: not members)


def test_the_scheduler_needs_no_bridge(tmp_path):
    (path := tmp_path / "plugin").write_bytes(cloudpickle.dumps(Coordinator()))
    done = python(f"""
        import pickle, sys
        sys.modules["bridge"] = None
        print(pickle.load(open({str(path)!r}, "rb")).name)
    """)
    assert done.stdout == "bridge-coordinator\n", done.stderr


def test_misuse():
    with pytest.raises(bridge.BadRequest, match="submit a task"):
        bd.get_or_put("model", dict)
    with pytest.raises(bridge.BadRequest, match="broadcast"):
        bd.put(1)
    for option in ("strict", "encrypt", "port", "lease_s"):
        with pytest.raises(bridge.BadRequest, match=f"and not '{option}'"):
            bd.BridgePlugin(**{option: 1})
