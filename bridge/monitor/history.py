"""The recent readings of each device and of the worker, and their charts."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

from bridge.monitor.model import Device, Worker

SAMPLES = 500
FIELDS = ("utilization_percent", "memory_used_bytes", "temperature_c", "power_w")
_BARS = "▁▂▃▄▅▆▇█"


class History:
    def __init__(self) -> None:
        self._series: dict[tuple[str, str], deque[float | None]] = defaultdict(
            lambda: deque(maxlen=SAMPLES)
        )

    def add(self, devices: Iterable[Device]) -> None:
        for device in devices:
            for field in FIELDS:
                self._series[device.id, field].append(getattr(device, field))

    def add_worker(self, worker: Worker | None) -> None:
        disk, rates = worker and worker.stats.disk, worker and worker.rates
        self._series["", "arena"].append(worker.stats.used_bytes if worker else None)
        self._series["", "disk"].append(disk.used_bytes if disk else None)
        self._series["", "throughput"].append(rates.bytes_per_s if rates else None)

    def latest(self, field: str, count: int) -> list[float | None]:
        """That many of the worker's readings, the newest last."""
        return ([None] * count + list(self._series["", field]))[-count:] if count > 0 else []

    def chart(self, device: str, field: str, width: int, top: float | None) -> str:
        """The newest is at the right. Zero is the lowest bar, and no reading is a blank.

        Where there are more samples than columns, each shows the greatest of its own.
        """
        values = list(self._series[device, field])
        step = max(math.ceil(len(values) / max(width, 1)), 1)
        columns = [
            max((v for v in values[max(end - step, 0) : end] if v is not None), default=None)
            for end in reversed(range(len(values), 0, -step))
        ]
        top = top or max(filter(None, columns), default=1)
        last = len(_BARS) - 1
        return "".join(
            " " if value is None else _BARS[min(max(round(last * value / top), 0), last)]
            for value in columns
        ).rjust(width)


def graph(values: list[float | None], top: float, height: int) -> list[str]:
    """A column for each value, as lines from the top down. Zero is the lowest bar."""
    steps, cells = len(_BARS), " " + _BARS
    levels = [0 if v is None else max(round(v / (top or 1) * height * steps), 1) for v in values]
    return [
        "".join(cells[min(max(level - row * steps, 0), steps)] for level in levels)
        for row in reversed(range(height))
    ]
