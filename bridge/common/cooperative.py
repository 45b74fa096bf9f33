"""Lets a blocking call wait without blocking its thread, under asyncio or gevent.

Such a call runs in a greenlet. Wherever it would sleep, it asks `current()` for a scheduler, and if
there is one it waits through that. Only one of a scheduler's calls runs at a time.
"""

import math
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Stop = Callable[[], object]

RUN_S = 0.002  # for which calls that need not wait may keep others from running


class Gate(Protocol):
    """Where one call waits, once."""

    def open(self) -> None: ...

    def wait(self, timeout_s: float) -> None:
        """It may also return early."""


@dataclass(eq=False, slots=True)
class _Place:
    gate: Gate | None = None
    is_in: bool = False


@dataclass(slots=True)
class _Line:
    inside: int = 0
    waiting: OrderedDict[_Place, None] = field(default_factory=OrderedDict)

    def admit(self, place: _Place) -> None:
        self.inside, place.is_in = self.inside + 1, True
        if place.gate:
            place.gate.open()


class Scheduler(ABC):
    def __init__(self) -> None:
        self.yielded_at = 0.0
        self._lines: dict[Hashable, _Line] = {}

    @abstractmethod
    def gate(self) -> Gate: ...

    @abstractmethod
    def watch(self, fd: int, callback: Callable[[], None]) -> Stop:
        """Calls it whenever the descriptor is readable."""

    @abstractmethod
    def later(self, delay_s: float, callback: Callable[[], None]) -> Stop: ...

    @abstractmethod
    def spawn(self, call: Callable[[], None]) -> None:
        """Runs a blocking call beside the others. It never switches."""

    @property
    def is_closed(self) -> bool:
        return False

    def caller(self) -> int:
        """Stands for the task or the greenlet."""
        return threading.get_ident()

    def offload(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """For long work with no wait. `undo` gets the result if the caller has given up."""
        return call()

    def run_build(self, build: Callable[[], Any]) -> Any:
        """For a user's function, which may block."""
        return build()

    def pause(self) -> None:
        """Lets others run, unless they have just done so. Call it only where a wait could be."""
        if time.monotonic() - self.yielded_at > RUN_S:
            self.gate().wait(0)
            self.yielded_at = time.monotonic()

    def wait_readable(self, fd: int, timeout_s: float) -> None:
        stop = self.watch(fd, (gate := self.gate()).open)
        try:
            gate.wait(timeout_s)
        finally:
            stop()

    @contextmanager
    def turn(
        self, key: Hashable, limit_s: float, width: int = 1, most_s: float | None = None
    ) -> Iterator[bool]:
        """Lets `width` calls in at a time, in order, and each counts for at most `most_s`.

        Gives False if that has not happened in time.
        """
        line, place = self._lines.setdefault(key, _Line()), _Place()

        def leave() -> None:
            line.waiting.pop(place, None)
            line.inside -= place.is_in
            place.is_in = False
            while line.waiting and line.inside < width:
                line.admit(line.waiting.popitem(last=False)[0])
            if not line.inside and self._lines.get(key) is line:
                del self._lines[key]

        stop, deadline = None, time.monotonic() + limit_s
        try:
            if line.inside < width:
                line.admit(place)
            while not place.is_in and (left_s := deadline - time.monotonic()) > 0:
                line.waiting[place], place.gate = None, self.gate()
                place.gate.wait(left_s)
            stop = self.later(most_s, leave) if most_s else None
            yield place.is_in
        finally:
            if stop:
                stop()
            leave()


class _Running(threading.local):
    scheduler: Scheduler | None = None  # an asyncio loop's, while one of its calls runs


running = _Running()
os.register_at_fork(after_in_child=lambda: setattr(running, "scheduler", None))


def current() -> Scheduler | None:
    if scheduler := running.scheduler:
        return scheduler
    if "gevent.monkey" not in sys.modules:
        return None
    found: Scheduler | None = import_module("bridge.common.gevent_scheduler").current()
    return found


def sleep(seconds: float) -> None:
    scheduler.gate().wait(seconds) if (scheduler := current()) else time.sleep(seconds)


def offloaded(call: Callable[[], T]) -> T:
    """For work on a GPU, whose driver blocks."""
    return scheduler.offload(call) if (scheduler := running.scheduler) else call()


def run_build(build: Callable[[], Any]) -> Any:
    return scheduler.run_build(build) if (scheduler := running.scheduler) else build()


def caller() -> int:
    return scheduler.caller() if (scheduler := current()) else threading.get_ident()


def or_forever(timeout_s: float) -> float | None:
    return None if math.isinf(timeout_s) else timeout_s
