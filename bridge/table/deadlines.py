"""When each handle is due to be closed."""

import heapq
import math


class Deadlines:
    def __init__(self) -> None:
        self._due: dict[int, tuple[float, str]] = {}
        self._heap: list[tuple[float, int]] = []  # may hold entries that `_due` has dropped

    def add(self, handle: int, when: float, reason: str) -> None:
        """Set the deadline, unless the handle has an earlier one."""
        if when < self.when(handle):
            self._due[handle] = (when, reason)
            heapq.heappush(self._heap, (when, handle))

    def discard(self, handle: int) -> None:
        if self._due.pop(handle, None) and len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((when, key) for key, (when, _) in self._due.items())

    def when(self, handle: int) -> float:
        return self._due.get(handle, (math.inf,))[0]

    def earliest(self) -> float:
        """No deadline comes before this."""
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> list[tuple[int, str]]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            _, handle = heapq.heappop(self._heap)
            if entry := self._due.pop(handle, None):
                due.append((handle, entry[1]))
        return due
