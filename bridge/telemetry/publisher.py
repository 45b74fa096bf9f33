"""The worker's end. ZeroMQ drops what a slow subscriber has no room for, so it never blocks."""

import time
from collections.abc import Callable, Mapping

import zmq
import zmq.backend

from bridge import _native
from bridge.ref import RefIds
from bridge.telemetry import events
from bridge.telemetry.counters import Counters
from bridge.telemetry.events import Caller, ClientEvent, Event
from bridge.wire.descriptor import Layout
from bridge.wire.messages import Span
from bridge.wire.sockets import has_message

QUEUED_EVENTS = 32_768  # for each subscriber

_MARK_TOPICS = [f"{events.MARK_PREFIX}{operation}".encode() for operation in ("export", "import")]
_RETURN_S = 2.0
_MORE = int(zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send  # without the Python wrapper


class Publisher:
    """Borrows an XPUB socket, whose subscriptions tell it whether anyone listens."""

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        ids: RefIds,
        want_marks: Callable[[bool], None],
        kept: memoryview,
    ) -> None:
        """`kept` outlives the worker: the two `seq`s, and whether anyone was subscribed."""
        self.counters = Counters()
        self._kept = kept
        # Events count from the start, so that a subscriber who comes back learns what it missed.
        self._awaited_until = time.monotonic() + _RETURN_S if kept[2] else 0
        self.marks_wanted = False
        self._want_marks = want_marks
        self._socket = socket
        self._ids = ids
        self._seq, self._mark_seq = kept[:2]
        self._topics: set[bytes] = set()

    @property
    def wanted(self) -> bool:
        return bool(self._topics) or time.monotonic() < self._awaited_until

    def accept_subscriptions(self) -> None:
        before = set(self._topics)
        while has_message(self._socket):
            message = self._socket.recv()
            action, topic = message[:1], message[1:]
            if action == b"\0":
                self._topics.discard(topic)
            elif action == b"\1":
                self._topics.add(topic)
        self.marks_wanted = any(
            name.startswith(topic) for name in _MARK_TOPICS for topic in self._topics if topic
        )
        self._want_marks(self.marks_wanted)
        self._kept[2] = self.wanted
        if self._topics - before:
            self.send_position()

    def send_position(self, stopping: bool = False) -> None:
        for topic in self._topics:
            if topic.startswith(events.POSITION_PREFIX):
                position = events.Position(self._seq, stopping, self._mark_seq)
                self._socket.send_multipart([topic, events.pack(position)])

    def publish_client_events(
        self, client_events: list[ClientEvent], callers: Mapping[int, Caller]
    ) -> None:
        """`callers` is by area."""
        self.counters.add_client_events(client_events, callers)
        if not self.wanted:
            return
        epoch_s, arena = events.epoch(), self._ids.arena
        for client_event in client_events:
            self._seq += 1
            self._send(
                events.of_client_event(
                    client_event, self._seq, arena, callers[client_event[1]], epoch_s
                )
            )

    def publish_spans(self, spans: list[Span], lost: int, pid: int | None, rank: int) -> None:
        if not self.marks_wanted:
            return
        self._mark_seq += lost
        for span in spans:
            self._mark_seq += 1
            measurements = {"duration_ms": (span.end - span.start) * 1e3, "bytes": span.size_bytes}
            metadata = {
                "correlation_id": span.correlation_id,
                "device": span.device,
                "stream": span.stream,
                "pid": pid,
                "rank": rank,
                "thread": span.thread,
                "end": span.end,
            }
            name = events.MARK_PREFIX + span.operation
            self._send(Event(name, self._mark_seq, span.start, measurements, metadata))

    def publish(
        self,
        name: str,
        handle: int,
        layout: Layout,
        caller: Caller,
        started_ns: int,
        /,
        **extra: str | int,
    ) -> None:
        """For an operation of the worker's own, which has just ended."""
        if name == events.FALLBACK:
            self.counters.add_fallback(str(extra["reason"]))
            self.counters.add(
                caller.session, layout.size_bytes, True, _native.now_ns() - started_ns
            )
        if not self.wanted:
            return
        self._seq += 1
        about = {"ref": self._ids.format(handle), "pid": caller.pid, "rank": caller.rank}
        metadata = events.describe(layout, layout.name) | about | extra
        self._send(events.just_ended(name, self._seq, started_ns, layout.size_bytes, metadata))

    def _send(self, event: Event) -> None:
        self._kept[event.name[0] == events.MARK_PREFIX[0]] = event.seq
        _send_frame(self._socket, event.name.encode(), _MORE)
        _send_frame(self._socket, events.pack(event))
