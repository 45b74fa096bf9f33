"""Each device's recent readings, and their charts."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

from bridge.monitor.model import Device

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
