"""A call whose result, an array of 150 KiB, has been built already."""

import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import numpy as np

import bridge
from benchmarks.keeping.caches import each_us
from benchmarks.tables import markdown

Call = Callable[[int], Any]

_SHAPE = 160, 320, 3
_KEYS = 100
_TURNS = 15
_PEER = "`diskcache.memoize`"


def decode(index: int) -> Any:
    return np.full(_SHAPE, index, np.uint8)


def _calls(stack: ExitStack, folder: str) -> dict[str, Call]:
    worker = stack.enter_context(bridge.serve(capacity="1GiB"))
    client = stack.enter_context(bridge.connect(worker.endpoint))
    cache = client.cache("images")
    on_disk = stack.enter_context(import_module("diskcache").Cache(f"{folder}/diskcache"))
    memory = import_module("joblib").Memory(f"{folder}/joblib", verbose=0)

    def by_name(index: int) -> Any:
        return client.get_or_put(f"image/{index}", lambda: decode(index))

    def by_key(index: int) -> Any:
        return cache.get_or_put(index, lambda: decode(index))

    return {
        "`bridge.memoize`": bridge.memoize(client=client)(decode),
        "`Client.get_or_put`": by_name,
        "`Cache.get_or_put`": by_key,
        _PEER: on_disk.memoize()(decode),
        "`joblib.Memory`": memory.cache(decode),
    }


def table(scale: float) -> str:
    keys = [number % _KEYS for number in range(max(int(2000 * scale), _KEYS))]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        calls = _calls(stack, folder)
        for name, call in calls.items():
            if not all(np.array_equal(call(index), decode(index)) for index in range(_KEYS)):
                raise RuntimeError(f"{name} gave back another image")
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(_TURNS):  # in turns, so that all meet the same noise
            for name, call in calls.items():
                times[name].append(each_us(call, keys))
    medians = {name: statistics.median(own) for name, own in times.items()}
    rows = [
        [name, f"{own:,.1f} µs", f"{medians[_PEER] / own:.1f}"] for name, own in medians.items()
    ]
    return markdown(["Call", "A hit", "Times as fast as diskcache"], rows)
