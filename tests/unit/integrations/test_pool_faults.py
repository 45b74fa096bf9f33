"""Under the switch for `multiprocessing`, nothing hangs, is dropped or piles up."""

import multiprocessing
import multiprocessing.pool
import multiprocessing.queues
import threading
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import numpy as np
import pytest

import bridge
from bridge.integrations import multiprocessing as bmp
from bridge.integrations._unread import unread
from tests.support.common import eventually
from tests.support.observe import address, in_arena, is_empty
from tests.support.processes import Fatal

FORK = multiprocessing.get_context("fork")
ARRAY = np.ones(1 << 16)
go = FORK.Event()
resume = threading.Event()


@pytest.fixture
def enabled(worker, attached):
    go.clear()
    resume.clear()
    bmp.enable(worker.endpoint)
    yield
    bmp.disable()


@pytest.fixture(params=["pool", "executor"])
def start_pool(request, stack):
    """It gives a function that submits a task, which gives one that waits for the result."""

    def start():
        if request.param == "pool":
            pool = stack.enter_context(FORK.Pool(1))
            submit = lambda function, *args: pool.apply_async(function, args).get  # noqa: E731
        else:
            pool = stack.enter_context(ProcessPoolExecutor(1, FORK))
            submit = lambda function, *args: pool.submit(function, *args).result  # noqa: E731
        stack.callback(go.set)
        stack.callback(resume.set)
        return submit

    return start


def busy():
    go.wait()


def hold_up():
    resume.wait()


class Slow:
    """It holds up the thread that receives results."""

    def __reduce__(self):
        return hold_up, ()


def slow_result():
    return Slow(), ARRAY


def test_a_lost_argument_raises_in_the_caller(enabled, start_pool, worker, attached):
    submit = start_pool()
    submit(busy)
    result = submit(np.sum, ARRAY)
    eventually(lambda: attached.stats().handles)
    worker.stop()
    go.set()
    with pytest.raises(bridge.BridgeError):
        result(60)
    assert submit(np.sum, ARRAY)(60) == len(ARRAY)


def test_so_does_a_lost_result(enabled, start_pool, worker, attached):
    submit = start_pool()
    result = submit(slow_result)
    eventually(lambda: attached.stats().handles)
    worker.stop()
    resume.set()
    with pytest.raises(bridge.BridgeError):
        result(60)
    assert submit(abs, -1)(60) == 1


def fatal_result():
    go.wait()
    return ARRAY, Fatal()


def test_a_broken_executor_leaves_no_task_or_result_behind(enabled, attached):
    with ProcessPoolExecutor(1, FORK) as executor:
        futures = [executor.submit(fatal_result), executor.submit(np.sum, ARRAY)]
        eventually(lambda: attached.stats().handles)
        go.set()
        assert all(isinstance(future.exception(60), BrokenExecutor) for future in futures)
    eventually(lambda: is_empty(attached))


def test_an_executor_that_is_not_waited_for_loses_nothing(enabled, attached):
    executor = ProcessPoolExecutor(1, FORK)
    futures = [executor.submit(busy), executor.submit(np.negative, ARRAY)]
    eventually(lambda: attached.stats().handles)
    executor.shutdown(wait=False)
    del executor
    go.set()
    assert futures[1].result(60).sum() == -len(ARRAY)


@pytest.mark.parametrize("kind", ["records", "cache"])
def test_so_does_a_lost_reference_with_the_switch_off(worker, attached, kind):
    go.clear()
    value = (
        attached.cache("c") if kind == "cache" else attached.get(attached.put(bridge.Records([1])))
    )
    with FORK.Pool(1) as pool:
        assert pool.apply(len, [value]) == len(value)
        pool.apply_async(busy)
        result = pool.apply_async(len, [value])
        pool.apply_async(abs, [Flag(has_been_sent := threading.Event())])
        has_been_sent.wait()
        worker.stop()
        go.set()
        with pytest.raises(bridge.BridgeError):
            result.get(60)


class Flag:
    def __init__(self, event):
        self.event = event

    def __reduce__(self):
        self.event.set()
        return int, ()


def test_a_lost_item_of_a_queue_raises_though_it_looks_like_a_task(enabled, worker):
    queue = FORK.SimpleQueue()
    queue.put((0, 0, abs, (ARRAY,), {}))
    worker.stop()
    with pytest.raises(bridge.BridgeError):
        queue.get()


def test_no_warning_filter_drops_an_item(serve, stack):
    bmp.enable(serve(capacity="300KiB").endpoint)
    stack.callback(bmp.disable)
    with warnings.catch_warnings():
        warnings.simplefilter("error", bridge.FallbackWarning)
        queue = FORK.Queue()
        queue.put(ARRAY)
        assert queue.get(timeout=60).sum() == len(ARRAY)
        with FORK.Pool(1) as pool:
            assert pool.apply(np.negative, [ARRAY]).sum() == -len(ARRAY)


@pytest.mark.parametrize("is_repeated", [True, False])
def test_finished_tasks_are_forgotten(enabled, attached, is_repeated):
    with FORK.Pool(1) as pool:
        for n in range(400):
            assert pool.apply(len, [ARRAY if is_repeated else ARRAY + n]) == len(ARRAY)
    assert len(unread) <= 100
    eventually(lambda: attached.stats().handles == 0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(multiprocessing.queues, "_ForkingPickler"), (multiprocessing.pool.Pool, "_setup_queues")],
)
def test_a_private_part_that_has_gone_leaves_the_switch_off(worker, attached, owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.warns(bridge.FallbackWarning, match=f"{name} has changed"):
            bmp.enable(worker.endpoint)
    queue = FORK.Queue()
    queue.put(ARRAY)
    assert not in_arena(address(queue.get(timeout=60)))


def test_so_does_one_with_other_parameters(worker, monkeypatch):
    usual = multiprocessing.queues.Queue._feed
    changed = staticmethod(lambda queue, *others: usual(queue, *others))
    monkeypatch.setattr(multiprocessing.queues.Queue, "_feed", changed)
    with pytest.warns(bridge.FallbackWarning, match="_feed has changed"):
        bmp.enable(worker.endpoint)
    queue = FORK.Queue()
    queue.put(ARRAY)
    assert not in_arena(address(queue.get(timeout=60)))
