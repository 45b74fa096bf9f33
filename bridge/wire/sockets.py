"""ZeroMQ sockets, in a context of this process's own that a forked child does not inherit."""

import errno
import mmap
import os
import struct
from contextlib import ExitStack
from typing import cast

import zmq

from bridge.common.endpoint import check_descriptor_error
from bridge.common.keys import Keys
from bridge.errors import CapacityExceeded
from bridge.wire.limits import KEEP_ALIVE_IDLE_S, KEEP_ALIVE_PROBES

_THREADS_BYTES = 24 << 20  # the stacks of a context's two threads, and some more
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
        _require_address_space(_THREADS_BYTES)  # or no room for their stacks
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
        _contexts.setdefault(pid, context)
    try:
        socket = Socket(_contexts[pid], socket_type)
    except zmq.ZMQError as error:
        if error.errno == errno.EMFILE:  # which libzmq gives for either limit
            require_descriptors(2)
            raise CapacityExceeded(
                f"this process is at ZeroMQ's limit of {_contexts[pid].get(zmq.MAX_SOCKETS)} "
                "sockets: each client takes one, and one more for each call that overlaps another"
            ) from None
        check_descriptor_error(error)
        raise
    socket.setsockopt(zmq.LINGER, 0)
    return socket


def _require_address_space(size_bytes: int) -> None:
    try:
        mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE, mmap.PROT_READ).close()
    except OSError:
        raise CapacityExceeded(
            "this process cannot connect: it has run out of address space (see ulimit -v)"
        ) from None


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
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, KEEP_ALIVE_IDLE_S // KEEP_ALIVE_PROBES)
    socket.setsockopt(zmq.TCP_KEEPALIVE_CNT, KEEP_ALIVE_PROBES)


def prepare_remote(socket: zmq.Socket[bytes], keys: Keys | None) -> None:
    socket.setsockopt(zmq.IPV6, 1)
    keep_alive(socket, KEEP_ALIVE_IDLE_S)
    if keys:
        socket.setsockopt(zmq.CURVE_SERVERKEY, keys.worker)
        socket.setsockopt(zmq.CURVE_PUBLICKEY, keys.public)
        socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret)


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _POLLIN)


def monitor_event(monitor: zmq.Socket[bytes]) -> tuple[int, int, bytes]:
    """Its number, value and URL. The function in pyzmq loads asyncio, which slows every start."""
    header, url = monitor.recv_multipart()
    event, value = struct.unpack("=Hi", header)
    return event, value, url
