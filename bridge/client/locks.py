"""Locks that all of a worker's clients share."""

import os
from typing import Self

from bridge.client.connection import Connection, Live
from bridge.common import cooperative
from bridge.common.waiting import in_turn
from bridge.errors import BadRequest, LockLost, WaitTimeout, WorkerTimeout, WorkerUnavailable
from bridge.wire import messages as m

USERS = ""  # the scope of `client.lock`

_Hold = tuple[int, int, str, str, str]  # the process, the caller, the arena, the scope and the name
_holds: set[_Hold] = set()


class Ticket:
    """A lock that is held. Making one waits for its turn."""

    def __init__(self, connection: Connection, scope: str, name: str, limit_s: float) -> None:
        self._connection, self._name, self._forks = connection, name, connection.forks
        self._number = int.from_bytes(os.urandom(8)) >> 1
        transport, refusal = connection.transport, "other tasks are ahead of this one"

        def attempt(wait_s: float) -> m.Done | None:
            nonlocal refusal
            try:
                return transport.ask(m.Lock(name, self._number, scope, True, wait_s), m.Done)
            except WaitTimeout as error:
                refusal = str(error).partition(" after ")[0]
                return None

        connection.context.keep_lease()
        try:
            if not in_turn((transport, scope, name), limit_s, connection.slice_s, attempt):
                raise WaitTimeout(f"waited {limit_s:g} s for {name!r}, and {refusal}")
        except BaseException:
            transport.notify(m.Unlock(self._number))
            raise

    def release(self) -> None:
        """Raises `LockLost` if it was not held all along. In a forked child, does nothing."""
        transport, request = self._connection.transport, m.Unlock(self._number)
        if self._forks != self._connection.forks:
            return
        try:
            was_held = transport.ask(request, m.Unlocked).was_held
        except BaseException as error:
            if isinstance(error, WorkerUnavailable) and not isinstance(error, WorkerTimeout):
                raise LockLost(f"the lock {self._name!r} was lost: {error}") from None
            transport.notify(m.Unlock(self._number))
            raise
        if not was_held:
            raise LockLost(
                f"the lock {self._name!r} was lost, because this client was silent for longer than "
                "its lease. Others may have held it since"
            )


class Lock:
    """From `Client.lock`. Its `with` block waits for it, in the order of arrival."""

    def __init__(
        self, live: Live, scope: str, name: str, limit_s: float, may_lapse: bool = False
    ) -> None:
        self._live, self._scope, self._name, self._limit_s = live, scope, name, limit_s
        self._may_lapse = may_lapse
        self._entered: dict[int, tuple[_Hold, Ticket]] = {}  # by thread

    def __enter__(self) -> Self:
        connection, thread = self._live(), cooperative.caller()
        hold = os.getpid(), thread, connection.transport.arena, self._scope, self._name
        if hold in _holds:
            raise BadRequest(
                f"{self._name!r}: this thread or task has that lock, and would wait for itself"
            )
        self._entered[thread] = hold, Ticket(connection, self._scope, self._name, self._limit_s)
        _holds.add(hold)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # A generator may be finished on another thread than the one that began it.
        own = self._entered.pop(cooperative.caller(), None)
        hold, ticket = own or self._entered.popitem()[1]
        _holds.discard(hold)
        try:
            ticket.release()
        except WorkerUnavailable:
            if not (kind or self._may_lapse):  # an error from the block says more
                raise
