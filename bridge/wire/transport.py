"""Requests to a worker, from any thread, that never hang."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

import zmq

from bridge.endpoint import Endpoint
from bridge.errors import BridgeError, NotAuthorized, WorkerTimeout, WorkerUnavailable
from bridge.wire import codec
from bridge.wire.messages import Cancel, Done, Reply, Request
from bridge.wire.sockets import Socket, open_socket

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

T = TypeVar("T")

_SLICE_MS = 100  # how often a wait looks for a dead worker
_GRACE_S = 0.5  # lets the worker's own time-out, which has the better message, arrive first
LEAST_WAIT_S = 2.0  # `timeout_s=0` means not waiting for room; the reply still takes time
_NOBLOCK = int(zmq.NOBLOCK)


class Transport:
    """Each call borrows a socket of its own from a pool.

    So there is no lock: a waiting thread holds up no other, and a finalizer or a signal handler
    may make a call in the middle of another.
    """

    def __init__(self, endpoint: Endpoint, timeout_s: float | None) -> None:
        self.endpoint = endpoint
        self.timeout_s = timeout_s
        self.closed = False
        self.identity: dict[str, Any] = {}  # fields set on every request
        self._idle: list[Socket] = []
        self._ids = itertools.count(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self, request: Request, result_type: type[T], payload: "ReadableBuffer | None" = None
    ) -> T:
        return codec.decode(self._exchange(request, payload, False)[0], result_type)

    def fetch(self, request: Request, result_type: type[T]) -> tuple[T, memoryview]:
        """Make a request whose reply carries a piece of data."""
        result, piece = self._exchange(request, None, True)
        return codec.decode(result, result_type), piece

    def tell(self, request: Request) -> bool:
        """Send a request if that is possible at once, and leave its reply unread."""
        with suppress(IndexError, zmq.ZMQError):
            socket = self._idle.pop()
            socket.send(self._encode(request), _NOBLOCK)
            self._give_back(socket)
            return True
        return False

    def notify(self, request: Request) -> None:
        """The same, but if no socket is free it makes an ordinary call. It never fails."""
        if not self.tell(request):
            with suppress(BridgeError):
                self.call(request, Done)

    @contextmanager
    def transfer(self, transfer: int) -> Iterator[None]:
        """Frees the worker's side of a transfer in pieces if the block is left early."""
        try:
            yield
        except BaseException:
            self.tell(Cancel(transfer=transfer))
            raise

    def is_connected(self) -> bool:
        """Whether the worker that answered the last call is still there. Single-threaded use."""
        return any(_has_peer(socket) for socket in self._idle)

    def drop_sockets(self) -> None:
        """Also right in a forked child, where pyzmq leaves the parent's sockets alone."""
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self.closed = True
        self.drop_sockets()

    def check_open(self) -> None:
        if self.closed:
            raise WorkerUnavailable(f"this client has disconnected from {self.endpoint.url}")

    def gone(self, what: str = "has exited") -> WorkerUnavailable:
        self.drop_sockets()
        return WorkerUnavailable(f"the worker at {self.endpoint.url} {what}")

    def _encode(self, request: Request) -> bytes:
        request.id = next(self._ids)
        for field, value in self.identity.items():
            setattr(request, field, value)
        return codec.encode(request)

    def _exchange(
        self, request: Request, payload: "ReadableBuffer | None", with_piece: bool
    ) -> tuple[Any, Any]:
        self.check_open()
        header = self._encode(request)
        started = time.monotonic()
        try:
            socket = self._idle.pop()
        except IndexError:
            socket = self._connect(started)
        try:
            if payload is None:
                socket.send(header, _NOBLOCK)
            else:
                socket.send(header, _NOBLOCK | zmq.SNDMORE)
                socket.send(payload, _NOBLOCK)
        except zmq.Again:
            raise self.gone() from None
        try:
            reply = self._receive(socket, request.id, started)
            piece = socket.recv(copy=False).buffer if with_piece and not reply.error else None
        except BaseException:
            # On the same socket, so that it cannot overtake the request.
            with suppress(zmq.ZMQError):
                socket.send(self._encode(Cancel(request=request.id)), _NOBLOCK)
                _skip_rest(socket)
                self._give_back(socket)
            raise
        self._give_back(socket)
        if reply.error is None:
            return reply.result, piece
        if reply.error.code == NotAuthorized.code and request.token:
            raise self.gone("has exited, and another has its place: connect again")
        raise codec.to_error(reply.error)

    def _receive(self, socket: Socket, request: int, started: float) -> Reply:
        while True:
            try:
                reply = codec.decode(socket.recv(), Reply)
            except zmq.Again:
                if not _has_peer(socket):
                    raise self.gone() from None
                self._check_deadline(started)
                continue
            if reply.id == request:
                return reply
            _skip_rest(socket)  # the answer to a call that was given up

    def _give_back(self, socket: Socket) -> None:
        self._idle.append(socket)
        if self.closed:
            self.drop_sockets()

    def _connect(self, started: float) -> Socket:
        self.endpoint.probe()
        socket = open_socket(zmq.DEALER)
        # With these, the socket is writable exactly while its first connection is up.
        socket.setsockopt(zmq.IMMEDIATE, 1)
        socket.setsockopt(zmq.RECONNECT_IVL, -1)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.HANDSHAKE_IVL, 0)
        socket.setsockopt(zmq.RCVTIMEO, _SLICE_MS)
        socket.setsockopt(zmq.LINGER, 1000)  # lets a last `Cancel` or `Bye` out
        socket.connect(self.endpoint.url)
        while not socket.poll(_SLICE_MS, zmq.POLLOUT):
            self.endpoint.probe()
            self._check_deadline(started)
        return socket

    def _check_deadline(self, started: float) -> None:
        self.check_open()
        limit_s = math.inf if self.timeout_s is None else self.timeout_s + _GRACE_S
        waited_s = time.monotonic() - started
        if waited_s > max(limit_s, LEAST_WAIT_S):
            raise WorkerTimeout(
                f"the worker at {self.endpoint.url} did not answer in {waited_s:.1f} s"
            )


def _has_peer(socket: Socket) -> bool:
    return bool(socket.poll(0, zmq.POLLOUT))


def _skip_rest(socket: Socket) -> None:
    while socket.getsockopt(zmq.RCVMORE):
        socket.recv(copy=False)
