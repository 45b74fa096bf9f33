"""Keeps a reference that leads nowhere from hanging a `multiprocessing.Pool`.

A pool waits for ever for a task or a result that cannot be unpickled. So there the reference is
unpickled as an object that raises the error when it is used.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from bridge.common.warning import never_raising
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


def open_reference(follow: Callable[[], Any]) -> Any:
    """For a function that a pickle calls."""
    try:
        with never_raising():
            return follow()
    except BridgeError as error:
        if not _is_pool_unpickling():
            raise
        return Lost(error)


def _is_pool_unpickling() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "multiprocessing.pool" and frame.f_code.co_name in _POOLS_READERS:
            return True
        if module not in _QUEUES and not module.startswith("bridge."):
            break
    return False
