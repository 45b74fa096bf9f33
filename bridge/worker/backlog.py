"""The requests that cannot be answered yet, and when each is tried again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bridge.errors import CapacityExceeded, CapacityTimeout, WaitTimeout
from bridge.wire.messages import Export, Loan
from bridge.worker import reports
from bridge.worker.links import Link
from bridge.worker.replies import Route
from bridge.worker.sessions import Session, Sessions
from bridge.worker.store import Store
from bridge.worker.turns import Need, Turns
from bridge.worker.waits import NoRoom, NotYet, Unmet

MAX_WAITING = 1024  # requests, for each client and each connection
MAX_WAITING_BYTES = 256 << 20  # of their messages, for all clients
GPU_POLL_S = 0.001
_RESCAN_S = 0.05


@dataclass(eq=False, slots=True)
class Call:
    route: Route
    request: Any
    piece: memoryview
    link: Link
    size_bytes: int
    session: Any = None  # a Session, except for a sessionless request from a passing peer
    deadline: float = math.nan  # set once it waits
    was_admitted: bool = False
    refused: bool = False  # for lack of room
    progress: Any = None  # from its last `NotYet`
    watched: tuple[Callable[[], int], int] = (int, -1)  # from its last `Unmet`

    def need(self) -> Need | None:
        """The room that it asks for, if it is an export."""
        if isinstance(request := self.request, Loan):
            return Need(self.session.id, request.gpu, request.size_bytes)
        if isinstance(request, Export):
            return Need(self.session.id, None, request.size_bytes or len(self.piece))
        return None

    def is_overdue(self, now: float) -> bool:
        """Its time runs from the first of these calls."""
        if math.isnan(self.deadline):
            self.deadline = math.inf if self.request.wait_s is None else now + self.request.wait_s
        return now >= self.deadline


class Backlog:
    def __init__(
        self, store: Store, sessions: Sessions, attempt: Callable[[Call, float], None]
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._attempt = attempt
        self.for_room: list[Call] = []  # oldest first
        self.on_gpu: list[Call] = []
        self.asleep: list[Call] = []  # until a name, a channel or a call changes
        self._next_rescan = 0.0
        self._room_wanted = False
        self._turns = Turns()

    def hold_back(self, call: Call, now: float) -> bool:
        """Have an export wait behind an earlier one. One that can wait no longer may pass."""
        if not (self._turns and (need := call.need()) and self._turns.holds_back(need, now)):
            return False
        if call.is_overdue(now):
            return False
        _append(self.for_room, call)
        return True

    def note_served(self, call: Call) -> None:
        if self._turns and (need := call.need()):
            self._turns.end(need)

    def calls(self) -> list[Call]:
        return [*self.for_room, *self.on_gpu, *self.asleep]

    def sessions(self) -> set[Session]:
        return {call.session for call in self.calls()}

    def drop(self, is_meant: Callable[[Call], bool]) -> None:
        for calls in (self.for_room, self.on_gpu, self.asleep):
            calls[:] = [call for call in calls if not is_meant(call)]

    def add(self, call: Call, cause: NoRoom | NotYet | Unmet, now: float) -> None:
        """Raises if waiting cannot help or has gone on long enough."""
        call.progress = cause.progress if isinstance(cause, NotYet) else None
        wait_s, is_overdue = call.request.wait_s, call.is_overdue(now)
        if isinstance(cause, NotYet):
            _append(self.on_gpu, call)
        elif isinstance(cause, NoRoom):
            self._check_room(call, cause, now)
            _append(self.for_room, call)
            if not is_overdue and (need := call.need()):
                self._turns.wait(need, now)
            self.restock(now)
        elif is_overdue:
            raise WaitTimeout(f"{cause} after {wait_s:g} s")
        else:
            call.watched = cause.version, cause.seen
            _append(self.asleep, call)

    def rescan(self, now: float) -> bool:
        """While an export waits, look now and then for what a stopped client has yet to note."""
        if due := bool(self.for_room) and now >= self._next_rescan:
            self._next_rescan = now + _RESCAN_S
            self._store.table.rescan(now)
        return due

    def retry(self, may_have_room: bool, now: float) -> None:
        self._retry(self.on_gpu, now)
        if may_have_room:
            self._retry(self.for_room, now)
        if self._turns and (may_have_room or not self.for_room):
            self._turns.forget_idle(now)
        self.wake(now)

    def wake(self, now: float, everyone: bool = False) -> None:
        """One that is answered may be what another sleeps for."""
        while count := len(self.asleep):
            calls, self.asleep = self.asleep, []
            for call in calls:
                version, seen = call.watched
                if version() == seen and now < call.deadline and not everyone:
                    self.asleep.append(call)
                elif call.session is None or call.session.connected:
                    self._attempt(call, now)
            if len(self.asleep) == count:
                return

    def restock(self, now: float) -> None:
        """While an export waits for room, nobody is lent more in advance, nor may renew a block."""
        if self._room_wanted != bool(self.for_room):
            self._room_wanted = not self._room_wanted
            self._store.keeper.want_room(self._room_wanted)
        if not self._room_wanted:
            self._store.restock(now)

    def next_due(self, now: float) -> float:
        if self.on_gpu:
            return now + GPU_POLL_S
        wakes = min((call.deadline for call in self.asleep), default=math.inf)
        return min(wakes, self._next_rescan) if self.for_room else wakes

    def _retry(self, calls: list[Call], now: float) -> None:
        taken, calls[:] = calls.copy(), ()
        for call in taken:
            if call.session is None or call.session.connected:
                self._attempt(call, now)

    def _check_room(self, call: Call, no_room: NoRoom, now: float) -> None:
        store, wait_s = self._store, call.request.wait_s
        if store.stock.recall(now) or not call.refused:
            self._next_rescan = now  # even `wait_s=0` gets another attempt, with all reclaimed
        elif not self._could_fit(call.session, no_room):
            hint = ". Only this client can make room, by dropping its own views and arrays"
            too_large = no_room.size_bytes > no_room.space.capacity_bytes
            report = reports.shortage(store, self._sessions, no_room)
            self.note_served(call)
            raise CapacityExceeded(report if too_large else report + hint)
        elif now >= call.deadline:
            report = reports.shortage(store, self._sessions, no_room)
            raise CapacityTimeout(f"{report}. Waited {wait_s:g} s" if wait_s else report)
        call.refused = True

    def _could_fit(self, session: Session, no_room: NoRoom) -> bool:
        """Whether there would be room if every other client let go of everything."""
        own = [] if session.board is None else self._store.table.pinned_by(session.board)
        return no_room.space.fits_beside(no_room.size_bytes, [*filter(no_room.space.holds, own)])


def _append(calls: list[Call], call: Call) -> None:
    if call.was_admitted:
        return calls.append(call)
    # Counting is slow, and a short queue or a small request cannot be what is over the limit.
    if len(calls) >= MAX_WAITING:
        own = sum(c.link is call.link or c.session is call.session is not None for c in calls)
        if own >= MAX_WAITING:
            raise CapacityExceeded(f"a client may have {MAX_WAITING} requests waiting")
    if (
        call.size_bytes > 4096
        and calls
        and sum(c.size_bytes for c in (call, *calls)) > MAX_WAITING_BYTES
    ):
        raise CapacityExceeded(
            f"requests that wait may hold {MAX_WAITING_BYTES} bytes in all; "
            "send the data in a `write`, once there is room"
        )
    call.was_admitted = True
    return calls.append(call)
