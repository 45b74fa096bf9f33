"""The worker's running counts, so that a monitor need not read every event."""

from collections import Counter
from collections.abc import Mapping

from bridge import _native
from bridge.common.policy import known_reason
from bridge.telemetry.events import Caller, ClientEvent, describe_encoded

_BUCKET_BITS = 4  # so a latency is known to within an eighth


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
        self.by_session: dict[int, list[int]] = {}  # transfers, and bytes copied
        self._latency: dict[int, int] = {}

    def is_on(self, now: float) -> bool:
        self._on = now < self._until
        return self._on

    def keep(self, now: float, keep_s: float, sessions: set[int]) -> None:
        """Go on counting, or start afresh. Forgets every client but these."""
        if not self.is_on(now):
            self._begin(now)
        self._until, self._on = max(self._until, now + keep_s), True
        self.by_session = {key: row for key, row in self.by_session.items() if key in sessions}

    def add_client_events(
        self, client_events: list[ClientEvent], callers: Mapping[int, Caller]
    ) -> None:
        for kind, area, _, _, duration_ns, _, layout, reason, _ in client_events:
            if kind == _native.CLOSED:
                continue
            if reason:
                self.add_fallback(reason.decode())
            if self._on:
                size_bytes, fields = describe_encoded(layout)
                copied = bool(reason) or (kind == _native.EXPORTED and fields["route"] != "shared")
                self.add(callers[area].session, size_bytes, copied, duration_ns)

    def add_fallback(self, reason: str) -> None:
        self.fallbacks[known_reason(reason)] += 1

    def add(self, session: int, size_bytes: int, copied: bool, duration_ns: int) -> None:
        if not self._on:
            return
        row = self.by_session.setdefault(session, [0, 0])
        self.transfers += 1
        self.moved_bytes += size_bytes
        row[0] += 1
        if copied:
            self.copied_bytes += size_bytes
            row[1] += size_bytes
        bound = duration_ns | (1 << max(duration_ns.bit_length() - _BUCKET_BITS, 0)) - 1
        self._latency[bound] = self._latency.get(bound, 0) + 1

    def latency(self) -> list[tuple[int, int]]:
        return sorted(self._latency.items())
