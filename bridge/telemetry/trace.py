"""A transfer's correlation id, and the marks that it puts on the stream that does its work.

These marks have a recorder of their own, so that draining them never takes a user's events.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from bridge._native import Device, Recorder, next_id, now_ns
from bridge.errors import DeviceError, DeviceMemoryError
from bridge.wire.messages import Direction, Span

_MAX_UNPAIRED = 1 << 16
# A stream's queue holds about a thousand calls, and the next one blocks. Marks are dropped first.
_MAX_PENDING = 256

recorder = Recorder.create(_MAX_PENDING)


class Gpu(Protocol):
    @property
    def native(self) -> Device: ...
    @property
    def name(self) -> str: ...


class Sink(NamedTuple):
    name: str  # under which `drain` returns its spans
    expect: Callable[[], None]  # called for each span


class _State:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.starts: dict[str | int, float] = {}
        self.refused = 0  # marks that the driver would not queue
        self.reported = 0


_state = _State()
os.register_at_fork(after_in_child=_state.reset)


class Trace:
    """One export or import. With no sink it makes no marks."""

    __slots__ = ("id", "operation", "sink", "started_ns")

    def __init__(self, operation: Direction, sink: Sink | None, correlation_id: int = 0) -> None:
        self.started_ns = now_ns()
        self.id = correlation_id or next_id()
        self.operation = operation
        self.sink = sink

    def start(self, gpu: Gpu | None = None, stream: int = 0) -> int:
        key = next_id()
        _mark(gpu, stream, "start", key, None, None)
        return key

    def end(self, key: int, size_bytes: int, gpu: Gpu | None = None, stream: int = 0) -> None:
        assert self.sink is not None
        numbers = {
            "id": self.id,
            "bytes": size_bytes,
            "stream": stream if gpu else -1,
            "thread": threading.get_native_id(),
        }
        texts = {"device": gpu.name if gpu else "cpu", "sink": self.sink.name}
        _mark(gpu, stream, self.operation, key, texts, numbers)
        self.sink.expect()

    @contextmanager
    def span(self, size_bytes: int, gpu: Gpu | None = None, stream: int = 0) -> Iterator[None]:
        """Marks the stream before and after what the block queues on it."""
        if self.sink is None:
            yield
            return
        key = self.start(gpu, stream)
        yield
        self.end(key, size_bytes, gpu, stream)


def _mark(
    gpu: Gpu | None,
    stream: int,
    name: str,
    key: int,
    texts: dict[str, str] | None,
    numbers: dict[str, int] | None,
) -> None:
    try:
        recorder.record(gpu.native if gpu else None, stream, name, key, texts, numbers)
    except (DeviceError, DeviceMemoryError):  # telemetry never fails a transfer
        _state.refused += 1


def drain() -> tuple[dict[str, list[Span]], int]:
    """The spans that have ended, by sink, and about how many were lost. For one thread only."""
    state = _state
    spans: dict[str, list[Span]] = defaultdict(list)
    for name, key, time, texts, numbers in recorder.drain():
        if name == "start":
            state.starts[key] = time
        elif (start := state.starts.pop(key, None)) is not None:
            stream = numbers["stream"]
            span = Span(
                numbers["id"],
                "export" if name == "export" else "import",
                numbers["bytes"],
                texts["device"],
                None if stream < 0 else stream,
                numbers["thread"],
                start,
                time,
            )
            spans[texts["sink"]].append(span)
    if len(state.starts) > _MAX_UNPAIRED:  # those of failed transfers never get an end
        state.starts = dict(list(state.starts.items())[-_MAX_UNPAIRED // 2 :])
    _, _, dropped, lost = recorder.counts()
    missing = dropped + lost + state.refused - state.reported
    state.reported += missing
    return spans, (missing + 1) // 2
