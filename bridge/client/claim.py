"""The `with` block of `Channel.claim`."""

from collections.abc import Callable
from typing import Any

from bridge.client.backends.request_channel import Incoming, RequestChannel
from bridge.errors import BadRequest


class Claim(Incoming):
    """If it is dropped before its block has ended, its item is for the next receiver."""

    needs_ack = True
    end: RequestChannel | None = None  # while it may have an item

    def __init__(self, receive: Callable[..., Any], limit_s: float, framework: Any) -> None:
        self._how = receive, limit_s, framework

    def __enter__(self) -> Any:
        if self.end:
            raise BadRequest("this claim is in use: call claim() for each item")
        receive, limit_s, framework = self._how
        try:
            return receive(self, limit_s, framework)
        except BaseException:
            self._finish(False)
            raise

    def __exit__(self, kind: object, _error: object, _traceback: object) -> None:
        self._finish(kind is None)

    def __del__(self) -> None:
        if self.end:
            self._finish(False)

    def _finish(self, is_done: bool) -> None:
        if (end := self.end) and end.is_own:
            end.acknowledge(self) if is_done else end.requeue(self)
        self.end = self.item = self.copy = None
        self.claim = ""
