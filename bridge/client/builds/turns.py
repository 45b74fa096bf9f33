"""The turn to build a value, which one caller has at a time."""

import os
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from bridge.client.connection import Connection
from bridge.common.display import printable
from bridge.common.waiting import in_turn, until
from bridge.errors import WaitTimeout
from bridge.wire import messages as m
from bridge.wire.transport import Transport

_QUIET_S = 2.0  # of a wait, before a terminal is told of it

_within: ContextVar[tuple[int, ...]] = ContextVar("bridge.turns", default=())


class Wait:
    """All the time that one call spends waiting for the builds of others."""

    def __init__(self, label: str, limit_s: float) -> None:
        self.label = label
        self._limit_s = limit_s
        self._started = time.monotonic()
        self._builder = "another caller"
        self._shown = ""

    @property
    def left_s(self) -> float:
        return max(self._limit_s - (time.monotonic() - self._started), 0)

    def note_builder(self, pid: int | None) -> None:
        self._builder = f"process {pid}" if pid else "another client"
        if self._builder == self._shown or time.monotonic() - self._started < _QUIET_S:
            return
        self._shown = self._builder
        with suppress(AttributeError, OSError, ValueError):  # there may be no standard error
            if sys.stderr.isatty():
                notice = f"Bridge: waiting for {self._builder}, which is building {self.label}"
                print(printable(notice), file=sys.stderr, flush=True)

    def timed_out(self) -> WaitTimeout:
        return WaitTimeout(
            f"waited {self._limit_s:g} s for {self.label!r}, and {self._builder} is building it"
        )


class Turn:
    """End it in a `finally`. If an interrupt gets past that, dropping it ends it too."""

    def __init__(self, connection: Connection, lock: str, family: str) -> None:
        self.connection = connection
        self.family = family
        self.ticket = int.from_bytes(os.urandom(8)) >> 1
        self.latest: m.LatestBuild | None = None
        self._lock = lock
        self._guard = weakref.finalize(self, _end, connection.transport, self.ticket, os.getpid())
        self._guard.atexit = False

    def take(self, wait: Wait) -> bool:
        """False once it has waited for another's build, which may have made the value."""
        connection = self.connection
        within = list(_within.get())

        def attempt(wait_s: float) -> m.Turn | None:
            request = m.Build(self._lock, self.ticket, wait.label, self.family, within, wait_s)
            answer = connection.transport.ask(request, m.Turn)
            if not answer.is_building:
                return answer
            wait.note_builder(answer.pid)
            return None

        connection.context.keep_lease()
        if within:  # the worker has to see this wait, which may close a circle
            answer = until(wait.left_s, connection.slice_s, attempt)
        else:
            line = connection.transport, self._lock
            answer = in_turn(line, wait.left_s, connection.slice_s, attempt)
        if answer is None:
            raise wait.timed_out()
        if not answer.is_granted:
            self.forget()
        self.latest = answer.latest
        return answer.is_granted

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _within.set((*_within.get(), self.ticket))
        try:
            yield
        finally:
            _within.reset(token)

    def end(self) -> None:
        if pending := self._guard.peek():
            _end(*pending[2])
            self.forget()

    def forget(self) -> None:
        """For one that the worker has ended, or has never granted."""
        self._guard.detach()


def _end(transport: Transport, ticket: int, pid: int) -> None:
    if pid == os.getpid():  # a forked child has none of its parent's turns
        transport.notify(m.Unlock(ticket))
