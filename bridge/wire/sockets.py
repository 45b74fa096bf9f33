"""This process's ZeroMQ context, which a forked child does not inherit."""

import os

import zmq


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
