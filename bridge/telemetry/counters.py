"""The worker's running counts, so that a monitor need not read every event."""

from collections import Counter
from collections.abc import Mapping

from bridge import _native
from bridge._native import EventBatch
from bridge.common.policy import known_reason
from bridge.telemetry.events import Caller, describe_encoded


class Counters:
    """Fallbacks are always counted, and the rest only while someone asks."""

    def __init__(self) -> None:
        self.fallbacks: Counter[str] = Counter()
        self._until = 0.0
        self._on = False
        self._begin(0.0)

    def _begin(self, now: float) -> None:
        self.since_s = now
        self.transfers = self.moved_bytes = self.copied_bytes = 0
        self.by_session: dict[int, list[int]] = {}  # transfers, bytes copied and bytes moved
        self._latency: Counter[int] = Counter()

    def is_on(self, now: float) -> bool:
        self._on = now < self._until
        return self._on

    def keep(self, now: float, keep_s: float, sessions: set[int]) -> None:
        """Go on counting, or start afresh. Forgets every client but these."""
        if not self.is_on(now):
            self._begin(now)
        self._until, self._on = max(self._until, now + keep_s), True
        self.by_session = {key: row for key, row in self.by_session.items() if key in sessions}

    def add_client_events(self, batch: EventBatch, callers: Mapping[int, Caller]) -> None:
        if not (self._on or batch.count_fallbacks()):
            return
        for area, kind, layout, reason, count in batch.transfers():
            if reason:
                self.add_fallback(reason.decode(), count)
            if self._on:
                size_bytes, fields = describe_encoded(layout)
                copied = bool(reason) or (kind == _native.EXPORTED and fields["route"] != "shared")
                self._add(callers[area].session, count, count * size_bytes, copied)
        if self._on:
            self._latency.update(batch.latencies())

    def add_fallback(self, reason: str, count: int = 1) -> None:
        self.fallbacks[known_reason(reason)] += count

    def add(self, session: int, size_bytes: int, copied: bool, duration_ns: int) -> None:
        if self._on:
            self._add(session, 1, size_bytes, copied)
            self._latency[_native.latency_bound(duration_ns)] += 1

    def _add(self, session: int, count: int, size_bytes: int, copied: bool) -> None:
        row = self.by_session.setdefault(session, [0, 0, 0])
        self.transfers += count
        self.moved_bytes += size_bytes
        row[0] += count
        row[2] += size_bytes
        if copied:
            self.copied_bytes += size_bytes
            row[1] += size_bytes

    def latency(self) -> list[tuple[int, int]]:
        return sorted(self._latency.items())
