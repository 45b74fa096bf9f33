"""Locks that all of a worker's clients share."""

import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from bridge.client.connection import Connection, Live
from bridge.common import cooperative
from bridge.common.waiting import in_turn
from bridge.errors import BadRequest, LockLost, WaitTimeout, WorkerTimeout, WorkerUnavailable
from bridge.wire import messages as m

_Hold = tuple[int, int, str, str]  # the process, the caller, the arena and the name
_holds: set[_Hold] = set()


class Ticket:
    """One thread's or task's place in the queue of a lock, and then its hold on it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name
        self._forks = connection.forks
        self._number = int.from_bytes(os.urandom(8)) >> 1
        self.hold = os.getpid(), cooperative.caller(), connection.transport.arena, name

    def wait(self, limit_s: float) -> None:
        connection, name = self._connection, self._name
        transport, refusal = connection.transport, "other tasks are ahead of this one"

        def attempt(wait_s: float) -> m.Done | None:
            nonlocal refusal
            try:
                return transport.ask(m.Lock(name, self._number, "", True, wait_s), m.Done)
            except WaitTimeout as error:
                refusal = str(error).partition(" after ")[0]
                return None

        connection.context.keep_lease()
        if not in_turn((transport, "lock", name), limit_s, connection.slice_s, attempt):
            raise WaitTimeout(f"waited {limit_s:g} s for {name!r}, and {refusal}")
        _holds.add(self.hold)

    def abandon(self) -> None:
        """Releases it, if it is held, without waiting for the worker."""
        _holds.discard(self.hold)
        if self._forks == self._connection.forks:
            self._connection.transport.notify(m.Unlock(self._number))

    def release(self) -> None:
        """Raises `LockLost` if it was not held all along. In a forked child, does nothing."""
        transport, request = self._connection.transport, m.Unlock(self._number)
        _holds.discard(self.hold)
        if self._forks != self._connection.forks:
            return
        try:
            was_held = transport.ask(request, m.Unlocked).was_held
        except BaseException as error:
            if isinstance(error, WorkerUnavailable) and not isinstance(error, WorkerTimeout):
                raise LockLost(f"the lock {self._name!r} was lost: {error}") from None
            self.abandon()
            raise
        if not was_held:
            raise LockLost(
                f"the lock {self._name!r} was lost, because this client was silent for longer than "
                "its lease. Others may have held it since"
            )


class _Block:
    """One `with` block of a lock."""

    ticket: Ticket | None = None
    guard: "weakref.finalize[Any, Any]"


class _GuardedExit:
    """Ctrl-C can land just before or inside `__exit__`, where no `try` can catch it.

    But `with` fetches `__exit__` before it enters, and lets go of it however the block ends. So
    each block gets a function of its own, and the lock is released when that is dropped.
    """

    def __get__(self, lock: "Lock | None", _owner: object = None) -> Callable[..., None]:
        if lock is None:
            return _leave
        block, thread = _Block(), cooperative.caller()
        leave = partial(_leave, lock, block=block)
        block.guard = weakref.finalize(leave, lock._abandon, block, thread)
        block.guard.atexit = False
        lock._entering[thread] = block
        return leave


def _leave(lock: "Lock", kind: object, *_: object, block: _Block | None = None) -> None:
    lock._release(kind is not None)
    if block and block.ticket:
        block.guard.detach()


class Lock:
    """From `Client.lock`. Its `with` block waits for it, in the order of arrival."""

    def __init__(self, live: Live, name: str, limit_s: float) -> None:
        self._live = live
        self._name = name
        self._limit_s = limit_s
        self._entering: dict[int, _Block] = {}  # by thread
        self._entered: dict[int, Ticket] = {}

    def __enter__(self) -> Self:
        thread, ticket = cooperative.caller(), Ticket(self._live(), self._name)
        if ticket.hold in _holds:
            raise BadRequest(
                f"{self._name!r}: this thread or task has that lock, and would wait for itself"
            )
        if block := self._entering.pop(thread, None):
            block.ticket = ticket
        try:
            ticket.wait(self._limit_s)
        except BaseException:
            ticket.abandon()
            raise
        self._entered[thread] = ticket
        return self

    __exit__ = _GuardedExit()

    def _release(self, has_failed: bool) -> None:
        # A generator may be finished on another thread than the one that began it.
        ticket = self._entered.pop(cooperative.caller(), None) or self._entered.popitem()[1]
        try:
            ticket.release()
        except WorkerUnavailable:
            if not has_failed:  # an error from the block says more
                raise

    def _abandon(self, block: _Block, thread: int) -> None:
        if self._entering.get(thread) is block:
            del self._entering[thread]
        if block.ticket:
            if self._entered.get(thread) is block.ticket:
                del self._entered[thread]
            block.ticket.abandon()
