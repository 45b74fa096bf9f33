"""Binds the worker's sockets, and lets only the listed keys in over TCP."""

import os
import socket

import zmq
from zmq.utils import z85

from bridge.common import keys
from bridge.errors import BadRequest
from bridge.wire.sockets import has_message, keep_alive
from bridge.worker.guard import log
from bridge.worker.recovery.inherited import InheritedState


class Authenticator:
    """ZeroMQ asks `zap` about each CURVE handshake. It must outlive the sockets that it guards."""

    def __init__(self, zap: zmq.Socket[bytes], inherited: InheritedState) -> None:
        self._zap = zap
        self._inherited = inherited
        zap.bind("inproc://zeromq.zap.01")

    def bind(self, target: zmq.Socket[bytes], listeners: dict[str, socket.socket]) -> None:
        """Each bind takes the options as they are then."""
        for url, listener in listeners.items():
            if target.getsockopt(zmq.MECHANISM) != zmq.NULL:
                target.setsockopt(zmq.CURVE_SERVER, 0)
            if url.startswith("tcp://"):
                target.setsockopt(zmq.IPV6, 1)
                keep_alive(target, self._inherited.settings.lease_s)
                if own := self._inherited.keys:
                    target.setsockopt(zmq.CURVE_SERVER, 1)
                    target.setsockopt(zmq.CURVE_SECRETKEY, own.secret)
            target.setsockopt(zmq.USE_FD, os.dup(listener.fileno()))
            target.bind(url)

    def answer(self) -> None:
        while has_message(self._zap):
            version, request, _, _, _, mechanism, *credentials = self._zap.recv_multipart()
            admitted = mechanism == b"CURVE" and z85.encode(credentials[0]) in self._authorized()
            self._zap.send_multipart(
                [version, request, b"200" if admitted else b"400", b"", b"", b""]
            )

    def _authorized(self) -> set[bytes]:
        """Read each time, so that a change needs no restart."""
        try:
            return keys.authorized(self._inherited.settings.authorized_keys or "")
        except BadRequest as error:
            log.error("refusing every remote client: %s", error)
            return set()
