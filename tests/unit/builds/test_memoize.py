"""The decorator: what it goes on, what it takes, and what it gives back."""

import asyncio
import dataclasses
import inspect
import multiprocessing
import os
import pickle
import sqlite3
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena
from tests.support.processes import crash, kill_service, suspend


def token():
    """It shows which build a value came from."""
    return os.urandom(8)


@bridge.memoize
def square(number):
    """Squares it."""
    return number**2, os.getpid()


@pytest.fixture
def by_default(worker, monkeypatch):
    monkeypatch.setenv("BRIDGE_ENDPOINT", worker.endpoint)


# What it goes on


def test_it_looks_like_the_function():
    assert (square.__name__, square.__doc__) == ("square", "Squares it.")
    assert list(inspect.signature(square).parameters) == ["number"]
    assert square.__wrapped__(3)[0] == 9
    assert pickle.loads(pickle.dumps(square)) is square


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_one_process_of_a_pool_builds(by_default, method):
    with multiprocessing.get_context(method).Pool(3) as pool:
        results = pool.map(square, [7] * 12, chunksize=1)
    assert set(results) == {square(7)}
    assert results[0][1] != os.getpid()


def test_a_method_depends_on_the_attributes_that_it_names(once):
    class Images:
        def __init__(self, root, note):
            self.root = root
            self.note = note

        @once
        def read(self, index):
            return self.root, index, token()

    train = Images("train", "one").read(1)
    assert Images("test", "one").read(1)[0] == "test"
    assert Images("train", "two").read(1) == train
    assert Images("train", "one").read(2) != train


def test_class_methods_and_static_methods(once):
    class Base:
        size = 1

        @once
        @classmethod
        def outer(cls):
            return cls.size, token()

        @classmethod
        @once
        def inner(cls):
            return cls.size, token()

        @once
        @staticmethod
        def plain(number):
            return number, token()

    class Large(Base):
        size = 2

    for name in ("outer", "inner"):
        assert getattr(Base, name)() == getattr(Base(), name)()
        assert getattr(Large, name)()[0] == 2
    assert Base.plain(3) == Large().plain(3)


def test_tasks_that_await_one_call_share_a_build(once):
    @once
    async def fetch(page):
        await asyncio.sleep(0.05)
        return page, token()

    async def main():
        return await asyncio.gather(*(fetch(page % 2) for page in range(20)))

    assert inspect.iscoroutinefunction(fetch)
    assert len(set(asyncio.run(main()) + asyncio.run(main()))) == 2


def test_a_cancelled_builder_leaves_the_build_to_a_waiter(once):
    @once(ignore=["begun", "delay_s"])
    async def fetch(begun, delay_s):
        begun.set()
        await asyncio.sleep(delay_s)
        return delay_s

    async def main():
        begun = asyncio.Event()
        first = asyncio.create_task(fetch(begun, 600))
        await begun.wait()
        second = asyncio.create_task(fetch(begun, 0))
        first.cancel()
        return await second

    assert asyncio.run(main()) == 0


def test_recursion(once):
    @once
    def fibonacci(number):
        return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

    assert fibonacci(40) == 102334155
    assert fibonacci.stats().misses == 41


def test_closures_of_one_function_keep_their_own_results(once):
    def make(scale):
        return once(lambda number: (number * scale, token()))

    results = [make(scale)(2) for scale in range(50)]
    assert [own[0] for own in results] == list(range(0, 100, 2))
    assert [make(scale)(2) for scale in range(50)] == results


def test_cloudpickle_can_send_one_that_is_local(by_default):
    local = bridge.memoize(lambda: token())
    assert local() == pickle.loads(cloudpickle.dumps(local))()


