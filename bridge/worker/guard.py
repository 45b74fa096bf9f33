"""Keeps an unforeseen error in one step of the loop from ending the worker."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from bridge.errors import BridgeError

log = logging.getLogger("bridge.worker")

T = TypeVar("T")

_QUIET_S = 10.0  # between reports of one kind of error, so that a peer cannot fill the disk
_MOST_IN_A_ROW = 100

_reported_at: dict[tuple[str, type], float] = {}
_in_a_row: Counter[str] = Counter()


def log_to_stderr() -> None:
    """With the time and the level on each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.handlers, log.propagate = [handler], False


def report(what: str, error: Exception) -> BridgeError:
    """Log it, and give the error for the client."""
    key, now = (what, type(error)), time.monotonic()
    if now - _reported_at.get(key, -math.inf) > _QUIET_S:
        _reported_at[key] = now
        log.error("could not %s", what, exc_info=error)
    return BridgeError(f"the worker failed with {error!r}; its log has the details")


def for_peer(what: str, step: Callable[..., T], *arguments: Any) -> T | None:
    """For a step that a peer sets off, and may set off any number of times."""
    try:
        return step(*arguments)
    except Exception as error:
        report(what, error)
        return None


def for_upkeep(what: str, step: Callable[..., T], *arguments: Any) -> T | None:
    """For the worker's own work. If that keeps failing, a new worker rebuilds the indexes."""
    try:
        result = step(*arguments)
    except Exception as error:
        _in_a_row[what] += 1
        if _in_a_row[what] > _MOST_IN_A_ROW:
            raise
        report(what, error)
        return None
    _in_a_row.pop(what, None)
    return result
