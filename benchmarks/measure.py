"""Times one system: `python -m benchmarks.measure SYSTEM`.

For each line `[size, in_place, seconds]` that it reads, it prints a JSON object of figures.

A hand-off runs from the producer having an array to its getting the consumer's acknowledgement and
freeing it. The consumer opens it as a NumPy array, reads every page and lets go of it.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from benchmarks.systems import LARGEST, SYSTEMS, System

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": LARGEST}
_LEAST_ROUNDS = 6


@contextmanager
def second_process(target: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Runs `target(pipe, *arguments)` there, and gives the other end of the pipe."""
    pipe, far_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=target, args=(far_end, *arguments), daemon=True)
    process.start()
    far_end.close()
    try:
        yield pipe
    finally:
        process.terminate()
        process.join()


def repeat(step: Callable[[], object], budget_s: float) -> list[float]:
    """Each call's microseconds."""
    times: list[float] = []
    end = time.monotonic() + budget_s
    while len(times) < _LEAST_ROUNDS or time.monotonic() < end:
        started = time.perf_counter_ns()
        step()
        times.append((time.perf_counter_ns() - started) / 1000)
    return times


def warm(times: list[float], percentile: float = 50) -> float:
    return float(np.percentile(times[len(times) // 3 :], percentile))


def _consume(pipe: Connection, name: str, directory: str) -> None:
    pipe.recv_bytes()  # the producer's end is open
    system = SYSTEMS[name](directory, pipe, False)
    pipe.send_bytes(b"ready")
    while True:
        pipe.send_bytes(bytes([system.receive()]))


def _totals() -> tuple[float, float]:
    """CPU seconds and proportional MiB of all the processes that take part."""
    family = [own := psutil.Process(), *own.children(recursive=True)]
    cpu_s = sum(sum(process.cpu_times()[:2]) for process in family)
    return cpu_s, sum(process.memory_full_info().pss for process in family) / (1 << 20)


def _case(system: System, size: int, in_place: bool, budget_s: float) -> dict[str, float]:
    source = np.ones(size, np.uint8)
    stamp = 0

    def hand_off() -> None:
        nonlocal stamp
        source[0] = stamp = 1 + stamp % 250
        system.send(source, in_place)
        seen = system.acknowledgement()
        system.finish()
        if seen != stamp:
            raise RuntimeError(f"the consumer read {seen} where the producer wrote {stamp}")

    cpu_s, _ = _totals()
    times = repeat(hand_off, budget_s)
    cpu_after_s, mib = _totals()
    return {
        "p50": warm(times),
        "p99": warm(times, 99),
        "first": times[0],
        "count": len(times),
        "cpu_s": cpu_after_s - cpu_s,
        "mib": mib,
    }


def main(name: str) -> None:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,
        SYSTEMS[name].service(directory),
        second_process(_consume, name, directory) as pipe,
    ):
        system = SYSTEMS[name](directory, pipe, True)
        pipe.send_bytes(b"open")
        print(pipe.recv_bytes().decode(), flush=True)
        for line in sys.stdin:
            print(json.dumps(_case(system, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
