"""The worker's end. ZeroMQ drops what a slow subscriber has no room for, so it never blocks."""

import time
from typing import TYPE_CHECKING

import zmq

from bridge import _native
from bridge.descriptor import Layout, decode_layout
from bridge.ref import RefIds
from bridge.telemetry import events
from bridge.wire.sockets import has_message

if TYPE_CHECKING:
    from bridge._native import Note

QUEUED_EVENTS = 32_768  # for each subscriber

_NAMES = {
    _native.EXPORTED: events.EXPORT,
    _native.IMPORTED: events.IMPORT,
    _native.COPIED_VIEW: events.FALLBACK,
    _native.CLOSED: events.CLOSE,
}
_MORE = int(zmq.SNDMORE)


class Publisher:
    """Borrows an XPUB socket, whose subscriptions tell it whether anyone listens."""

    def __init__(self, socket: zmq.Socket[bytes], ids: RefIds) -> None:
        self._socket = socket
        self._ids = ids
        self._seq = 0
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
        if self._topics - before:
            self.send_position()

    def send_position(self, stopping: bool = False) -> None:
        for topic in self._topics:
            if topic.startswith(events.POSITION_PREFIX):
                position = events.Position(self._seq, stopping)
                self._socket.send_multipart([topic, events.pack(position)])

    def publish_note(self, note: "Note", pid: int | None) -> None:
        kind, _, handle, started_ns, duration_ns, layout, reason = note
        extra = {"reason": reason.decode()} if reason else {}
        if kind == _native.COPIED_VIEW:
            extra["operation"] = "import"
        self.publish(
            _NAMES[kind], handle, decode_layout(layout), pid, started_ns, duration_ns, **extra
        )

    def publish(
        self,
        name: str,
        handle: int,
        layout: Layout,
        pid: int | None,
        started_ns: int,
        duration_ns: int | None = None,
        /,
        **extra: str,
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
        event = events.Event(
            name, self._seq, time.time() - elapsed_ns / 1e9, measurements, metadata
        )
        self._socket.send(name.encode(), _MORE)
        self._socket.send(events.pack(event))
