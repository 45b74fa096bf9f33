"""Readings as short texts."""

from collections.abc import Callable
from typing import Any

from bridge.common.display import short_time
from bridge.common.sizes import short_size
from bridge.monitor.model import Device, Worker
from bridge.monitor.rows import ABSENT

percent = "{:.0f}%".format


def or_absent(value: Any, show: Callable[[Any], str]) -> str:
    return ABSENT if value is None else show(value)


def _scaled(number: float, base: int, units: str) -> str:
    for power in range(len(units), 0, -1):
        if (scaled := number / base**power) >= 1:
            return f"{scaled:.{1 if scaled < 10 else 0}f}{units[power - 1]}"
    return f"{number:.0f}"


def tiny_size(size: float) -> str:
    return _scaled(size, 1024, "KMGT")


def tiny_count(count: float) -> str:
    return _scaled(count, 1000, "kM")


def latencies(worker: Worker) -> list[str]:
    found = worker.rates.latency_ms if worker.rates else {}
    return [f"{name} {short_time(ms / 1000)}" for name, ms in found.items()]


def saving(saved_bytes: int) -> str:
    return f"{short_size(saved_bytes)}, against a copy in each process"


def fallbacks(worker: Worker) -> str:
    by_count = sorted(worker.fallbacks.items(), key=lambda item: -item[1])
    return "   ".join(f"{reason} {count:,}" for reason, count in by_count)


def readings(device: Device) -> list[str]:
    """In the order of `history.FIELDS`."""
    used, total = device.memory_used_bytes, device.memory_total_bytes
    return [
        f"util {or_absent(device.utilization_percent, percent)}",
        f"mem {or_absent(used, tiny_size)}/{or_absent(total, tiny_size)}",
        f"temp {or_absent(device.temperature_c, '{:.0f} C'.format)}",
        f"power {or_absent(device.power_w, '{:.0f} W'.format)}",
    ]
