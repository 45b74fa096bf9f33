"""An attached client's waits on the table under one scheduler, which all share one descriptor."""

import weakref
from collections import OrderedDict

from bridge._native import Attachment, Poller
from bridge.common.cooperative import Gate, Scheduler

Wait = tuple[int, int, int, int]

# Only a death or a stop in mid-step leaves a waiter on the table unwoken.
RECHECK_S = 0.25


class TableWaits:
    """It has its descriptor and its thread only while something waits, or has just done so."""

    def __init__(self, scheduler: Scheduler, attachment: Attachment) -> None:
        self._scheduler, self._attachment = scheduler, attachment
        self._poller: Poller | None = None
        self._waiters: dict[Wait, OrderedDict[Gate, None]] = {}
        self._was_used = False

    def prepare(self, kind: int, first: int, second: int = 0) -> Wait:
        """A change that comes after this ends the wait."""
        return self._started().wait_for(kind, first, second)

    def wait(self, wait: Wait, timeout_s: float) -> None:
        """Returns when a new attempt is worthwhile, or after that long."""
        poller, gate = self._started(), self._scheduler.gate()
        if wait not in self._waiters and not poller.add(wait):
            return self._scheduler.pause()
        (waiters := self._waiters.setdefault(wait, OrderedDict()))[gate] = None
        try:
            return gate.wait(timeout_s)
        finally:
            del waiters[gate]
            if waiters:
                poller.ring()  # the next is woken only if this one's attempt leaves it something
            else:
                del self._waiters[wait]
                poller.remove(wait)

    def _started(self) -> Poller:
        self._was_used = True
        if self._poller is None:
            self._poller = Poller(self._attachment)
            self._stop_watching = self._scheduler.watch(self._poller.fd, self._wake)
            self._tick_later()
        return self._poller

    def _tick_later(self) -> None:
        tick = weakref.WeakMethod(self._tick)  # a cycle would keep the thread after its loop's end

        def call() -> None:
            if method := tick():
                method()

        self._stop_timer = self._scheduler.later(RECHECK_S, call)

    def _wake(self) -> None:
        for wait in self._poller.poll() if self._poller else ():
            next(iter(self._waiters[wait])).open()

    def _tick(self) -> None:
        self._stop_timer()
        if self._waiters or self._was_used:
            self._was_used = False
            self._tick_later()
            self._wake()
        else:
            self._stop_watching()
            self._poller = None
