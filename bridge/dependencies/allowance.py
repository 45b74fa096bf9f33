"""Bounds the time that goes into checking a large input again."""

from time import monotonic

_AT_ONCE = 8.0  # checks
_REST_FACTOR = 50  # after those, checks take one part in this many of the time


class Allowance:
    """Calls that come now and then are always checked. Only those in a tight loop are not."""

    def __init__(self) -> None:
        self.cost_s = 0.0  # of the last check
        self._checks = _AT_ONCE
        self._spent_at = monotonic()

    def take(self) -> bool:
        now = monotonic()
        earned = (now - self._spent_at) / (_REST_FACTOR * self.cost_s or 1e-9)
        if self._checks + earned < 1:
            return False
        self._checks = min(self._checks + earned, _AT_ONCE) - 1
        self._spent_at = now
        return True
