"""What a call has under way, kept where its handler finds it.

A signal's exception, such as KeyboardInterrupt, can take the place of any call's result. So each
step that makes or claims something records it here first, and then returns it.
"""

import math
from time import monotonic
from typing import Any, TypeVar

from bridge._native import Item
from bridge.wire.messages import Release, Request

R = TypeVar("R", bound=Request)


class Outgoing:
    """An export: how long it may wait, and what to take back if it fails."""

    __slots__ = ("calls", "deadline", "handles", "limit_s", "requests")

    def __init__(self, limit_s: float) -> None:
        self.limit_s, self.deadline = limit_s, 0.0
        self.handles: list[int] = []
        self.calls: list[int] = []
        self.requests: dict[type, Request] = {}

    def left_s(self) -> float:
        """Its time runs from the first wait."""
        if not self.deadline:
            self.deadline = monotonic() + self.limit_s
            return self.limit_s
        return max(self.deadline - monotonic(), 0)

    def wait_s(self) -> float | None:
        """The same, for a request."""
        return None if math.isinf(self.limit_s) else self.left_s()

    def note(self, request: R) -> R:
        """Before it is sent. Only the latest of its kind can have left anything."""
        self.requests[type(request)] = request
        return request


class Incoming:
    """An item on its way to the caller of `receive`. If that fails, the next one carries on."""

    item: Item | None = None  # an attached client's, which knows whether it has been claimed
    copy: Any = None  # of the item, if it takes one
    release: Release | None = None  # that makes an unattached client's copy its own, until answered
    call = 0  # that comes with the item, for this client to answer
    failures = 0
    refused_by: tuple[object] | None = None  # the framework that could not open it

    def is_held(self) -> bool:
        return self.item.is_claimed if self.item else self.copy is not None

    def clear(self) -> None:
        self.__dict__.clear()
