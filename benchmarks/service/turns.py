"""Times rivals in turns, so that the machine's moods fall on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(ways: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    times: dict[str, list[float]] = {label: [] for label in ways}
    for _ in range(turns + 1):
        for label, way in ways.items():
            started = time.perf_counter()
            way()
            times[label].append(time.perf_counter() - started)
    return {label: statistics.median(own[1:]) for label, own in times.items()}
