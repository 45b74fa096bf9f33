"""Keeps later, smaller exports from taking all the room that a waiting one needs. No clock.

They wait behind it. But the room may be held by a process that must export before it lets go, so
they may not wait for good: they are held for 1 s, pass for 1 s, are held for 2 s, pass for 2 s,
and so on. Whatever time the blocks in use take to be freed, some hold is long enough.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

# A client that waits in slices asks again within this time, and keeps its place.
_KEPT_S = 0.15


class Need(NamedTuple):
    session: int
    gpu: str | None
    size_bytes: int


@dataclass(slots=True)
class _Place:
    since: float
    asked_at: float


class Fairness:
    def __init__(self) -> None:
        self._places: dict[Need, _Place] = {}  # the oldest first

    def __bool__(self) -> bool:
        return bool(self._places)

    def wait(self, need: Need, now: float) -> None:
        """It has found no room, for the first time or again."""
        self._places.setdefault(need, _Place(now, now)).asked_at = now

    def end(self, need: Need) -> None:
        self._places.pop(need, None)

    def forget_idle(self, now: float) -> None:
        """Call it only when every export that waits has just been tried."""
        self._places = {n: p for n, p in self._places.items() if now - p.asked_at <= _KEPT_S}

    def holds_back(self, need: Need, now: float) -> bool:
        """Only the first in line on each device holds others back."""
        for first, place in self._places.items():
            if first.gpu == need.gpu:
                is_holding = math.frexp(now - place.since + 2)[0] < 0.75
                return is_holding and need.size_bytes < first.size_bytes
        return False
