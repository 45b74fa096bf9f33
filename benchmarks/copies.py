"""Each way to copy at each size: the basis of the thresholds in `native/copy/copy.cpp`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import bridge
from bridge._native import Strided

SIZES_MIB = (0.25, 1, 2, 4, 8, 16, 64)


def _median_us(copy: Callable[[], object], budget_s: float) -> float:
    times: list[float] = []
    end = time.monotonic() + budget_s
    while len(times) < 5 or time.monotonic() < end:
        started = time.perf_counter()
        copy()
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times)


def methods(budget_s: float) -> dict[str, list[float]]:
    """Median microseconds into a warm block, for each of `SIZES_MIB`."""
    times: dict[str, list[float]] = {}
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        for size_mib in SIZES_MIB:
            array = np.ones(int(size_mib * (1 << 20)), np.uint8)
            source, target = Strided.of_array(array), client.empty(array.size, "uint8")
            copies: dict[str, Callable[[], object]] = {
                "NumPy": partial(np.copyto, target, array),
                "Two threads": partial(source.copy_by, target.base, 2, False),
                "Non-temporal": partial(source.copy_by, target.base, 1, True),
                "Both": partial(source.copy_by, target.base, 2, True),
                "As chosen": partial(source.copy_to, target.base, 0, False),
            }
            for name, copy in copies.items():
                times.setdefault(name, []).append(_median_us(copy, budget_s))
    return times
