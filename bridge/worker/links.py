"""Which ZeroMQ connections are up, so that a peer's death is known before its lease runs out."""

from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

from bridge.wire.sockets import has_message

_SOURCE = int(zmq.SRCFD)


class Links:
    """A link is the descriptor of one connection to the router."""

    def __init__(
        self, router: zmq.Socket[bytes], events: zmq.Socket[bytes], on_close: Callable[[int], None]
    ) -> None:
        self._events = events
        self._on_close = on_close
        self._up: set[int] = set()
        events.setsockopt(zmq.RCVHWM, 0)  # a full queue would stop ZeroMQ's own thread
        router.monitor("inproc://links", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        events.connect("inproc://links")

    def follow(self) -> None:
        while has_message(self._events):
            event = recv_monitor_message(self._events)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._up.add(int(event["value"]))
            else:
                self._up.discard(link := int(event["value"]))
                self._on_close(link)

    def link_of(self, frame: zmq.Frame) -> int:
        link = frame.get(_SOURCE)
        assert isinstance(link, int)
        return link

    def recheck(self, link: int) -> None:
        """A message may still be queued when its connection has gone."""
        if link not in self._up:
            self._on_close(link)
