"""Tries an attached client's send or receive with no greenlet, which costs more than either."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from bridge.aio.scheduler import latest
from bridge.common.cooperative import RUN_S, Scheduler, running
from bridge.errors import WaitTimeout
from bridge.telemetry.hooks import handlers

NOT_DONE = object()


class _WouldWait(BaseException):
    """The call gives up as it does on Ctrl-C. Neither of these waits once it has taken effect."""


class _NoWaits(Scheduler):
    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _WouldWait

    gate = watch = later = offload = turn = _refuse

    def spawn(self, call: Callable[[], None]) -> None:
        if latest.scheduler:
            latest.scheduler.spawn(call)


_NO_WAITS = _NoWaits()


def attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or NOT_DONE, as also when it is time for the loop's other tasks to run."""
    scheduler = latest.scheduler
    if handlers or not scheduler or time.monotonic() - scheduler.yielded_at > RUN_S:
        return NOT_DONE  # a handler may wait, after the call has taken effect
    running.scheduler = _NO_WAITS
    try:
        return call(*arguments, timeout_s=0)
    except (_WouldWait, WaitTimeout):
        return NOT_DONE
    finally:
        running.scheduler = None
