"""An attached client's end of a channel, whose items it sends and receives in the table."""

from contextlib import suppress
from typing import cast

from bridge import _native
from bridge._native import Item, Progress, Region
from bridge.client.backends.request_channel import Incoming, Received, RequestChannel
from bridge.client.connection import Connection
from bridge.client.decoder import Decoder
from bridge.common import interrupt
from bridge.errors import BadRequest, BridgeError, HandleNotFound, channel_closed, request_failed
from bridge.wire import messages as m

# Only a death or a stop in mid-step leaves a sleeper on the table unwoken.
RECHECK_S = 0.25


class SharedMemoryChannel(RequestChannel):
    """Opening, finishing and failing a call are requests for it too."""

    def __init__(self, connection: Connection, request: m.Open, session: _native.Session) -> None:
        super().__init__(connection, request)
        self.slice_s = RECHECK_S
        self._session = session
        self._is_grouped = request.group is not None

    def send(self, progress: Progress, as_request: bool, wait_s: float) -> bool | None:
        try:
            return self._session.send(self.port.queue, as_request, progress, wait_s) or None
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None

    def withdraw(self, progress: Progress) -> None:
        self._transport.abandon_all(progress)
        self._session.withdraw(progress)

    def receive(self, incoming: Incoming, serve: bool, decoder: Decoder, wait_s: float) -> Received:
        if incoming.item:  # it was claimed by a call that was interrupted
            return self._take(incoming.item, incoming, decoder)
        if not self.port.group:
            self.port = self.ask(m.Join, m.Port)
        port, answers = self.port, serve or not self._is_grouped
        try:
            while item := self._session.peek(port.queue, port.group, wait_s):
                interrupt.check()
                incoming.item, incoming.call, wait_s = item, item.call if answers else 0, 0
                if received := self._take(item, incoming, decoder):
                    return received
                incoming.clear()
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None
        finally:
            item = None  # an error's traceback must not keep it pinned
        return None

    def await_reply(self, request: Progress, decoder: Decoder, wait_s: float) -> Received:
        try:
            item = self._session.peek_reply(request, wait_s)
        except _native.CallEnded as ended:
            raise request_failed(str(ended)) from None
        if item and item.is_failure:
            message, item = bytes(cast(Region, item.opened.buffers[0])).decode(), None
            raise request_failed("failed", message)
        return self._take(item, Incoming(), decoder) if item else None

    def _take(self, item: Item, incoming: Incoming, decoder: Decoder) -> Received:
        """None if another receiver has won it."""
        session, connection, answers = self._session, self._connection, bool(incoming.call)
        if (reader := decoder.for_item(item)).is_direct:
            return session.accept(item, answers, reader)
        try:  # an import from a GPU, or by requests, needs the handle to be open still
            if incoming.copy is None:
                as_it_is = Decoder(connection.context, lambda data: data)
                incoming.copy = connection.backend.load(
                    connection.context.ids.format(item.handle), False, as_it_is
                )
        except HandleNotFound:
            return None
        except BadRequest:  # nobody could open it, so it must not stay first in line
            session.claim(item, answers)
            raise
        return (decoder.convert(incoming.copy),) if session.claim(item, answers) else None

    def reply(self, call: int, handle: int) -> None:
        self._session.answer(call, handle)

    def drop(self, call: int) -> None:
        with suppress(BridgeError):
            if call and self.forks == self._connection.forks:
                self._session.answer(call, 0)
