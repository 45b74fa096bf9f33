"""ZeroMQ sockets, in a context of this process's own that a forked child does not inherit."""

import os
from contextlib import ExitStack
from typing import cast

import zmq

from bridge.endpoint import check_descriptor_error
from bridge.keys import Keys

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # enums are slow to combine


class Socket(zmq.Socket[bytes]):
    def __del__(self) -> None:
        self.close()  # without pyzmq's warning: a client may simply be dropped


# Not `Context.instance()`: the application may terminate that one.
_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}


def open_socket(socket_type: int) -> Socket:
    pid = os.getpid()
    if pid not in _contexts:
        require_descriptors(8)  # libzmq aborts if it has none for its own threads
        _contexts.setdefault(pid, zmq.Context())
    try:
        socket = Socket(_contexts[pid], socket_type)
    except zmq.ZMQError as error:
        check_descriptor_error(error)
        raise
    socket.setsockopt(zmq.LINGER, 0)
    return socket


def require_descriptors(count: int) -> None:
    try:
        with ExitStack() as spare:
            for _ in range(count):
                spare.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        check_descriptor_error(error)
        raise


def keep_alive(socket: zmq.Socket[bytes], idle_s: float) -> None:
    """Has the kernel end a TCP connection whose other end has vanished."""
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, min(max(round(idle_s), 1), 600))
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 5)
    socket.setsockopt(zmq.TCP_KEEPALIVE_CNT, 3)


def prepare_remote(socket: zmq.Socket[bytes], keys: Keys | None) -> None:
    socket.setsockopt(zmq.IPV6, 1)
    keep_alive(socket, 15)
    if keys:
        socket.setsockopt(zmq.CURVE_SERVERKEY, keys.worker)
        socket.setsockopt(zmq.CURVE_PUBLICKEY, keys.public)
        socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret)


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _POLLIN)
