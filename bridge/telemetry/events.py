"""What the worker publishes."""

from typing import Any

import msgpack
import msgspec

PREFIX = "bridge."
EXPORT = "bridge.zero_copy.export"
IMPORT = "bridge.zero_copy.import"
FALLBACK = "bridge.zero_copy.fallback"
CLOSE = "bridge.zero_copy.close"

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


pack = msgspec.msgpack.Encoder().encode  # the same bytes as msgpack's, in a quarter of the time


def unpack(topic: bytes, data: bytes) -> Event | Position:
    values = msgpack.unpackb(data)
    if topic.startswith(POSITION_PREFIX):
        return msgspec.convert(values, Position)
    return msgspec.convert(values, Event)
