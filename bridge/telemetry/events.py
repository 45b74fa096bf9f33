"""What the worker publishes, and what a process is told of its own transfers."""

import time
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from bridge import _native
from bridge.common.policy import REBUILT
from bridge.ref import Ref
from bridge.wire.descriptor import Layout, decode_layout
from bridge.wire.messages import Direction, Rebuilt, Span

# Its type, client area, handle, start, duration, correlation id, layout, reason and thread, and
# whether its times are also a pair of marks.
ClientEvent = tuple[int, int, int, int, int, int, bytes, bytes, int, bool]

PREFIX = "bridge."
EXPORT = "bridge.zero_copy.export"
IMPORT = "bridge.zero_copy.import"
FALLBACK = "bridge.zero_copy.fallback"
CLOSE = "bridge.zero_copy.close"
SPILL = "bridge.disk.spill"
RESTORE = "bridge.disk.restore"
PERSIST = "bridge.disk.persist"
ON_DISK = (SPILL, RESTORE, PERSIST)
DROP = "bridge.channel.drop"
SET_ASIDE = "bridge.channel.set_aside"
IN_CHANNELS = (DROP, SET_ASIDE)
BUILD = "bridge.build"
NO_CALLS = (*ON_DISK, *IN_CHANNELS, BUILD)  # these are no client's export, import or close

# The reasons for which a group loses an item because somebody asked for that
_WANTED_DROPS = ("overflow", "deleted", "closed", "taken")

# Marks have a prefix and a `seq` of their own, so that only those who ask for them pay for them.
MARK_PREFIX = "mark."

# Subscribing to a topic that starts with this asks for `Position` messages on that topic.
POSITION_PREFIX = b"sync."


class Event(msgspec.Struct, frozen=True):
    """One transfer, close or pair of marks. A gap in `seq` shows a loss."""

    name: str
    seq: int
    time: float  # when the operation began, in seconds since the epoch
    measurements: dict[str, Any]
    metadata: dict[str, Any]


class Position(msgspec.Struct, frozen=True):
    """The last `seq` published: sent on subscribing, then every second."""

    seq: int
    stopping: bool = False
    mark_seq: int = 0


class Caller(NamedTuple):
    """The client that an event is about."""

    session: int = 0
    pid: int | None = None
    rank: int = -1


NOBODY = Caller()

pack = msgspec.msgpack.Encoder().encode
_unpack_event = msgspec.msgpack.Decoder(Event).decode
_unpack_position = msgspec.msgpack.Decoder(Position).decode
_NAMES = {
    _native.EXPORTED: EXPORT,
    _native.IMPORTED: IMPORT,
    _native.CLOSED: CLOSE,
    _native.DROPPED: DROP,
}


def unpack(topic: bytes, data: bytes) -> Event | Position:
    return _unpack_position(data) if topic.startswith(POSITION_PREFIX) else _unpack_event(data)


def is_copy(event: Event) -> bool:
    return event.name == FALLBACK or (event.name == EXPORT and event.metadata["route"] != "shared")


def operation_of(event: Event) -> str:
    """`export`, `import`, `close`, or else the last word of the event's name."""
    return str(event.metadata.get("operation") or event.name.rpartition(".")[2])


def epoch() -> float:
    """The time at which `now_ns` was zero."""
    return time.time() - _native.now_ns() / 1e9


def of_client_event(
    client_event: ClientEvent, seq: int, arena: str, caller: Caller, epoch_s: float
) -> Event:
    """There are three client events for each hand-off, so this is kept lean."""
    kind, _, handle, start_ns, duration_ns, correlation_id, layout, reason, thread, _ = client_event
    name, (size_bytes, fields) = _NAMES[kind], describe_encoded(layout)
    ref_id = f"{arena}{handle:016x}"
    metadata = {**fields, "ref": ref_id, "pid": caller.pid, "rank": caller.rank, "thread": thread}
    if reason:
        metadata["reason"] = reason.decode()
    if kind < _native.CLOSED:
        metadata["correlation_id"] = correlation_id
        if reason:
            name, metadata["operation"] = FALLBACK, name.rpartition(".")[2]
    measurements = {"duration_ms": duration_ns / 1e6, "bytes": size_bytes}
    return Event(name, seq, epoch_s + start_ns / 1e9, measurements, metadata)


def about_drop(channel: str, group: str | None, reason: str) -> dict[str, Any]:
    is_wanted = reason in _WANTED_DROPS
    return {"channel": channel, "group": group, "reason": reason, "wanted": is_wanted}


def span_of(client_event: ClientEvent, epoch_s: float) -> Span:
    kind, _, _, start_ns, duration_ns, correlation_id, layout, _, thread, _ = client_event
    start, size_bytes = epoch_s + start_ns / 1e9, describe_encoded(layout)[0]
    operation: Direction = "export" if kind == _native.EXPORTED else "import"
    end = start + duration_ns / 1e9
    return Span(correlation_id, operation, size_bytes, "cpu", None, thread, start, end)


def of_span(span: Span, seq: int, pid: int | None, rank: int) -> Event:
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
    return Event(MARK_PREFIX + span.operation, seq, span.start, measurements, metadata)


def just_ended(
    name: str, seq: int, started_ns: int, size_bytes: int, metadata: dict[str, Any]
) -> Event:
    elapsed_ns = _native.now_ns() - started_ns
    measurements = {"duration_ms": elapsed_ns / 1e6, "bytes": size_bytes}
    return Event(name, seq, time.time() - elapsed_ns / 1e9, measurements, metadata)


def about_rebuilt(report: Rebuilt) -> dict[str, Any]:
    """The metadata that its fallback has beyond that of its handle."""
    return {
        "operation": "rebuild",
        "reason": REBUILT,
        "part": report.part,
        "remedy": report.remedy,
        "correlation_id": report.correlation_id,
    }


def describe(handle: Layout | Ref, name: str | None) -> dict[str, Any]:
    fields = {key: getattr(handle, key) for key in ("kind", "device", "dtype", "shape", "route")}
    return fields if name is None else {**fields, "name": name}


@lru_cache(maxsize=1024)
def describe_encoded(encoded: bytes) -> tuple[int, dict[str, Any]]:
    layout = decode_layout(encoded)
    return layout.size_bytes, describe(layout, layout.name)
