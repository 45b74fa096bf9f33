"""Long waits, made of short ones, between which a dead worker or a disconnect is noticed."""

import math
import numbers
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

from bridge._native import Progress
from bridge.common import cooperative, interrupt
from bridge.errors import BadRequest, WaitTimeout

T = TypeVar("T")

_NUMBERS = (float, int, numbers.Real)  # the quick checks first


class _ClientsOwn:
    def __repr__(self) -> str:
        return "<the client's timeout_s>"


DEFAULT: Any = _ClientsOwn()


def limit_of(timeout_s: float | None, clients_own: float | None) -> float:
    """A caller's `timeout_s` in seconds, which may be infinite."""
    if timeout_s is DEFAULT:
        timeout_s = clients_own
    if timeout_s is None:
        return math.inf
    if not isinstance(timeout_s, _NUMBERS) or not timeout_s >= 0:
        raise BadRequest(f"timeout_s: expected seconds, zero or more, or None, got {timeout_s!r}")
    return float(timeout_s)


def until(
    limit_s: float, slice_s: float, attempt: Callable[..., T | None], *arguments: Any
) -> T | None:
    """Repeat `attempt(*arguments, wait_s)` while it gives None, for at most that long."""
    deadline = monotonic() + limit_s
    if interrupt.flag.get():
        slice_s = min(slice_s, interrupt.SLICE_S)
    while (result := attempt(*arguments, min(limit_s, slice_s))) is None:
        if (limit_s := deadline - monotonic()) <= 0:
            break
        interrupt.check()
    return result


def in_turn(
    key: Hashable, limit_s: float, slice_s: float, attempt: Callable[[float], T | None]
) -> T | None:
    """As `until`, but of an event loop's calls with one key, only the first waits in the worker."""
    if not limit_s or (scheduler := cooperative.current()) is None:
        return until(limit_s, slice_s, attempt)
    deadline = monotonic() + limit_s
    with scheduler.turn(key, limit_s) as is_in:
        return until(max(deadline - monotonic(), 0), slice_s, attempt) if is_in else None


def or_none(ask: Callable[..., T], *arguments: Any) -> T | None:
    """Make a request that waits in the worker."""
    try:
        return ask(*arguments)
    except WaitTimeout:
        return None


def wait_s_of(progress: Progress) -> float | None:
    """How long a request for this call may wait in the worker."""
    return None if math.isinf(progress.limit_s) else progress.left_s()
