"""The probes' interface, and what they have in common."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from bridge.monitor.model import Reading

T = TypeVar("T")


class Absent(Exception):
    """This host has nothing of that vendor's. Any other failure of a probe is shown."""


class Probe(ABC):
    """Used by one thread, which may block."""

    problem = ""  # of the last `read`, if that had to leave out a device

    @abstractmethod
    def read(self) -> list[Reading]: ...

    def close(self) -> None:  # noqa: B027 (most have nothing that the process's end does not free)
        """May be called during a `read`."""

    def _read_each(
        self, read: Callable[..., Reading], devices: Iterable[tuple[Any, ...]]
    ) -> list[Reading]:
        readings, problems = [], []
        for number, device in enumerate(devices):
            try:
                readings.append(read(*device))
            except Exception as error:
                problems.append(f"device {number}: {cause_of(error)}")
        self.problem = "; ".join(problems)
        return readings


def cause_of(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def attempt(read: Callable[..., T], *arguments: Any) -> T | None:
    """Vendors' libraries raise all sorts for what a device lacks or a user may not see."""
    with suppress(Exception):
        return read(*arguments)
    return None


def each(read: Callable[..., T | None], items: Iterable[tuple[Any, ...]]) -> list[T]:
    """Skips the items that fail."""
    return [found for item in items if (found := attempt(read, *item)) is not None]


def number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


class BusyTime:
    """Turns counters of busy time into utilisation, for any number of cores."""

    def __init__(self, clock_ns: Callable[[], int] = time.monotonic_ns) -> None:
        self._clock_ns = clock_ns
        self._last: dict[Hashable, tuple[int, Mapping[int, int]]] = {}

    def update(
        self, core: Hashable, busy_ns: Mapping[int, int]
    ) -> tuple[float | None, dict[int, float]]:
        """From each process's counter, the core's percentage and each process's."""
        now = self._clock_ns()
        then, before = self._last.get(core, (now, {}))
        self._last[core] = now, busy_ns
        if now <= then:
            return None, {}

        def percent(change_ns: int) -> float:
            return min(max(100 * change_ns / (now - then), 0.0), 100.0)  # an exit lowers the sum

        shares = {pid: percent(ns - before[pid]) for pid, ns in busy_ns.items() if pid in before}
        return percent(sum(busy_ns.values()) - sum(before.values())), shares
