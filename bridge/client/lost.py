"""Keeps a reference that leads nowhere from hanging a `multiprocessing.Pool`.

A pool waits for ever for a task or a result that cannot be unpickled. So there the reference is
unpickled as an object that raises the error when it is used.
"""

import sys
import traceback
from typing import Any, NoReturn

from bridge.errors import BridgeError

_POOLS_READERS = {"worker", "_handle_results", "_help_stuff_finish"}
_QUEUES = {"multiprocessing.connection", "multiprocessing.queues"}


class Lost:
    def __init__(self, error: BridgeError) -> None:
        self._error = error

    def _fail(self, *_: object) -> NoReturn:
        raise self._error

    __getattr__ = __getitem__ = __setitem__ = __delitem__ = _fail
    __iter__ = __len__ = __contains__ = __reduce__ = __eq__ = _fail


def stand_in_or_raise(error: BridgeError) -> Any:
    """For a function that a pickle calls."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "multiprocessing.pool" and frame.f_code.co_name in _POOLS_READERS:
            return Lost(error)
        if module not in _QUEUES and not module.startswith("bridge."):
            break
    raise error
