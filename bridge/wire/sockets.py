"""ZeroMQ sockets, in a context of this process's own that a forked child does not inherit."""

import os
from typing import cast

import zmq

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # enums are slow to combine


class Socket(zmq.Socket[bytes]):
    def __del__(self) -> None:
        self.close()  # without pyzmq's warning: a client may simply be dropped


# Not `Context.instance()`: the application may terminate that one.
_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}


def open_socket(socket_type: int) -> Socket:
    pid = os.getpid()
    if pid not in _contexts:
        _contexts.setdefault(pid, zmq.Context())
    socket = Socket(_contexts[pid], socket_type)
    socket.setsockopt(zmq.LINGER, 0)
    return socket


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _POLLIN)
