import functools
import multiprocessing
import pickle
import sqlite3
import threading

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed
from joblib.externals.loky import process_executor
from joblib.externals.loky.backend import reduction
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score

import bridge
from bridge.integrations.joblib import register
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena, is_empty
from tests.support.processes import Fatal, die

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def backend(worker):
    register(worker.endpoint)
    with joblib.parallel_config(backend="bridge", n_jobs=2):
        yield


def test_a_repeated_argument_is_copied_once_and_is_each_tasks_own(worker, attached, stack):
    array, events = np.ones(MiB), stack.enter_context(bridge.subscribe(worker.endpoint))

    def task(x, n):
        x += n
        return x[:-1], in_arena(address(x))

    results = Parallel()(delayed(task)(array, n) for n in range(4))
    for n, (result, came) in enumerate(results):
        assert came and in_arena(address(result)) and (result == 1 + n).all()
    del results, result
    eventually(lambda: is_empty(attached))
    attached.put(b"end", name="end")
    seen = iter(events.receive, None)
    copies = 0
    while (event := next(seen)).metadata.get("name") != "end":
        is_copy = event.name.endswith("export") and event.metadata["route"] == "staged"
        copies += is_copy and event.measurements["bytes"] == array.nbytes
    assert copies == 1 and array.sum() == MiB


def test_an_argument_that_changes_between_calls(attached):
    array, parallel = np.zeros(MiB), Parallel()
    for n in range(3):
        array[-1] = n
        assert parallel(delayed(np.sum)(array) for _ in range(2)) == [n, n]


def shifted(data):
    data[0] += 1
    return int(data[0])


@pytest.mark.parametrize("batch_size", [1, 3, "auto"])
def test_a_tasks_writes_are_its_own_however_tasks_are_batched(attached, batch_size):
    large, small, items = np.zeros(MiB // 8), np.zeros(1), [0]
    tasks = [
        *(delayed(shifted)(data) for data in (large, small, items)),
        delayed(shifted)(data=large),
        delayed(functools.partial(shifted, small))(),
        delayed(lambda: shifted(large))(),
    ]
    results = Parallel(batch_size=batch_size)(task for task in tasks for _ in range(20))
    assert results == [1] * 120
    eventually(lambda: is_empty(attached))


def test_each_task_of_a_batch_can_use_a_connection():
    ours, theirs = multiprocessing.Pipe()
    send = delayed(lambda pipe, n: pipe.send(n))
    # joblib makes smaller batches unless it can fill one for each process at once.
    Parallel(batch_size=3, pre_dispatch="all")(send(theirs, n=n) for n in range(6))
    assert sorted(ours.recv() for _ in range(6)) == list(range(6))


def outcomes(tasks, **options):
    """By this backend and by the default one."""

    def outcome(backend):
        try:
            return repr(Parallel(backend=backend, **options)(tasks))
        except Exception as error:
            return type(error)

    return outcome("bridge"), outcome("loky")


def test_it_pickles_as_loky_has_been_told_to(monkeypatch, stack):
    query = [delayed(lambda db: db.execute("select 7").fetchone())(sqlite3.connect(":memory:"))]
    assert outcomes(query) == (pickle.PicklingError,) * 2
    monkeypatch.setitem(
        reduction._dispatch_table, sqlite3.Connection, lambda _: (sqlite3.connect, (":memory:",))
    )
    assert outcomes(query) == ("[(7,)]",) * 2
    reduction.set_loky_pickler("pickle")
    stack.callback(reduction.set_loky_pickler)
    assert outcomes(query) == (pickle.PicklingError,) * 2
    assert outcomes([delayed(np.sum)(np.ones(MiB))]) == (repr([np.float64(MiB)]),) * 2


def test_tasks_that_ask_to_share_their_writes_do():
    tasks = [delayed(shifted)(np.zeros(MiB))] * 3
    assert outcomes(tasks, mmap_mode="r+", pre_dispatch=1) == ("[1, 2, 3]",) * 2


def test_it_falls_back_if_a_private_part_has_changed(monkeypatch):
    monkeypatch.delattr(process_executor, "_get_memory_usage")
    with pytest.warns(bridge.FallbackWarning, match="_get_memory_usage has changed"):
        assert Parallel()([delayed(type)(np.ones(MiB))]) == [np.memmap]


def test_scikit_learn():
    x = np.random.default_rng(0).random((20_000, 8))
    scores = [cross_val_score(Ridge(), x, x[:, 0] ** 2, cv=3, n_jobs=n) for n in (2, 1)]
    np.testing.assert_allclose(*scores)


def test_writes_to_a_mapped_file_reach_it(tmp_path):
    mapped = np.memmap(tmp_path / "out", "f8", "w+", shape=(2, MiB))
    Parallel()(delayed(np.ndarray.fill)(row, 3) for row in (mapped[0], np.asarray(mapped[1])))
    assert (mapped == 3).all()


@pytest.mark.parametrize(
    ("task", "error"),
    [
        (lambda x: x[MiB], IndexError),
        (die, RuntimeError),
        (lambda x, lock=threading.Lock(): 1, pickle.PicklingError),  # noqa: B008
    ],
)
def test_a_failure_is_reported_as_ever_and_leaves_nothing(attached, task, error):
    with pytest.raises(error):
        Parallel()(delayed(task)(np.full(MiB, n)) for n in range(6))
    eventually(lambda: is_empty(attached))


def test_nor_does_a_result_that_is_on_its_way(attached):
    with Parallel() as parallel:
        for _ in range(2):
            with pytest.raises(RuntimeError):
                parallel([delayed(lambda: (np.ones(MiB), Fatal()))()])
            eventually(lambda: is_empty(attached))
        assert in_arena(address(*parallel([delayed(np.ones)(MiB)])))


def test_nor_does_a_task_for_processes_that_have_died(attached):
    def tasks():
        yield delayed(die)()
        yield delayed(die)()
        eventually(lambda: parallel._backend._workers._flags.broken, 60)
        yield delayed(np.sum)(np.ones(MiB))

    with pytest.raises(RuntimeError):
        (parallel := Parallel(batch_size=1, pre_dispatch="all"))(tasks())
    eventually(lambda: is_empty(attached))


def test_the_end_of_one_call_costs_another_nothing(tmp_path):
    def when_told(x):
        eventually((tmp_path / "go").exists, 60)
        return x + 1

    # joblib lets calls overlap only if each has a backend of its own. They share its processes.
    start = functools.partial(Parallel, 2, backend="bridge", return_as="generator")
    first = start()([delayed(abs)(-1)])
    second = start()(delayed(when_told)(np.ones(MiB)) for _ in range(3))
    assert list(first) == [1]
    (tmp_path / "go").touch()
    assert [x.sum() for x in second] == [2 * MiB] * 3


@pytest.mark.parametrize("settings", [{"capacity": "1MiB"}, {"enabled": False}])
def test_it_goes_on_where_the_bridge_refuses(serve, settings):
    register(serve(**settings).endpoint)
    with joblib.parallel_config(backend="bridge"):
        results = Parallel(2, return_as="generator")(delayed(abs)(np.full(MiB, -n)) for n in (1, 2))
        assert [x.sum() for x in results] == [MiB, 2 * MiB]
