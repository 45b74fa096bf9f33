"""How a large table holds the worker up: `python -m benchmarks.upkeep [HANDLES]`."""

import statistics
import sys
import time

import numpy as np

import bridge


def visit_ms(endpoint: str, watcher: bridge.Client) -> float:
    """From the disconnect of a client that has exported one array to the worker's next answer."""
    times = []
    for _ in range(50):
        visitor = bridge.connect(endpoint)
        visitor.put(np.ones(8))
        started = time.perf_counter()
        visitor.disconnect()
        del visitor
        watcher.stats()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def main(count: int = 1_000_000) -> None:
    with bridge.serve(orphan_ttl_s=1) as worker, bridge.connect(worker.endpoint) as watcher:
        empty_ms = visit_ms(worker.endpoint, watcher)
        with bridge.connect(worker.endpoint) as producer:
            x = np.ones(8)
            for _ in range(count):
                producer.put(x)
            full_ms = visit_ms(worker.endpoint, watcher)
        longest, left = 0.0, count
        while left:
            started = time.perf_counter()
            left = watcher.stats().handles
            longest = max(longest, time.perf_counter() - started)
    print(f"A disconnect beside {count:,} handles: {full_ms / empty_ms:.2f} times that beside none")
    print(f"The slowest answer while they become orphans and expire: {1000 * longest:.0f} ms")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
