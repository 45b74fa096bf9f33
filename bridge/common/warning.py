"""Warnings that point at the user's own line."""

import os
import sys
import warnings

from bridge.common.display import printable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), category, stacklevel=level)