@pytest.mark.parametrize(
    "options",
    [{"ttl_s": -1}, {"max_bytes": "lots"}, {"framework": "troch"}, {"ignore": [1]}, {"client": 5}],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(bridge.BadRequest, match=next(iter(options))):
        bridge.memoize(**options)


# Arguments


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


def different_arguments():
    return [
        *[(value,) for value in (1, 1.0, True, "1", b"1", 1j, None, 0.0, -0.0, Path("1"))],
        *[("ab", "c"), ("a", "bc"), (("a", "bc"),), (["a", "bc"],), ({"a", "bc"},), ()],
        *[({"a": 1, "b": 2},), ({"b": 2, "a": 1},), (OrderedDict(a=1, b=2),)],
        *[(np.zeros(4),), (np.zeros(4, "i8"),), (np.zeros((2, 2)),), (np.arange(4.0)[::-1],)],
        *[(torch.zeros(4),), (torch.zeros(4, dtype=torch.float64),), (np.float64(1),)],
        *[(pd.DataFrame({"a": [1]}),), (pd.DataFrame({"b": [1]}),), (pd.DataFrame({"a": [2]}),)],
        *[(pa.table({"a": [1]}),), (pa.table({"a": [2]}),), (Point(1),), (Point(0, 1),)],
        *[(len,), (max,), (Point,), (token,)],
    ]


def test_arguments_count_by_type_and_content(once):
    call = once(lambda *arguments: token())
    first = [call(*arguments) for arguments in different_arguments()]
    assert len(set(first)) == len(first)
    assert [call(*arguments) for arguments in different_arguments()] == first


def test_it_does_not_matter_how_an_argument_is_passed(once):
    @once
    def load(path, dtype="f2", *, device="cpu"):
        return token()

    same = {load("a"), load(path="a"), load("a", "f2"), load(device="cpu", dtype="f2", path="a")}
    assert len(same) == 1
    assert len(same | {load("a", "f4"), load("a", device="f4")}) == 3
    with pytest.raises(TypeError, match="missing 1 required"):
        load()


def test_a_large_argument_is_read_whole_every_time(once):
    total = once(lambda array: int(array.sum()))
    array = np.zeros(MiB, "i8")
    for count in range(1, 30):
        array[count * 7919] = 1
        assert total(array) == count


@pytest.mark.parametrize(
    "make", [threading.Lock, lambda: (n for n in "ab"), lambda: [sqlite3.connect(":memory:")]]
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_argument_that_cannot_be_digested_is_refused_by_name(once, make):
    def query(text, source):
        return token()

    with pytest.raises(bridge.UnsupportedType, match=r"`source`.*ignore=\['source'\]"):
        once(query)("a", make())
    ignoring = once(query, ignore=["source"])
    assert ignoring("a", make()) == ignoring("a", source=make())


# Results


class Table:
    def __init__(self):
        self.rows = np.ones(100_000)
        self.built = token()


RESULTS = {
    "a small array": (lambda: np.ones(3), lambda own: own),
    "an array": (lambda: np.ones(100_000), lambda own: own),
    "a tensor": (lambda: torch.ones(100_000), lambda own: own),
    "a tree": (lambda: {"a": [np.ones(100_000)]}, lambda own: own["a"][0]),
    "an object": (Table, lambda own: own.rows),
    "a frame": (lambda: pd.DataFrame({"a": np.ones(100_000)}), lambda own: own.iloc),
    "a module": (lambda: torch.nn.LayerNorm(100_000), lambda own: own.weight.data),
    "a list": (lambda: [1.0], lambda own: own),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_write_to_a_result_is_the_callers_own(once, name):
    build, part_of = RESULTS[name]
    load = once(lambda: build())
    for _ in range(3):
        earlier, result = load(), load()
        assert np.all(np.asarray(part_of(result)[0]) == 1)
        part_of(result)[0] = 5
        assert np.all(np.asarray(part_of(result)[0]) == 5)
        assert np.all(np.asarray(part_of(earlier)[0]) == 1)
    assert load.stats().misses == 1


def test_the_buffers_of_any_object_are_shared(once):
    load = once(lambda: Table())
    first, second = load(), load()
    assert type(second) is Table and first.built == second.built
    assert in_arena(address(first.rows)) and in_arena(address(second.rows))


def test_a_result_comes_in_the_framework_that_was_asked_for(once):
    assert type(once(lambda: {"x": np.ones(3)}, framework="torch")()["x"]) is torch.Tensor


@pytest.mark.parametrize("build", [threading.Lock, lambda: (n for n in "ab")])
def test_a_result_that_cannot_be_stored_says_what_to_do(once, build):
    with pytest.raises(bridge.UnsupportedType, match=r"cannot be stored.*Return only"):
        once(lambda: {"part": build()})()


def test_an_exception_is_not_stored(once):
    @once(ignore="fails")
    def load(fails):
        if fails:
            raise KeyError("its own")
        return 5

    with pytest.raises(KeyError, match="its own"):
        load(True)
    assert (load(False), load(True)) == (5, 5)


def test_decorating_lets_nothing_else_be_unpickled(once, attached, worker, stack):
    assert type(once(lambda: Table())()) is Table
    stack.enter_context(bridge.connect(worker.endpoint, pickle=True)).put(Table(), name="theirs")
    with pytest.raises(bridge.UnsupportedType, match="pickle"):
        attached.get("theirs")


def test_a_client_that_is_not_attached_neither_stores_a_pickle_nor_opens_one(once, worker, stack):
    def load():
        return Table()

    plain = stack.enter_context(bridge.connect(worker.endpoint, enabled=False))
    own = bridge.memoize(load, client=plain)()
    shared = once(load)()
    assert own.built != shared.built
    assert bridge.memoize(load, client=plain)().built != shared.built
    assert once(load)().built == shared.built


def test_an_entry_that_was_set_in_its_cache_is_never_taken_for_a_result(once, attached):
    load = once(lambda: "built")
    load()
    cache = attached.cache(load.stats().name)
    (key,) = cache
    cache[key] = "set"
    assert load() == "built"


def test_a_hit_makes_no_request(once, attached, worker, tmp_path):
    (path := tmp_path / "data").write_text("7")

    def read():
        return np.full(20_000, int(path.read_text()))

    calls = [
        once(read),
        lambda: attached.get_or_put("x", read),
        lambda cache=attached.cache("c"): cache.get_or_put(1, read),  # noqa: B008
    ]
    assert [call()[0] for call in calls * 2] == [7] * 6  # a client asks once where a name is
    stopped = suspend(worker.pid)
    try:
        assert all(call()[-1] == 7 for call in calls for _ in range(2000))
    finally:
        stopped.resume()


# Its results as a whole


def test_clear_and_stats(once):
    load = once(lambda number: token())
    first = [load(number) for number in (1, 2, 1, 1)]
    stats = load.stats()
    assert (stats.entries, stats.hits, stats.misses) == (2, 2, 2)
    load.clear()
    assert load.stats().entries == 0
    assert load(1) != first[0]


def test_ttl(once):
    load = once(lambda: time.time(), ttl_s=0.3)
    first = load()
    eventually(lambda: load() != first)
    assert load() - first >= 0.3


def test_max_bytes(once):
    load = once(lambda number, size=MiB // 2: np.full(size, number, "u1"), max_bytes="2MiB")
    assert [load(number)[0] for number in range(20)] == list(range(20))
    assert load.stats().used_bytes <= 2 * MiB
    with pytest.warns(RuntimeWarning, match="too large"):
        assert load(7, 3 * MiB)[-1] == 7


def test_results_outlast_a_crash_of_the_worker(once, worker):
    load = once(lambda: token())
    first = load()
    crash(worker)
    assert load() == first


def test_persisted_results_outlast_the_service(serve, short_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_ENDPOINT", endpoint := f"{short_dir}/b")
    load = bridge.memoize(lambda number: Table(), persist=True)
    worker = serve(endpoint, data_dir=tmp_path)
    first = load(1).built
    kill_service(worker)
    serve(endpoint, data_dir=tmp_path)
    assert load(1).built == first
    assert load.stats().entries == 1
    load.clear()
    assert load(1).built != first


def test_threads_share_a_build(once):
    load = once(lambda number: (time.sleep(0.02), token()))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load, [1, 2, 3] * 30))) == 3
