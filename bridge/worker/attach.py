"""The attach socket. It hands a local client the segments, then stays open as its sign of life."""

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
from bridge.worker.service import Service
from bridge.worker.sessions import Session


class AttachListener:
    """Registers its sockets with the selector, each with the function to call when readable."""

    def __init__(
        self, path: str, selector: selectors.BaseSelector, service: Service, segments: list[int]
    ) -> None:
        self._selector = selector
        self._service = service
        self._segments = segments
        self._peers: set[socket.socket] = set()
        self._spare = os.open(os.devnull, os.O_RDONLY)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        for peer in (self._listener, *self._peers):
            peer.close()
        os.close(self._spare)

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
        assert session.board is not None and isinstance(session.key, str)
        self._peers.add(peer)
        self._selector.register(peer, selectors.EVENT_READ, partial(self._read, peer, session))
        try:
            seat = Seat(session.board, session.id, session.key)
            socket.send_fds(peer, [codec.encode(seat)], self._segments)
        except OSError:
            self._drop(peer, session)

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
        return self._service.attach(pid)

    def _read(self, peer: socket.socket, session: Session) -> None:
        """Bytes only wake the loop. The end of the stream means that the client has gone."""
        try:
            while peer.recv(4096):
                pass
        except BlockingIOError:
            return
        except OSError:
            pass
        self._drop(peer, session)

    def _drop(self, peer: socket.socket, session: Session) -> None:
        self._selector.unregister(peer)
        self._peers.remove(peer)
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
