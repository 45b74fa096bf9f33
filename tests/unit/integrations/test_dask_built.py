"""Dask's `get_or_put`, which follows the rule for built values."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

import bridge
from bridge.integrations import dask as bd
from bridge.integrations.dask.on_scheduler.spreading import BUILT_PREFIX
from tests.support.common import eventually
from tests.support.dask_cluster import MODEL, TOTAL, Rig
from tests.support.observe import address, in_arena


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        yield Rig(stack)


@pytest.fixture
def with_plugin(cluster):
    """Nothing may be left once the name is closed, in an arena or in the scheduler."""
    cluster.sent()
    yield cluster.register
    bd.close(cluster.client, "model")
    cluster.await_empty()
    state = cluster.client.run_on_scheduler(
        lambda dask_scheduler: dict(dask_scheduler.extensions["semaphores"].max_leases)
    )
    assert state == {}


@pytest.fixture
def rig(with_plugin):
    return with_plugin()


class Log:
    def __init__(self, path):
        self.path = path

    def add(self, mark):
        with open(self.path, "a") as file:
            file.write(str(mark))

    def read(self):
        return self.path.read_text() if self.path.exists() else ""


@pytest.fixture
def builds(tmp_path):
    return Log(tmp_path / "builds")


def use(builds, mark, **options):
    def build():
        builds.add(mark)
        return {**MODEL, "mark": mark}

    model = bd.get_or_put("model", build, **options)
    assert in_arena(address(model["w"])) and model["w"].sum() == TOTAL
    return model["mark"]


def test_it_is_built_once_and_kept_once_on_each_host_until_it_is_closed(rig, builds):
    assert rig.everywhere(use, builds, 1) == [1] * 4 and rig.sent() == 1
    rig.client.amm.run_once()
    assert rig.everywhere(use, builds, 1) == [1] * 4 and rig.sent() == 0
    assert builds.read() == "1" and rig.copies() == [1, 1]
    bd.close(rig.client, "model")
    assert rig.everywhere(use, builds, 1) == [1] * 4 and builds.read() == "11"


def test_a_program_that_runs_again_finds_it(rig, with_plugin, builds):
    assert rig.on(0, use, builds, 1).result() == 1
    assert with_plugin().everywhere(use, builds, 1) == [1] * 4 and builds.read() == "1"


def test_it_goes_with_the_plugin(rig, builds):
    assert rig.everywhere(use, builds, 1) == [1] * 4
    rig.client.unregister_worker_plugin(bd.BridgePlugin.name)
    eventually(lambda: not any(key.startswith(BUILT_PREFIX) for key in rig.client.who_has()))
    rig.register()


def test_other_values_have_a_version_each(rig, builds):
    assert [rig.everywhere(use, builds, mark) for mark in (1, 2, 1)] == [[1] * 4, [2] * 4, [1] * 4]
    assert builds.read() == "12"


def test_another_version_frees_the_last(rig, builds):
    assert rig.everywhere(partial(use, version=1), builds, 1) == [1] * 4
    assert rig.on(3, partial(use, version=2), builds, 1).result() == 1
    eventually(lambda: rig.copies() == [0, 1])
    assert builds.read() == "11"


def test_an_edit_of_a_notebooks_function_has_it_built_again(rig):
    def run(number):
        cell = f"""
