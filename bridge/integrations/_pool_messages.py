"""The tasks and results of a `Pool` or a `ProcessPoolExecutor`, as their pipes carry them.

A pool waits for ever for a message that cannot be unpickled. So one whose data has been lost is
opened as a task that raises, or as a result that is an error.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn


class Message(NamedTuple):
    is_task: bool
    failed: Callable[[Exception], Any]  # gives the same message, with that error for its data


def is_an_executors(value: Any) -> bool:
    return type(value).__module__ == "concurrent.futures.process"


def recognize(value: Any) -> Message | None:
    """None if the standard library has changed their form."""
    match value:
        case tuple((job, index, _, _, _)):
            return Message(True, partial(_failed_task, job, index))
        case tuple((job, index, tuple((bool(), _)))):
            return Message(False, partial(_failed_result, job, index))
        case object(fn=_, args=_, kwargs=_):
            return Message(True, partial(_failed_call, _with(value, fn=None, args=(), kwargs={})))
        case object(result=_, exception=_):
            emptied = _with(value, result=None, exception=None)
            return Message(False, partial(_failed_call_result, emptied))
    return None


def _with(item: Any, **fields: Any) -> Any:
    changed = copy.copy(item)
    vars(changed).update(fields)
    return changed


def _raise(error: Exception) -> NoReturn:
    raise error


def _failed_task(job: Any, index: Any, error: Exception) -> Any:
    return job, index, _raise, (error,), {}


def _failed_result(job: Any, index: Any, error: Exception) -> Any:
    return job, index, (False, error)


def _failed_call(item: Any, error: Exception) -> Any:
    return _with(item, fn=_raise, args=(error,))


def _failed_call_result(item: Any, error: Exception) -> Any:
    return _with(item, exception=error)
