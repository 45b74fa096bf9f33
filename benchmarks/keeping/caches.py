"""A hit on a decoded image of 150 KiB, beside the caches that people use for that."""

import pickle
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

import bridge
from benchmarks import redis_server
from benchmarks.tables import markdown

Ends = tuple[Callable[[int, Any], object], Callable[[int], Any]]  # to set, and to get


def _bridge(stack: ExitStack, _folder: str) -> Ends:
    worker = stack.enter_context(bridge.serve(capacity="1GiB"))
    cache = stack.enter_context(bridge.connect(worker.endpoint)).cache("images")
    return cache.__setitem__, cache.__getitem__


def _lmdb(stack: ExitStack, folder: str) -> Ends:
    store = import_module("lmdb").open(f"{folder}/lmdb", map_size=4 << 30, sync=False)
    stack.callback(store.close)

    def put(key: int, value: Any) -> None:
        with store.begin(write=True) as transaction:
            transaction.put(b"%d" % key, pickle.dumps(value, 5))

    def get(key: int) -> Any:
        with store.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(b"%d" % key))

    return put, get


def _diskcache(stack: ExitStack, folder: str) -> Ends:
    cache = stack.enter_context(import_module("diskcache").Cache(f"{folder}/diskcache"))
    return cache.__setitem__, cache.__getitem__


def _redis(stack: ExitStack, folder: str) -> Ends:
    store = import_module("redis").Redis(unix_socket_path=redis_server.start(stack, folder))
    return (
        lambda key, value: store.set(key, pickle.dumps(value, 5)),
        lambda key: pickle.loads(store.get(key)),
    )


def each_us(step: Callable[[int], object], keys: list[int]) -> float:
    started = time.perf_counter()
    for key in keys:
        step(key)
    return 1e6 * (time.perf_counter() - started) / len(keys)


def table(scale: float) -> str:
    systems = {"Bridge": _bridge, "LMDB with pickle": _lmdb, "diskcache": _diskcache}
    if redis_server.is_installed():
        systems["Redis with pickle"] = _redis
    keys, rng = list(range(int(2000 * scale))), random.Random(0)
    image = np.random.default_rng(0).integers(255, size=(160, 320, 3), dtype=np.uint8)
    times: dict[str, list[list[float]]] = {name: [] for name in systems}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        ends = {name: open_it(stack, folder) for name, open_it in systems.items()}
        for _ in range(9):  # in turns, so that all meet the same noise
            for name, (put, get) in ends.items():
                steps = (
                    lambda key: put(key, image),  # noqa: B023
                    get,
                    lambda key: get(key).max(),  # noqa: B023
                )
                setting, *hits = (each_us(step, rng.sample(keys, len(keys))) for step in steps)
                times[name].append([*hits, setting])
                if not np.array_equal(get(keys[-1]), image):
                    raise RuntimeError(f"{name} gave back another image")
    medians = {
        name: [*map(statistics.median, zip(*own, strict=True))] for name, own in times.items()
    }
    rows = [
        [
            name,
            f"{own[0]:,.1f}",
            f"{own[0] / medians['Bridge'][0]:.1f}",
            *(f"{t:,.1f}" for t in own[1:]),
        ]
        for name, own in medians.items()
    ]
    return markdown(["Cache", "A hit", "Times Bridge's", "A hit, read whole", "Setting"], rows)
