"""A working set of three times the memory, and a start with many persisted names.

`python -m benchmarks.keeping.disk SYSTEM SCALE` prints one system's figures for the first of those.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import bridge
from benchmarks import isolated
from benchmarks.systems import Ray
from benchmarks.tables import markdown

_CAPACITY, _VALUES = 512 << 20, 96


def _work(put: Callable[[int, Any], Any], get: Callable[[Any], Any], scale: float) -> list[float]:
    """The seconds to write every value, and to read and check every byte twice over."""
    words = np.random.default_rng(0).integers(
        1 << 62, size=int(3 * _CAPACITY * scale) // _VALUES // 8
    )
    expected, refs, seconds = [], [], 0.0
    # On a virtual machine, memory that has lain free for a while is many times slower to touch.
    np.ones(int(6 * _CAPACITY * scale), np.uint8)
    for number in range(_VALUES):
        words += 1
        expected.append(int(words.sum()))
        seconds -= time.perf_counter()
        refs.append(put(number, words))
        seconds += time.perf_counter()
    started = time.perf_counter()
    if [int(get(ref).sum()) for ref in refs * 2] != expected * 2:
        raise RuntimeError("a value came back changed")
    return [seconds, time.perf_counter() - started]


@contextmanager
def _peak_memory(pid: int) -> Iterator[list[int]]:
    """Of the arena, the table, and all that the worker and its supervisor keep beside them."""
    worker, peak, done = psutil.Process(pid), [0], threading.Event()
    links = {path.resolve().name: path for path in Path(f"/proc/{pid}/fd").iterdir()}
    shared = [path for name, path in links.items() if name.startswith("memfd:bridge-")]

    def sample() -> None:
        while not done.wait(0.02):
            own = sum(
                m.rss - m.shared for m in (worker.memory_info(), worker.parent().memory_info())
            )
            peak[0] = max(peak[0], own + sum(path.stat().st_blocks * 512 for path in shared))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def _measure(system: str, scale: float, folder: str) -> list[float]:
    capacity = int(_CAPACITY * scale)
    if system == "Ray":
        with Ray.service(folder, max(capacity, 80 << 20)):
            ray = import_module("ray")
            return _work(lambda _, value: ray.put(value), ray.get, scale)
    if system != "Bridge":

        def save(number: int, value: Any) -> str:
            np.save(path := f"{folder}/{number}.npy", value)
            return path

        return _work(save, np.load, scale)
    with (
        bridge.serve(capacity=capacity, data_dir=folder) as worker,
        bridge.connect(worker.endpoint) as client,
        _peak_memory(worker.pid) as peak,
    ):
        return [*_work(lambda _, value: client.put(value), client.get, scale), peak[0] - capacity]


def spilling_table(scale: float) -> str:
    pythons = {"Bridge": [sys.executable], "`np.save` and `np.load`": [sys.executable]}
    if find_spec("ray") and (prefix := isolated.prefix()):
        pythons["Ray"] = [*prefix, sys.executable]
    runs: dict[str, list[list[float]]] = {name: [] for name in pythons}
    for _ in range(5 if scale >= 1 else 1):
        for name, python in pythons.items():
            command = [*python, "-W", "ignore", "-m", __name__, name, str(scale)]
            runs[name].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    found = {name: [*map(statistics.median, zip(*own, strict=True))] for name, own in runs.items()}
    beyond = f"{max(run[2] for run in runs['Bridge']) / (1 << 20):.0f} MiB"
    rows = [
        [
            name,
            *(f"{seconds:.2f} s" for seconds in own[:2]),
            f"{sum(own[:2]) / sum(found['Bridge'][:2]):.2f}",
            beyond * (name == "Bridge"),
        ]
        for name, own in found.items()
    ]
    headings = [
        "System",
        "Writing",
        "Reading twice",
        "Times Bridge's",
        "Memory beyond the capacity",
    ]
    return markdown(headings, rows)


def _start_s(folder: str, name: str | None) -> float:
    started = time.perf_counter()
    with bridge.serve(data_dir=folder) as worker, bridge.connect(worker.endpoint) as client:
        client.get(name) if name else client.stats()
        return time.perf_counter() - started


def _synced_write_s(path: str, data: bytes) -> float:
    started = time.perf_counter()
    with open(path, "xb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
    return time.perf_counter() - started


def persistence_table(scale: float) -> str:
    count, value, puts, writes = int(10_000 * scale), np.ones(512), [], []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with bridge.serve(data_dir=f"{folder}/full") as own, bridge.connect(own.endpoint) as client:
            for number in range(count):
                started = time.perf_counter()
                client.put(value, name=str(number), persist=True)
                puts.append(time.perf_counter() - started)
                if number % 10 == 0:
                    writes.append(_synced_write_s(f"{folder}/{number}", value.tobytes()))
        starts = [
            (_start_s(f"{folder}/full", str(count - 1)), _start_s(f"{folder}/empty", None))
            for _ in range(5 if scale >= 1 else 1)
        ]
    full, empty = map(statistics.median, zip(*starts, strict=True))
    put_ms, write_ms = (1000 * statistics.median(times) for times in (puts, writes))
    rows = [
        [
            f"From `serve` to a `get`, with {count:,} persisted names",
            f"{full:.2f} s",
            f"{empty:.2f} s with none",
        ],
        [
            "A `put` of 4 KiB with `persist`",
            f"{put_ms:.2f} ms",
            f"{write_ms:.2f} ms to write and sync a file",
        ],
    ]
    return markdown(["What", "Time", "Beside"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        print(json.dumps(_measure(sys.argv[1], float(sys.argv[2]), directory)))
