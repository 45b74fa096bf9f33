"""Warnings that point at the user's own line."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bridge.common.display import printable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_may_raise = ContextVar("may_raise", default=True)
_shown: set[str] = set()  # in place of being raised


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    try:
        warnings.warn(printable(message), category, stacklevel=level)
    except category as raised:
        if _may_raise.get():
            raise
        if message not in _shown:
            _shown.add(message)
            warnings.showwarning(raised, category, frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def never_raising() -> Iterator[None]:
    """For where an error would drop an item. A warning that a filter makes one is only shown."""
    token = _may_raise.set(False)
    try:
        yield
    finally:
        _may_raise.reset(token)
