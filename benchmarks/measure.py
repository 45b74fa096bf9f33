"""Times one system: `python -m benchmarks.measure SYSTEM SECONDS`. Prints a JSON object.

A hand-off runs from the producer having an array to its getting the consumer's acknowledgement and
freeing it. The consumer opens it as a NumPy array, reads every page and lets go of it.
"""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.systems import LARGEST, SYSTEMS, System

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": LARGEST}
_LEAST_ROUNDS = 15


def _consume(name: str, directory: str, pipe: Connection) -> None:
    system = SYSTEMS[name](directory, pipe, False)
    pipe.send_bytes(b"ready")
    while True:
        pipe.send_bytes(bytes([system.receive()]))


def _median_us(system: System, size: int, in_place: bool, budget_s: float) -> float:
    source = np.ones(size, np.uint8)
    times: list[int] = []
    end = time.monotonic() + budget_s
    while len(times) < _LEAST_ROUNDS or time.monotonic() < end:
        source[0] = stamp = 1 + len(times) % 250
        started = time.perf_counter_ns()
        system.send(source, in_place)
        (seen,) = system.pipe.recv_bytes()
        system.finish()
        times.append(time.perf_counter_ns() - started)
        if seen != stamp:
            raise RuntimeError(f"the consumer read {seen} where the producer wrote {stamp}")
    return statistics.median(times[len(times) // 3 :]) / 1000  # the first third warms up


def measure(name: str, budget_s: float) -> dict[str, float]:
    kind = SYSTEMS[name]
    modes = {"copy": False, "in place": True} if kind.allocates else {"copy": False}
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, kind.service(directory):
        pipe, far_end = multiprocessing.Pipe()
        system = kind(directory, pipe, True)
        consumer = multiprocessing.get_context("spawn").Process(
            target=_consume, args=(name, directory, far_end), daemon=True
        )
        consumer.start()
        far_end.close()
        try:
            pipe.recv_bytes()
            return {
                f"{label} {mode}": _median_us(system, size, in_place, budget_s)
                for mode, in_place in modes.items()
                for label, size in SIZES.items()
            }
        finally:
            consumer.terminate()
            consumer.join()


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], float(sys.argv[2]))))
