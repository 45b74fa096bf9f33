"""Frames, models and records beside Ray and pickle: `python -m benchmarks.values SYSTEM SECONDS`.

It prints one system's figures as a JSON object. Ray's must be run through `benchmarks.isolated`.
"""

import json
import multiprocessing
import pickle
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import bridge
from benchmarks.measure import repeat, warm
from benchmarks.systems import Ray

READERS = 8


def _frame(scale: float) -> Any:
    values = np.random.default_rng(0).random((10, int(1_000_000 * scale)))
    return import_module("pandas").DataFrame(values.T, columns=list("abcdefghij"))


def _sparse(scale: float) -> Any:
    rows = int(200_000 * scale)
    columns, starts = np.tile(np.arange(0, 3000, 100), rows), np.arange(rows + 1) * 30
    return import_module("scipy.sparse").csr_matrix((np.ones(30 * rows), columns, starts))


def _dataset(scale: float) -> Any:
    values = np.ones((int(1000 * scale), 100, 100))
    return import_module("xarray").Dataset({"heat": (("t", "x", "y"), values)})


def _neighbours(scale: float) -> Any:
    points = np.random.default_rng(0).random((int(150_000 * scale), 64))
    model = import_module("sklearn.neighbors").KNeighborsClassifier()
    return model.fit(points, points[:, 0] > 0.5)


# How to make each value, and how to read all of it
VALUES: dict[str, tuple[Callable[[float], Any], Callable[[Any], object]]] = {
    "a numeric DataFrame": (_frame, lambda x: [x[name].to_numpy().sum() for name in x]),
    "a sparse matrix": (_sparse, lambda x: (x.data.sum(), x.indices.max(), x.indptr.max())),
    "an xarray Dataset": (_dataset, lambda x: x.heat.values.sum()),
    "a nearest-neighbours model": (_neighbours, lambda x: x._fit_X.sum()),
}


def _private_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def _times(put: Any, get: Any, close: Any, budget_s: float) -> dict[str, list[float]]:
    figures = {}
    for name, (make, _) in VALUES.items():
        ref = put(value := make(min(budget_s, 1)))
        puts = repeat(lambda: close(put(value)), budget_s)
        figures[name] = [warm(puts), warm(repeat(lambda: get(ref), budget_s / 2))]  # noqa: B023
        close(ref)
    return figures


def _measure(system: str, budget_s: float) -> dict[str, list[float]]:
    if system == "Ray":
        with tempfile.TemporaryDirectory(dir="/tmp") as directory, Ray.service(directory):
            ray = import_module("ray")
            return _times(ray.put, ray.get, lambda _: None, budget_s)
    with bridge.serve(capacity="2GiB") as own, bridge.connect(own.endpoint, pickle=True) as client:
        return _times(client.put, client.get, client.close, budget_s)


def times(python: list[str], system: str, budget_s: float) -> dict[str, list[float]]:
    """The microseconds of `put` and of `get`, for each value."""
    command = [*python, "-W", "ignore", "-m", "benchmarks.values", system, str(budget_s)]
    found: dict[str, list[float]] = json.loads(subprocess.check_output(command).splitlines()[-1])
    return found


def _read_value(endpoint: str, name: str, small: str, large: str) -> int:
    """The small value takes the cost of loading the libraries."""
    client, read = bridge.connect(endpoint, pickle=True), VALUES[name][1]
    read(client.get(small))
    before = _private_bytes()
    value = client.get(large)
    read(value)
    return max(_private_bytes() - before, 0)


def _in_readers(function: Any, *arguments: Any, readers: int) -> list[int]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.values", "sklearn.neighbors", "xarray"])
    with context.Pool(2, maxtasksperchild=1) as pool:
        return pool.starmap(function, [arguments] * readers, 1)


def memory(scale: float, readers: int) -> Iterator[tuple[str, int, float, int]]:
    """Each value's size, its copies in the arena and all readers, and the most in one reader."""
    with bridge.serve(capacity="2GiB") as own, bridge.connect(own.endpoint, pickle=True) as client:
        for name, (make, _) in VALUES.items():
            small, before = client.put(make(0.005)), client.stats().used_bytes
            large = client.put(value := make(scale))
            size, used = len(pickle.dumps(value, 5)), client.stats().used_bytes - before
            ids = small.ref, large.ref
            private = _in_readers(_read_value, own.endpoint, name, *ids, readers=readers)
            yield name, size, (used + sum(private)) / size, max(private)


def _annotation(n: int) -> dict[str, Any]:
    box = [n * 0.5, 20.0, 130.5, 240.25]
    return {"id": n, "file": f"train/{n:012}.jpg", "category": n % 80, "box": box, "crowd": False}


def _read_records(pickled: bytes, small: bytes) -> int:
    list(pickle.loads(small))
    before = _private_bytes()
    rows = pickle.loads(pickled)
    if sum(row["id"] == n for n, row in enumerate(rows)) != len(rows):
        raise RuntimeError("a reader got the wrong records")
    return _private_bytes() - before


def records(count: int, readers: int) -> tuple[float, float, int]:
    """The microseconds of one item and of `pickle.loads` of it, and the most private memory."""
    with bridge.serve(capacity="2GiB") as own, bridge.connect(own.endpoint) as client:
        rows, small = (
            client.get(client.put(bridge.Records(map(_annotation, range(n))))) for n in (count, 1)
        )
        private = _in_readers(_read_records, *map(pickle.dumps, (rows, small)), readers=readers)
        pickles = [pickle.dumps(row, 5) for row in rows]
        chosen = random.Random(0).choices(range(count), k=min(count, 100_000))

        def ours() -> None:
            for n in chosen:
                rows[n]

        def theirs() -> None:
            for n in chosen:
                pickle.loads(pickles[n])

        ours_us, theirs_us = (warm(repeat(step, 0)) / len(chosen) for step in (ours, theirs))
        return ours_us, theirs_us, max(private)


def joblib_tasks(budget_s: float) -> list[float]:
    """The microseconds of a task that takes and returns 64 MiB, by each backend."""
    joblib, figures = import_module("joblib"), []
    arrays = [np.full(int(min(budget_s, 1) * (8 << 20)), float(n)) for n in range(8)]
    with bridge.serve(capacity="4GiB") as own:
        import_module("bridge.integrations.joblib").register(own.endpoint)
        for backend in ("bridge", "loky"):
            seconds = []
            for _ in range(3):
                started = time.perf_counter()
                joblib.Parallel(2, backend=backend)(map(joblib.delayed(np.negative), arrays))
                seconds.append(time.perf_counter() - started)
            figures.append(1e6 * min(seconds) / len(arrays))
    return figures


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], float(sys.argv[2]))))