def helper(): return {number}
def task(): return bd.get_or_put("model", lambda: (helper(), os.urandom(8)))
"""
        exec(cell, scope := {"__name__": "__main__", "bd": bd, "os": os})
        (result,) = set(rig.everywhere(scope["task"]))
        return result

    first, second = run(1), run(2)
    assert (first[0], second[0]) == (1, 2) and run(1) == first


def test_an_edit_of_its_file_has_it_built_again_and_frees_the_last(rig, builds, tmp_path):
    def task():
        def build():
            builds.add("x")
            return {**MODEL, "text": (tmp_path / "data" / "text").read_text()}

        return bd.get_or_put("model", build, ignore=["tmp_path"])["text"]

    (tmp_path / "data").mkdir()
    for text in ("old", "new"):
        (tmp_path / "data" / "text").write_text(text)
        assert rig.everywhere(task) == [text] * 4
    assert builds.read() == "xx"
    eventually(lambda: rig.copies() == [1, 1])


def test_hosts_whose_inputs_differ_each_build_their_own_and_keep_it(rig, builds):
    def task():
        def build():
            builds.add(os.environ["SITE"])
            return os.environ["SITE"]

        return bd.get_or_put("model", build)

    rig.run(lambda dask_worker: os.environ.update(SITE="ab"[dask_worker.name // 2]))
    assert rig.everywhere(task) == rig.everywhere(task) == [*"aabb"]
    assert sorted(builds.read()) == [*"ab"]


def test_a_build_may_use_a_shared_value_or_another_built_one(rig, builds):
    def task(shared):
        def build():
            builds.add("x")
            return int(shared.get()["w"].sum()) + bd.get_or_put("inner", lambda: 1)

        return bd.get_or_put("model", build)

    assert rig.everywhere(task, bd.broadcast(rig.client, MODEL)) == [TOTAL + 1] * 4
    assert rig.everywhere(task, bd.broadcast(rig.client, {"w": np.ones(1)})) == [2] * 4
    assert builds.read() == "xx"
    bd.close(rig.client, "inner")


def test_the_file_that_dask_spilled_an_inner_value_to_is_no_input_of_the_outer(rig, builds):
    def inner():
        return bd.get_or_put("inner", lambda: 1)

    def outer():
        def build():
            builds.add("x")
            return inner() + 1

        return bd.get_or_put("model", build)

    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    assert rig.on(0, inner).result() == 1
    rig.run(spill)
    assert [rig.on(name, outer).result() for name in (0, 0, 3)] == [2] * 3
    assert builds.read() == "x"
    bd.close(rig.client, "inner")


def test_ttl_s_ends_its_reuse(rig, builds):
    for _ in range(2):
        assert rig.on(0, partial(use, ttl_s=0.05), builds, 1).result() == 1
        time.sleep(0.05)
    assert builds.read() == "11"
    eventually(lambda: rig.copies() == [1, 0])


def test_a_value_that_nobody_uses_goes(with_plugin, builds):
    rig = with_plugin(unused_ttl_s=0.5)
    assert rig.on(0, use, builds, 1).result() == 1
    rig.await_empty()


def test_a_version_that_finds_no_room_takes_that_of_the_others(with_plugin):
    def task(mark):
        model = bd.get_or_put("model", lambda: {**MODEL, "mark": mark})
        return model["mark"], in_arena(address(model["w"]))

    rig = with_plugin(capacity="12MiB")
    assert rig.on(0, task, 1).result() == (1, True)
    assert rig.on(0, task, 2).result()[0] == 2
    eventually(lambda: rig.on(0, task, 2).result() == (2, True))


def test_reuse_can_be_switched_off(rig, builds):
    def task():
        os.environ["BRIDGE_REUSE"] = "0"
        try:
            return use(builds, 1), use(builds, 1)
        finally:
            del os.environ["BRIDGE_REUSE"]

    assert rig.on(0, task).result() == (1, 1) and builds.read() == "11"
    rig.await_empty()


def test_a_wait_has_its_limit_and_a_failed_build_passes_the_turn_on(rig, builds, tmp_path):
    def task(timeout_s=60):
        def build():
            builds.add("x")
            if builds.read() == "x":
                eventually((tmp_path / "fail").exists)
                raise KeyError("the first")
            return 1

        return bd.get_or_put("model", build, ignore=[tmp_path], timeout_s=timeout_s)

    first = rig.on(0, task)
    eventually(builds.read)
    second = rig.on(3, task)
    with pytest.raises(TimeoutError, match="for another task to build 'model'"):
        rig.on(2, task, 0).result()
    (tmp_path / "fail").touch()
    assert isinstance(first.exception(), KeyError) and second.result() == 1


def test_a_tasks_threads_can_call_it_and_a_coroutine_cannot(rig, builds):
    def with_threads():
        with ThreadPoolExecutor(3) as pool:
            return [*pool.map(partial(use, builds), [1] * 3)]

    async def as_a_coroutine():
        return use(builds, 1)

    assert rig.everywhere(with_threads) == [[1] * 3] * 4 and builds.read() == "1"
    with pytest.raises(bridge.BadRequest, match="not a coroutine"):
        rig.on(0, as_a_coroutine).result()
