import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bridge
from bridge.integrations import multiprocessing as bmp
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena, is_empty

ARRAY = np.arange(MiB, dtype="f4").reshape(1024, 1024)


@pytest.fixture
def enabled(worker, attached):
    bmp.enable(worker.endpoint)
    yield
    bmp.disable()


@pytest.fixture
def queue():
    queue = multiprocessing.SimpleQueue()
    yield queue
    queue.close()


def double(x):
    x *= 2
    return x + 0, in_arena(address(x))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_pools_and_executors_both_ways(enabled, attached, method):
    context = multiprocessing.get_context(method)
    with context.Pool(1, maxtasksperchild=2) as pool, ProcessPoolExecutor(1, context) as executor:
        results = [*pool.map(double, [ARRAY] * 3, 1), executor.submit(double, ARRAY).result()]
        assert all(came and in_arena(address(x)) and (x == 2 * ARRAY).all() for x, came in results)
    del results
    eventually(lambda: is_empty(attached))


def used_by(endpoint, x):
    x[0] += 1
    with bridge.connect(endpoint) as client:
        return client.stats().used_bytes, x[0], x[-1]


@pytest.mark.slow
def test_an_argument_of_many_tasks_is_copied_once_unless_it_changes(enabled, worker):
    array = np.zeros(1 << 20)
    with multiprocessing.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
        results = pool.starmap(used_by, [(worker.endpoint, array)] * 6, 1)
        assert set(results) == {(array.nbytes, 1, 0)}
        for n in range(3):
            array[-1] = n
            assert executor.submit(used_by, worker.endpoint, array).result()[1:] == (1, n)
        received = executor.submit(np.negative, array).result()
        assert executor.submit(np.sum, received).result() == -2 and received.flags.writeable


def test_what_a_process_sent_outlives_it(serve):
    bmp.enable((worker := serve(orphan_ttl_s=0)).endpoint)
    try:
        queue = multiprocessing.Queue()
        (child := multiprocessing.Process(target=queue.put, args=[ARRAY])).start()
        child.join()
        client = bridge.connect(worker.endpoint)
        eventually(lambda: client.stats().clients == 2)
        is_same = (queue.get() == ARRAY).all()
        assert is_same and is_empty(client)
    finally:
        bmp.disable()


def test_what_nobody_received_ends_with_the_program(worker, attached, peer):
    (program := peer(worker))("""
        import multiprocessing, bridge.integrations.multiprocessing as bmp
        bmp.enable(client.endpoint)
        queue = multiprocessing.Queue()
        child = multiprocessing.Process(target=queue.put, args=[np.ones(1 << 20)])
        child.start(); child.join()
    """)
    assert attached.stats().handles == 1
    program.kill()
    eventually(lambda: is_empty(attached))


def test_values_arrive_as_they_would_by_pickle(enabled, attached, queue):
    own = attached.empty(MiB, "u1")
    own[:] = 1
    structured = np.zeros(MiB // 8, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    arrays = [ARRAY.T, ARRAY[::-2], own, structured, np.array([{}]), np.ma.masked_equal([1, 2], 1)]
    table = pa.table({"a": ARRAY.ravel()}, metadata={"k": "v"})
    queue.put((arrays, ARRAY, ARRAY, table, table.to_batches()[0], pd.DataFrame(ARRAY)))
    found, first, second, whole, batch, frame = queue.get()
    for ours, theirs in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert type(ours) is type(theirs) and ours.flags.writeable
    found[2] += 1
    assert own.max() == 1 and found[0].flags.f_contiguous and first is second
    assert whole.equals(table, True) and batch.equals(table.to_batches()[0], True)
    assert in_arena(whole["a"].chunk(0).buffers()[1].address) and in_arena(address(frame.values))


def test_a_pickle_that_fails_leaves_nothing(enabled, attached, queue):
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        queue.put([ARRAY, lambda: None])
    assert attached.stats().handles == 0


def test_a_sender_is_still_held_back(enabled, attached, monkeypatch):
    monkeypatch.setattr("bridge.integrations._unread.MOST_BYTES", 3 * ARRAY.nbytes)
    queue = multiprocessing.Queue()
    for n in range(6):
        queue.put(ARRAY + n)
    eventually(lambda: len(queue._buffer) == 2)  # the fourth is being written to the pipe
    assert attached.stats().handles <= 3
    assert [queue.get()[0, 0] for _ in range(6)] == list(range(6))


def test_it_pickles_once_the_worker_has_gone_or_it_is_disabled(enabled, worker):
    queue = multiprocessing.Queue()
    worker.stop()
    for _ in range(2):
        queue.put(ARRAY)
        assert not in_arena(address(x := queue.get())) and (x == ARRAY).all()
        bmp.disable()


def test_a_two_way_connection_is_left_alone(enabled, attached):
    bmp.enable(attached.endpoint, least_bytes=1)
    ours, theirs = multiprocessing.Pipe()
    ours.send(np.ones(3))
    assert attached.stats().handles == 0 and theirs.recv().sum() == 3


def test_a_worker_that_cannot_share_is_refused(serve):
    with pytest.raises(bridge.ZeroCopyUnavailable, match="switched off"):
        bmp.enable(serve(enabled=False).endpoint)


def produce(queue, endpoint):
    bmp.enable(endpoint)
    queue.put(ARRAY)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("parent_too", [True, False])
def test_a_child_that_enables_it_itself_loses_nothing(worker, attached, stack, parent_too, method):
    if parent_too:
        bmp.enable(worker.endpoint), stack.callback(bmp.disable)
    context = multiprocessing.get_context(method)
    child = context.Process(target=produce, args=(queue := context.Queue(), worker.endpoint))
    child.start()
    eventually(lambda: not queue.empty(), 60)
    if parent_too:
        child.join()
    assert attached.stats().handles == parent_too  # or else it is pickled, and the child waits
    assert (queue.get() == ARRAY).all()
    child.join()


def use_a_pool(endpoint):
    bmp.enable(endpoint)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        x, came = pool.apply(double, [ARRAY])
    assert came and in_arena(address(x))


def test_and_gains_on_pipes_of_its_own(worker):
    (child := multiprocessing.Process(target=use_a_pool, args=[worker.endpoint])).start()
    child.join()
    assert child.exitcode == 0


def binned():
    values = np.arange(100_000.0)
    return pa.Table.from_pandas(pd.DataFrame({"v": values, "bin": pd.cut(values, 4)}))


def test_a_pool_returns_a_table_with_intervals(enabled):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(binned).get(60).equals(binned(), check_metadata=True)


def wait_with(_):
    time.sleep(60)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_terminated_pool_leaves_nothing_behind(enabled, attached, method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(double, [ARRAY])[1]
        pool.map_async(wait_with, [ARRAY + n for n in range(20)], chunksize=1)
        eventually(lambda: attached.stats().handles >= 19)
    eventually(lambda: attached.stats().handles == 0)
