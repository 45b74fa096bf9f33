"""What the recorder costs, beside appending the same event to a deque in Python."""

import os
import statistics
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.recorder import drain_recorded_events, record_event_on_stream

_ROOT = Path(__file__).parent.parent
_EVENT = ("copy.start", "request-17", {"model": "llama"}, {"bytes": 4096, "layer": 12})


def native_mark_ns() -> float:
    gpu = _ROOT / "native/gpu"
    sources = [_ROOT / "benchmarks/marks.cpp", gpu / "recorder.cpp", gpu / "driver.cpp"]
    with tempfile.TemporaryDirectory() as folder:
        compiler = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O3",
            "-pthread",
            f"-I{gpu.parent}",
        ]
        subprocess.run([*compiler, *sources, "-ldl", "-o", f"{folder}/marks"], check=True)
        return float(subprocess.check_output([f"{folder}/marks"]))


def python_costs(count: int) -> tuple[float, float, float]:
    """Median nanoseconds for one mark, for draining one, and for the deque."""
    plain: deque[Any] = deque()

    def append(_: None, name: str, session: str, texts: Any, numbers: Any) -> None:
        plain.append((name, session, time.time(), dict(texts), dict(numbers)))

    def each_ns(record: Callable[..., None]) -> float:
        name, session, texts, numbers = _EVENT
        started = time.perf_counter_ns()
        for _ in range(count):
            record(None, name, session, texts, numbers)
        return (time.perf_counter_ns() - started) / count

    rounds = []
    for _ in range(7):
        mark_ns = each_ns(record_event_on_stream)
        started = time.perf_counter_ns()
        drained = len(drain_recorded_events())  # with freeing them
        drain_ns = (time.perf_counter_ns() - started) / drained
        rounds.append((mark_ns, drain_ns, each_ns(append)))
        plain.clear()
    marks, drains, appends = map(statistics.median, zip(*rounds, strict=True))
    return marks, drains, appends
