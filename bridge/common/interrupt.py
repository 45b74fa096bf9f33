"""Lets another thread end a call's wait. The call cleans up as it does after Ctrl-C."""

import threading
from contextvars import ContextVar

SLICE_S = 0.05  # of a wait that may be interrupted

flag: ContextVar[threading.Event | None] = ContextVar("bridge.common.interrupt", default=None)


class Interrupted(BaseException):
    pass


def check() -> None:
    """Call it only where giving up loses nothing."""
    if (event := flag.get()) and event.is_set():
        raise Interrupted
