"""The worker's clients. An attached one lives while its socket does, any other by a lease.

Leases run on a clock that stands still while the worker is paused or stalled, since a client whose
pings lie unread has not been silent.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil

from bridge.errors import CapacityExceeded, NotAuthorized
from bridge.telemetry.events import NOBODY, Caller
from bridge.worker.facts import Facts
from bridge.worker.journal import Counter, Journal
from bridge.worker.links import Link
from bridge.worker.store import Store

if TYPE_CHECKING:
    from bridge.worker.transfers import Transfer

_UNDO_DEPTH = 256
_FIRST_LOOK_S = 0.002  # a dying process closes its sockets a moment before it has ended
MAX_LEASES, MAX_LEASES_EACH = 16_384, 1024  # in all, and for each connection


@dataclass(eq=False, slots=True)
class Session:
    id: int
    key: str | bytes  # a token, a chosen name, or a plain peer's routing id
    pid: int | None
    board: int | None = None
    rank: int = -1
    lease_end: float = 0.0
    connected: bool = True
    transfers: "dict[int, Transfer]" = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=dict)  # those it awaits, and their requests
    receipts: set[int] = field(default_factory=set)  # of the items that are kept for it
    links: set[Link] = field(default_factory=set)  # an unattached client's connections
    peer_pids: set[int] = field(default_factory=set)  # that made them; zero where that is unknown
    former_id: int = 0  # that it had before its lease lapsed
    may_leave_strays: bool = False  # it has used a channel, or a transient handle
    undo: dict[int, Callable[[float], None]] = field(default_factory=dict)
    retried: dict[int, Link] = field(default_factory=dict)  # recent requests, and where they came

    @property
    def caller(self) -> Caller:
        """As its requests tell it."""
        return Caller(self.id, self.pid, self.rank)

    def remember(self, request: int, undo: Callable[[float], None]) -> None:
        """Keep the way to reverse a request, in case the client gave up before the reply came."""
        self.undo[request] = undo
        if len(self.undo) > _UNDO_DEPTH:
            del self.undo[next(iter(self.undo))]

    def is_overtaken(self, request: int, is_retry: bool, link: Link) -> bool:
        """A slow worker may read a retry before an earlier copy, which must then do nothing."""
        later = self.retried.get(request, link)
        if later is not link and (not is_retry or (later.is_up and not link.is_up)):
            return True
        if is_retry and request:
            self.retried[request] = link
            if len(self.retried) > _UNDO_DEPTH:
                del self.retried[next(iter(self.retried))]
        return False


class Sessions:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        facts: Facts,
        lease_s: float,
        release: Callable[[Session, bool, float], None],
    ) -> None:
        """`release` ends a client's part in channels. It may be called twice for one.

        It is told whether the client may still be alive.
        """
        self.tick_s = lease_s / 4  # how often `lapsed` is called, at the least
        self._clock = self._ticked_at = 0.0
        self._facts = facts
        self._former_ids: dict[str | bytes, int] = {}
        self._unlinked: dict[Session, tuple[float, float]] = {}  # since when, and the next look
        self._release = release
        self._by_link: dict[Link, set[Session]] = {}
        self._store = store
        self._lease_s = lease_s
        self._journal = journal
        self._by_token: dict[str | bytes, Session] = {}
        self._by_board: dict[int, Session] = {}
        self._leased: dict[str | bytes, Session] = {}

    def __iter__(self) -> Iterator[Session]:
        return itertools.chain(self._by_board.values(), self._leased.values())

    def restore(self) -> list[int]:
        """Take on the last worker's clients, and give their boards, the oldest first."""
        for board, (session_id, token, pid) in self._facts.inherit("seat").items():
            self._by_token[token] = self._by_board[board] = Session(session_id, token, pid, board)
        for session_id, (key, pid, former_id) in self._facts.inherit("lease").items():
            self._leased[key] = Session(session_id, key, pid, former_id=former_id)
            self.renew(key)
        self._former_ids = {key: old for old, key in self._facts.inherit("lapsed").items()}
        for session in self:
            session.may_leave_strays = True
            self._store.table.add_producer(session.id)
        return list(self._by_board)

    def count(self) -> int:
        return sum(session.connected for session in self)

    def attach(self, pid: int | None) -> Session:
        board = self._store.table.open_board()
        session = self._create(os.urandom(16).hex(), pid)
        session.board = board
        self._by_token[session.key] = self._by_board[board] = session
        self._facts.save("seat", board, (session.id, session.key, pid))
        return session

    def with_token(self, token: str) -> Session:
        try:
            return self._by_token[token]
        except KeyError:
            raise NotAuthorized("token: not one that this worker gave out") from None

    def on_board(self, board: int) -> Session | None:
        """None for the worker's own."""
        return self._by_board.get(board)

    def renew(self, key: str | bytes) -> Session | None:
        if session := self._leased.get(key):
            session.lease_end = self._clock + self.tick_s + self._lease_s
        return session

    def lease(self, key: str | bytes, pid: int | None, link: Link) -> Session:
        if len(self._leased) >= MAX_LEASES or len(self._by_link.get(link, ())) >= MAX_LEASES_EACH:
            raise CapacityExceeded(
                f"the worker takes {MAX_LEASES} unattached clients, and {MAX_LEASES_EACH} "
                "sessions on one connection"
            )
        session = self._leased[key] = self._create(key, pid)
        if isinstance(key, str):  # a routing id ends with its connection
            session.former_id = self._former_ids.get(key, 0)
            self._facts.save("lease", session.id, (key, pid, session.former_id))
        self.renew(key)
        return session

    def note_link(self, session: Session, link: Link, peer_pid: int) -> None:
        session.links.add(link)
        session.peer_pids.add(peer_pid)
        self._by_link.setdefault(link, set()).add(session)
        self._unlinked.pop(session, None)

    def lose_link(self, link: Link, now: float) -> None:
        """A client that chose its session may connect again, unless its process has ended.

        Its handles and transfers wait for its lease in any case.
        """
        for session in self._by_link.pop(link, ()):
            session.links.remove(link)
            if not session.links and isinstance(session.key, bytes):
                self._release(session, True, now)
            elif not session.links and 0 not in session.peer_pids:
                self._unlinked[session] = now, now

    @property
    def next_due(self) -> float:
        return min((due for _, due in self._unlinked.values()), default=math.inf)

    def release_dead(self, now: float) -> None:
        for session, (since, due) in list(self._unlinked.items()):
            if now < due:
                continue
            session.peer_pids = set(filter(_is_running, session.peer_pids))
            if session.peer_pids:
                self._unlinked[session] = since, now + min(now - since + _FIRST_LOOK_S, 1)
            else:
                del self._unlinked[session]
                self._release(session, False, now)

    def lapsed(self, now: float) -> list[Session]:
        self._clock += min(now - self._ticked_at, self.tick_s)
        self._ticked_at = now
        return [session for session in self._leased.values() if session.lease_end <= self._clock]

    def lapse(self, session: Session, now: float) -> None:
        if isinstance(key := session.key, str):
            self._forget_former(key)
            self._facts.save("lapsed", session.id, key)
            self._former_ids[key] = session.id
            if len(self._former_ids) > MAX_LEASES:
                self._forget_former(next(iter(self._former_ids)))
        self._release(session, True, now)
        self.remove(session, now)

    def _forget_former(self, key: str | bytes) -> None:
        if former_id := self._former_ids.pop(key, 0):
            self._facts.save("lapsed", former_id, None)

    def pid_of(self, session: Session) -> int | None:
        if session.board is None:
            return session.pid
        return self._store.keeper.board_pid(session.board) or session.pid

    def caller_of(self, session: Session | None) -> Caller:
        if session is None:
            return NOBODY
        if session.board is None:
            return session.caller
        return Caller(
            session.id, self.pid_of(session), self._store.keeper.board_rank(session.board)
        )

    def disconnect(self, session: Session, now: float) -> None:
        """It makes no more calls. An attached client's views keep their pins."""
        session.connected = False
        session.transfers.clear()
        if session.board in self._by_board:
            self._store.advance.forget(session.board, now)
        session.may_leave_strays |= self._store.table.remove_producer(session.id, now)
        self._release(session, False, now)

    def remove(self, session: Session, now: float) -> None:
        if session.board is None:
            del self._leased[session.key]
            self._unlinked.pop(session, None)
            for link in session.links:
                self._by_link[link].remove(session)
        else:
            del self._by_token[session.key], self._by_board[session.board]
            if self._store.keeper.maps_any(session.board):
                self._store.devices.after_death(now)
            self._store.advance.forget(session.board, now)
            self._store.table.close_board(session.board, now)
        self.disconnect(session, now)
        if session.board is not None:
            self._facts.save("seat", session.board, None)
        elif isinstance(session.key, str):
            self._facts.save("lease", session.id, None)

    def _create(self, key: str | bytes, pid: int | None) -> Session:
        self._journal.counters[Counter.SESSIONS] += 1
        session = Session(self._journal.counters[Counter.SESSIONS], key, pid)
        self._store.table.add_producer(session.id)
        return session


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD))
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
