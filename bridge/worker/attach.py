"""The attach socket, which gives a local client its seat and then shows that it is alive."""

import errno
import os
import selectors
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import partial

from bridge.errors import BridgeError, NotAuthorized, WorkerTimeout
from bridge.wire import codec
from bridge.wire.messages import Seat
from bridge.worker.estate import Estate
from bridge.worker.journal import Counter
from bridge.worker.line import Line
from bridge.worker.service import Service
from bridge.worker.sessions import Session


class AttachListener:
    """Registers its sockets with the selector, each with the function to call when readable."""

    def __init__(
        self, estate: Estate, selector: selectors.BaseSelector, service: Service, supervisor: Line
    ) -> None:
        self._estate = estate
        self._selector = selector
        self._service = service
        self._supervisor = supervisor
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self.listen(estate.attach)
        for session in [session for session in service.sessions if session.board is not None]:
            if (peer := estate.seats.pop(session.id, None)) is None:  # its client has gone
                service.remove(session, time.monotonic())
                continue
            self._watch(peer, session)
            if estate.journal_words[Counter.UNSEATED] == session.id:
                self._send_seat(peer, session)
        while estate.seats:
            _hang_up(estate.seats.popitem()[1])

    def listen(self, listener: socket.socket) -> None:
        self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            peer, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._turn_away(listener)
            return
        peer.setblocking(False)
        try:
            session = self._admit(peer)
        except BridgeError as error:
            with peer, suppress(OSError):
                peer.send(codec.encode(Seat(error=codec.to_failure(error))))
            return
        self._watch(peer, session)
        self._send_seat(peer, session)

    def _send_seat(self, peer: socket.socket, session: Session) -> None:
        seat = Seat(session.board or 0, session.id, str(session.key))
        try:
            socket.send_fds(peer, [codec.encode(seat)], self._estate.segments.fds)
        except OSError:
            self._drop(peer, session)
        self._estate.journal_words[Counter.UNSEATED] = 0

    def _watch(self, peer: socket.socket, session: Session) -> None:
        peer.setblocking(False)
        self._selector.register(peer, selectors.EVENT_READ, partial(self._read, peer, session))

    def _turn_away(self, listener: socket.socket) -> None:
        """With no descriptor left, a pending connection would keep the loop spinning."""
        os.close(self._spare)
        with suppress(OSError):
            listener.accept()[0].close()
        self._spare = os.open(os.devnull, os.O_RDONLY)

    def _admit(self, peer: socket.socket) -> Session:
        pid, uid = _credentials(peer)
        if uid != os.geteuid():
            raise NotAuthorized(f"the worker belongs to user {os.geteuid()}, not to user {uid}")
        session = self._service.attach(pid)
        self._estate.journal_words[Counter.UNSEATED] = session.id
        if not self._supervisor.send("seat", session.id, [peer]):  # for the next worker
            self._service.remove(session, time.monotonic())
            raise WorkerTimeout("the worker takes no more clients until its supervisor runs again")
        return session

    def _read(self, peer: socket.socket, session: Session) -> None:
        """Bytes only wake the loop. The end of the stream means that the client has gone."""
        try:
            if peer.recv(65536) and peer.recv(65536):  # no more, or one client could keep us here
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._drop(peer, session)

    def _drop(self, peer: socket.socket, session: Session) -> None:
        self._selector.unregister(peer)
        _hang_up(peer)
        self._service.remove(session, time.monotonic())


def _hang_up(peer: socket.socket) -> None:
    """The supervisor sees that, and closes its copy."""
    with peer, suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def _credentials(peer: socket.socket) -> tuple[int | None, int]:
    """The peer's pid, where the system tells it, and its user."""
    if sys.platform == "linux":
        pid, uid, _ = struct.unpack(
            "iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return pid or None, uid
    _, uid = struct.unpack_from("II", peer.getsockopt(0, socket.LOCAL_PEERCRED, 76))  # xucred
    return None, uid
