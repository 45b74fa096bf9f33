"""The worker's end. ZeroMQ drops what a slow subscriber has no room for, so it never blocks."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import zmq

from bridge import _native
from bridge.descriptor import Layout, decode_layout
from bridge.ref import RefIds
from bridge.telemetry import events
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
_MORE = int(zmq.SNDMORE)


class Publisher:
    """Borrows an XPUB socket, whose subscriptions tell it whether anyone listens."""

    def __init__(
        self, socket: zmq.Socket[bytes], ids: RefIds, want_marks: Callable[[bool], None]
    ) -> None:
        self.marks_wanted = False
        self._want_marks = want_marks
        self._socket = socket
        self._ids = ids
        self._seq = self._mark_seq = 0
        self._topics: set[bytes] = set()

    @property
    def wanted(self) -> bool:
        return bool(self._topics)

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
        if self._topics - before:
            self.send_position()

    def send_position(self, stopping: bool = False) -> None:
        for topic in self._topics:
            if topic.startswith(events.POSITION_PREFIX):
                position = events.Position(self._seq, stopping, self._mark_seq)
                self._socket.send_multipart([topic, events.pack(position)])

    def publish_note(self, note: "Note", pid: int | None) -> None:
        kind, _, handle, started_ns, duration_ns, correlation_id, layout, reason = note
        name = _NAMES[kind]
        extra: dict[str, str | int] = {"reason": reason.decode()} if reason else {}
        if kind != _native.CLOSED:
            extra["correlation_id"] = correlation_id
            if reason:
                name, extra["operation"] = events.FALLBACK, name.rpartition(".")[2]
        self.publish(name, handle, decode_layout(layout), pid, started_ns, duration_ns, **extra)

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
            self._send(events.Event(name, self._mark_seq, span.start, measurements, metadata))

    def publish(
        self,
        name: str,
        handle: int,
        layout: Layout,
        pid: int | None,
        started_ns: int,
        duration_ns: int | None = None,
        /,
        **extra: str | int,
    ) -> None:
        """With no `duration_ns`, the operation has only just ended."""
        if not self.wanted:
            return
        elapsed_ns = _native.now_ns() - started_ns
        self._seq += 1
        measurements = {
            "duration_ms": (elapsed_ns if duration_ns is None else duration_ns) / 1e6,
            "bytes": layout.size_bytes,
        }
        metadata = {
            "kind": layout.kind,
            "device": layout.device,
            "dtype": layout.dtype,
            "shape": layout.shape,
            "ref": self._ids.format(handle),
            "route": layout.route,
            "pid": pid,
            **extra,
        }
        began = time.time() - elapsed_ns / 1e9
        self._send(events.Event(name, self._seq, began, measurements, metadata))

    def _send(self, event: events.Event) -> None:
        self._socket.send(event.name.encode(), _MORE)
        self._socket.send(events.pack(event))
