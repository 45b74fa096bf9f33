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

from bridge.errors import BridgeError, NotAuthorized
from bridge.wire import codec
from bridge.wire.messages import Seat
from bridge.worker.estate import Estate
from bridge.worker.service import Service
from bridge.worker.sessions import Session


class AttachListener:
    """Registers its sockets with the selector, each with the function to call when readable."""

    def __init__(self, estate: Estate, selector: selectors.BaseSelector, service: Service) -> None:
        self._selector = selector
        self._service = service
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self._listener = estate.attach
        selector.register(self._listener, selectors.EVENT_READ, self._accept)
        for board, peer in estate.seats.items():
            session = service.sessions.on_board(board)
            assert session is not None
            self._watch(peer, session)

    def _accept(self) -> None:
        try:
            peer, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._turn_away()
            return
        peer.setblocking(False)
        try:
            session = self._admit(peer)
        except BridgeError as error:
            with peer, suppress(OSError):
                peer.send(codec.encode(Seat(error=codec.to_failure(error))))
            return
        self._watch(peer, session)

    def _watch(self, peer: socket.socket, session: Session) -> None:
        peer.setblocking(False)
        self._selector.register(peer, selectors.EVENT_READ, partial(self._read, peer, session))

    def _turn_away(self) -> None:
        """With no descriptor left, a pending connection would keep the loop spinning."""
        os.close(self._spare)
        with suppress(OSError):
            self._listener.accept()[0].close()
        self._spare = os.open(os.devnull, os.O_RDONLY)

    def _admit(self, peer: socket.socket) -> Session:
        pid, uid = _credentials(peer)
        if uid != os.geteuid():
            raise NotAuthorized(f"the worker belongs to user {os.geteuid()}, not to user {uid}")
        return self._service.attach(pid, peer.fileno())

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
        peer.close()
        self._service.remove(session, time.monotonic())


def _credentials(peer: socket.socket) -> tuple[int | None, int]:
    """The peer's pid, where the system tells it, and its user."""
    if sys.platform == "linux":
        pid, uid, _ = struct.unpack(
            "iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return pid or None, uid
    _, uid = struct.unpack_from("II", peer.getsockopt(0, socket.LOCAL_PEERCRED, 76))  # xucred
    return None, uid
