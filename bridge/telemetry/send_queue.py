"""Events that wait to be published, so that clients never wait for that."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

import zmq
import zmq.backend

Message = tuple[bytes, bytes]  # its topic and its map

MOST_EVENTS = 65_536
_SHARE = 0.35  # of the worker's time, at most. Clients may need the same cores.
_SLICE_S = 0.0006  # a busy client's event ring takes a few times as long to fill
_PAUSE_S = 0.0009
# Messages that are encoded and then sent together. Sent singly, each would wake ZeroMQ's thread.
BURST = 64
_MORE = int(zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send  # without the Python wrapper


class SendQueue:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._runs: deque[tuple[int, Iterator[Message]]] = deque()
        self._events = 0
        self._allowed_s, self._allowed_at = 0.0, -math.inf

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, messages: Iterable[Message], events: int) -> None:
        """Drops events if it is full. A generator is not run until its messages' turn comes."""
        if not events or self._events < MOST_EVENTS:
            self._runs.append((events, iter(messages)))
            self._events += events

    def clear(self) -> None:
        self._runs.clear()
        self._events = 0

    def next_due(self, now: float) -> float:
        return now + _PAUSE_S if self._runs else math.inf

    def send_some(self) -> None:
        now = time.monotonic()
        self._allowed_s = min(self._allowed_s + _SHARE * (now - self._allowed_at), _SLICE_S)
        self._allowed_at = now
        if self._allowed_s > 0:
            self.send_for(self._allowed_s)
            # A pause of the whole process is no debt.
            self._allowed_s -= min(time.monotonic() - now, 2 * _SLICE_S)

    def send_for(self, seconds: float) -> None:
        socket, clock = self._socket, time.monotonic
        deadline = clock() + seconds
        while self._runs:
            events, messages = self._runs[0]
            burst = list(islice(messages, BURST))
            for topic, data in burst:
                _send_frame(socket, topic, _MORE)
                _send_frame(socket, data)
            if len(burst) < BURST:
                self._runs.popleft()
                self._events -= events
            if clock() > deadline:
                return
