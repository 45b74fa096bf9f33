"""Tells a worker that has hung from one that somebody has stopped."""

import math
from pathlib import Path
from time import monotonic

_MOST_STEP_S = 1.0  # a longer gap between two looks means that the supervisor was paused too
_LEAST_S = 2.0  # an idle worker's loop turns once a second


class HangDetector:
    def __init__(self, pid: int, limit_s: float | None) -> None:
        self._pid = pid
        self._limit_s = math.inf if limit_s is None else max(limit_s, _LEAST_S)
        self._heartbeat, self._looked_at = 0, monotonic()
        self.silent_s = 0.0

    def has_hung(self, heartbeat: int) -> bool:
        """Call it a few times a second. A heartbeat of zero is never late."""
        now = monotonic()
        step_s, self._looked_at = min(now - self._looked_at, _MOST_STEP_S), now
        is_late = heartbeat == self._heartbeat != 0 and not self._is_held()
        self._heartbeat, self.silent_s = heartbeat, self.silent_s + step_s if is_late else 0.0
        return self.silent_s > self._limit_s

    def _is_held(self) -> bool:
        """By a signal such as Ctrl-Z's, or by a debugger."""
        try:
            lines = Path(f"/proc/{self._pid}/status").read_bytes().splitlines()
        except OSError:
            return True
        status = dict(line.split()[:2] for line in lines if line.startswith((b"State", b"Tracer")))
        return status[b"State:"] in (b"T", b"t") or status.get(b"TracerPid:", b"0") != b"0"
