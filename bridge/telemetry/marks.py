"""Sends this process's marks to their workers, in the background.

It has connections of its own, so a mark that fires after its client has disconnected still arrives.
"""

import os
from contextlib import suppress

from bridge._native import process_rank
from bridge.common.background import Background
from bridge.common.endpoint import Address
from bridge.errors import BridgeError
from bridge.telemetry import trace
from bridge.wire.limits import MAX_SPANS
from bridge.wire.messages import Done, Marks
from bridge.wire.transport import Transport


class _Sender:
    def __init__(self) -> None:
        self._transports: dict[str, Transport] = {}
        self.addresses: dict[str, Address] = {}
        self._latest = ""  # the worker of the latest span, which is the one told of losses
        self._thread = Background("bridge-marks", self._send, _is_pending, on_idle=self._close)
        os.register_at_fork(after_in_child=self._close)

    def expect(self, url: str) -> None:
        self._latest = url
        self._thread.wake()

    def _send(self) -> bool:
        busy, latest = _is_pending(), self._latest
        by_worker, lost = trace.drain()
        if lost:
            by_worker.setdefault(latest, [])
        for url, spans in by_worker.items():
            with suppress(BridgeError):  # a worker that has gone has no subscribers either
                if url not in self._transports:
                    self._transports[url] = Transport(self.addresses[url], 0)
                for first in range(0, len(spans) or 1, MAX_SPANS):
                    missing = lost if url == latest and not first else 0
                    request = Marks(
                        spans[first : first + MAX_SPANS],
                        missing,
                        pid=os.getpid(),
                        rank=process_rank(),
                    )
                    self._transports[url].ask(request, Done)
        return busy

    def _close(self) -> None:
        while self._transports:
            self._transports.popitem()[1].close()


def _is_pending() -> bool:
    return bool(trace.recorder.counts()[0])


_sender = _Sender()


def sink_for(endpoint: Address) -> trace.Sink:
    _sender.addresses[url := endpoint.url] = endpoint
    return trace.Sink(url, lambda: _sender.expect(url))
