"""The marks of the transfers that the worker makes on its clients' behalf."""

import os

from bridge.telemetry import trace
from bridge.telemetry.publisher import Publisher
from bridge.telemetry.trace import Sink, Trace
from bridge.wire import messages as m
from bridge.wire.messages import Direction


class WorkerMarks:
    def __init__(self, publisher: Publisher, is_allowed: bool) -> None:
        self._publisher, self._is_allowed = publisher, is_allowed
        self.is_pending = False  # the recorder may have something to drain

    def trace(
        self, direction: Direction, request: m.Export | m.Import | m.Download | m.Receive
    ) -> Trace:
        is_marked = request.marks and self._is_allowed and self._publisher.marks_wanted
        sink = Sink(str(request.rank), self._expect) if is_marked else None
        return Trace(direction, sink, request.correlation_id)

    def publish(self) -> None:
        self.is_pending = False  # first, since the driver's thread may set it
        if trace.recorder.counts()[0]:
            self.is_pending = True
        spans, lost = trace.drain()
        self._publisher.publish_spans([], lost, None, -1)
        for rank, ranks_own in spans.items():
            self._publisher.publish_spans(ranks_own, 0, os.getpid(), int(rank))

    def _expect(self) -> None:
        self.is_pending = True
