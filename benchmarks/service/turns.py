"""Times rivals in turns, so that the machine's moods fall on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Times:
    """The seconds that each way took in each turn."""

    by_way: Mapping[str, list[float]]

    def median(self, way: str) -> float:
        return statistics.median(self.by_way[way])

    def ratio(self, way: str, rival: str) -> float:
        """It compares within each turn, because a machine's speed drifts from turn to turn."""
        pairs = zip(self.by_way[way], self.by_way[rival], strict=True)
        return statistics.median(own / other for own, other in pairs)


def in_turns(ways: Mapping[str, Callable[[], object]], turns: int) -> Times:
    for warm_up in ways.values():
        warm_up()
    by_way: dict[str, list[float]] = {label: [] for label in ways}
    for _ in range(turns):
        for label, way in ways.items():
            started = time.perf_counter()
            way()
            by_way[label].append(time.perf_counter() - started)
    return Times(by_way)
