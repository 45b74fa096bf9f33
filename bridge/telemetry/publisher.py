"""The worker's end. ZeroMQ drops what a slow subscriber has no room for, so it never blocks."""

import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import zmq
import zmq.backend

from bridge import _native
from bridge.descriptor import Layout, decode_layout
from bridge.ref import RefIds
from bridge.telemetry import events
from bridge.telemetry.events import Event
from bridge.trace import Span
from bridge.wire.sockets import has_message

if TYPE_CHECKING:
    from bridge._native import Note

QUEUED_EVENTS = 32_768  # for each subscriber

_NAMES = {
    _native.EXPORTED: events.EXPORT,
    _native.IMPORTED: events.IMPORT,
    _native.CLOSED: events.CLOSE,
}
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

    def publish_notes(self, notes: "list[Note]", pids: Mapping[int, int | None]) -> None:
        """`pids` is by board. There are three notes for each hand-off, so this is kept lean."""
        epoch, arena = time.time() - _native.now_ns() / 1e9, self._ids.arena
        for kind, board, handle, started_ns, duration_ns, correlation_id, layout, reason in notes:
            name, (size_bytes, fields) = _NAMES[kind], _describe_encoded(layout)
            metadata = {**fields, "ref": f"{arena}{handle:016x}", "pid": pids[board]}
            if reason:
                metadata["reason"] = reason.decode()
            if kind != _native.CLOSED:
                metadata["correlation_id"] = correlation_id
                if reason:
                    name, metadata["operation"] = events.FALLBACK, name.rpartition(".")[2]
            self._seq += 1
            measurements = {"duration_ms": duration_ns / 1e6, "bytes": size_bytes}
            self._send(Event(name, self._seq, epoch + started_ns / 1e9, measurements, metadata))

    def publish_spans(self, spans: list[Span], lost: int, pid: int | None) -> None:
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
        pid: int | None,
        started_ns: int,
        /,
        **extra: str | int,
    ) -> None:
        """For an operation of the worker's own, which has just ended."""
        if not self.wanted:
            return
        elapsed_ns = _native.now_ns() - started_ns
        self._seq += 1
        measurements = {"duration_ms": elapsed_ns / 1e6, "bytes": layout.size_bytes}
        metadata = {**_describe(layout), "ref": self._ids.format(handle), "pid": pid, **extra}
        self._send(Event(name, self._seq, time.time() - elapsed_ns / 1e9, measurements, metadata))

    def _send(self, event: Event) -> None:
        self._kept[event.name[0] == events.MARK_PREFIX[0]] = event.seq
        _send_frame(self._socket, event.name.encode(), _MORE)
        _send_frame(self._socket, events.pack(event))


def _describe(layout: Layout) -> dict[str, Any]:
    return {name: getattr(layout, name) for name in ("kind", "device", "dtype", "shape", "route")}


@lru_cache(maxsize=1024)
def _describe_encoded(encoded: bytes) -> tuple[int, dict[str, Any]]:
    layout = decode_layout(encoded)
    return layout.size_bytes, _describe(layout)
