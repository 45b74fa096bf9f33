"""The worker's clients. An attached one lives while its socket does, any other by a lease."""

import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bridge.errors import CapacityExceeded, NotAuthorized
from bridge.telemetry.events import NOBODY, Caller
from bridge.worker.journal import Counter, Journal
from bridge.worker.links import Link
from bridge.worker.store import Store

if TYPE_CHECKING:
    from bridge.worker.transfers import Transfer

_UNDO_DEPTH = 256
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
    links: set[Link] = field(default_factory=set)  # an unattached client's connections
    undo: dict[int, Callable[[float], None]] = field(default_factory=dict)

    @property
    def caller(self) -> Caller:
        """As its requests tell it."""
        return Caller(self.id, self.pid, self.rank)

    def remember(self, request: int, undo: Callable[[float], None]) -> None:
        """Keep the way to reverse a request, in case the client gave up before the reply came."""
        self.undo[request] = undo
        if len(self.undo) > _UNDO_DEPTH:
            del self.undo[next(iter(self.undo))]


class Sessions:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        lease_s: float,
        release: Callable[[Session, float], None],
    ) -> None:
        """`release` ends a client's part in channels. It may be called twice for one."""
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

    def restore(self, now: float) -> list[int]:
        """Take on the last worker's clients, and give their boards, the oldest first."""
        for board, (session_id, token, pid) in self._journal.inherit("seat").items():
            self._by_token[token] = self._by_board[board] = Session(session_id, token, pid, board)
        for session_id, (key, pid) in self._journal.inherit("lease").items():
            self._leased[key] = Session(session_id, key, pid, lease_end=now + self._lease_s)
        for session in self:
            self._store.table.add_producer(session.id)
        return list(self._by_board)

    def count(self) -> int:
        return sum(session.connected for session in self)

    def attach(self, pid: int | None, peer_fd: int) -> Session:
        """The supervisor keeps the socket too, and gives the client its seat."""
        board = self._store.table.open_board()
        session = self._create(os.urandom(16).hex(), pid)
        session.board = board
        self._by_token[session.key] = self._by_board[board] = session
        self._journal.save("seat", board, (session.id, session.key, pid), [peer_fd])
        return session

    def with_token(self, token: str) -> Session:
        try:
            return self._by_token[token]
        except KeyError:
            raise NotAuthorized("token: not one that this worker gave out") from None

    def on_board(self, board: int) -> Session | None:
        """None for the worker's own."""
        return self._by_board.get(board)

    def renew(self, key: str | bytes, now: float) -> Session | None:
        if session := self._leased.get(key):
            session.lease_end = now + self._lease_s
        return session

    def lease(self, key: str | bytes, pid: int | None, link: Link, now: float) -> Session:
        if len(self._leased) >= MAX_LEASES or len(self._by_link.get(link, ())) >= MAX_LEASES_EACH:
            raise CapacityExceeded(
                f"the worker takes {MAX_LEASES} unattached clients, and {MAX_LEASES_EACH} "
                "sessions on one connection"
            )
        session = self._leased[key] = self._create(key, pid)
        if isinstance(key, str):  # a routing id ends with its connection
            self._journal.save("lease", session.id, (key, pid))
        session.lease_end = now + self._lease_s
        return session

    def note_link(self, session: Session, link: Link) -> None:
        session.links.add(link)
        self._by_link.setdefault(link, set()).add(session)

    def lose_link(self, link: Link, now: float) -> None:
        """Its handles and transfers wait for its lease, since it may connect again."""
        for session in self._by_link.pop(link, ()):
            session.links.remove(link)
            if not session.links:
                self._release(session, now)

    def lapsed(self, now: float) -> list[Session]:
        return [session for session in self._leased.values() if session.lease_end <= now]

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
        self._store.table.remove_producer(session.id, now)
        self._release(session, now)

    def remove(self, session: Session, now: float) -> None:
        if session.board is None:
            del self._leased[session.key]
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
            self._journal.save("seat", session.board, None)
        elif isinstance(session.key, str):
            self._journal.save("lease", session.id, None)

    def _create(self, key: str | bytes, pid: int | None) -> Session:
        self._journal.counters[Counter.SESSIONS] += 1
        session = Session(self._journal.counters[Counter.SESSIONS], key, pid)
        self._store.table.add_producer(session.id)
        return session
