"""The listening end."""

import math
import os
import threading
import time
from collections.abc import Iterator
from typing import Self

import zmq

from bridge.common.endpoint import Address, Remote
from bridge.errors import WorkerTimeout, WorkerUnavailable
from bridge.telemetry.events import MARK_PREFIX, POSITION_PREFIX, PREFIX, Event, Position, unpack
from bridge.wire.messages import Done, Hello, Ping, Welcome
from bridge.wire.sockets import has_message, open_socket, prepare_remote
from bridge.wire.transport import LEAST_WAIT_S, Transport

QUEUED_EVENTS = 32_768
_SLICE_S = 0.25  # how often a wait looks for a dead worker


class Subscriber:
    """A worker's events, from `bridge.subscribe`. Receive on one thread at a time.

    `lost` counts the events that were dropped because this subscriber fell behind.
    """

    def __init__(
        self, endpoint: Address, timeout_s: float | None, with_marks: bool = False
    ) -> None:
        self.lost = 0
        self._with_marks = with_marks
        self._stopped = False
        self._in_use = threading.RLock()  # libzmq aborts if a socket is closed under a thread
        self._transport = Transport(endpoint, timeout_s)
        self._socket = open_socket(zmq.SUB)
        try:
            self._transport.arena = self._transport.ask(Hello(stays=True), Welcome).arena
            position = self._join()
            self._seq, self._mark_seq = position.seq, position.mark_seq
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        if isinstance(endpoint := self._transport.endpoint, Remote):
            endpoint = endpoint.resolved()
            prepare_remote(self._socket, endpoint.keys)
        self._socket.setsockopt(zmq.RCVHWM, QUEUED_EVENTS)
        # Never join a later worker. With -1, ZeroMQ would drop unread events when this one exits.
        self._socket.setsockopt(zmq.RECONNECT_IVL, 1 << 30)
        self._socket.connect(endpoint.telemetry_url)
        self._socket.subscribe(PREFIX)
        if self._with_marks:
            self._socket.subscribe(MARK_PREFIX)
        self._socket.subscribe(POSITION_PREFIX + os.urandom(8).hex().encode())

    def _join(self) -> Position:
        """The worker answers our last subscription, and so has the others in force."""
        self._connect()
        endpoint, timeout_s = self._transport.endpoint, self._transport.timeout_s
        deadline = _deadline(None if timeout_s is None else max(timeout_s, LEAST_WAIT_S))
        while (message := self._next(deadline)) is not None:
            if isinstance(message, Position):
                return message
        raise WorkerTimeout(f"the worker at {endpoint.url} did not accept the subscription")

    def receive(self, timeout_s: float | None = None) -> Event:
        """The next event. Raises `TimeoutError`, or `WorkerUnavailable` once no more can come."""
        deadline = _deadline(timeout_s)
        while (message := self._next(deadline)) is not None:
            self._account_for(message)
            if isinstance(message, Event):
                return message
        raise TimeoutError(f"no event within {timeout_s} s")

    def _account_for(self, message: Event | Position) -> None:
        """Counts what was lost before it, and records a stop."""
        before = self._seq + self._mark_seq
        if isinstance(message, Position):
            self._seq, self._stopped = message.seq, message.stopping
            self._mark_seq = message.mark_seq if self._with_marks else self._mark_seq
        elif message.name.startswith(MARK_PREFIX):
            self._mark_seq = message.seq
        else:
            self._seq = message.seq
        self.lost += self._seq + self._mark_seq - before - isinstance(message, Event)

    def _next(self, deadline: float) -> Event | Position | None:
        while True:
            self._transport.check_open()
            if self._stopped:
                raise self._transport.gone("has stopped")
            with self._in_use:
                if not self._socket.closed and (has_message(self._socket) or self._wait(deadline)):
                    return unpack(self._socket.recv(), self._socket.recv())
            if time.monotonic() >= deadline:
                return None

    def _wait(self, deadline: float) -> bool:
        if self._socket.poll(math.ceil(1000 * _slice(deadline))):
            return True
        if self._transport.is_connected():
            return False
        if self._socket.poll(100):  # a last message may still be on its way
            return True
        # This raises unless the worker was restarted.
        self._transport.ask(Ping(retry=self._transport.arena), Done)
        self._socket.close()
        self._socket = open_socket(zmq.SUB)
        self._connect()
        return False

    def __iter__(self) -> Iterator[Event]:
        """Events until the worker stops or this is closed. A worker's death raises instead."""
        try:
            while True:
                yield self.receive()
        except WorkerUnavailable:
            if not (self._stopped or self._transport.closed):
                raise

    def close(self) -> None:
        """Also ends another thread's wait."""
        self._transport.closed = True
        with self._in_use:
            self._transport.close()
            self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _deadline(timeout_s: float | None) -> float:
    return math.inf if timeout_s is None else time.monotonic() + timeout_s


def _slice(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0), _SLICE_S)
