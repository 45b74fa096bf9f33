"""A client's end of a channel: in the table if it is attached, and otherwise by requests.

Each method that takes `wait_s` gives None when that has run out.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from bridge import _native, interrupt
from bridge._native import Item, Region
from bridge.client.connection import Connection
from bridge.client.direct import Direct
from bridge.client.imports import Import, build
from bridge.client.waiting import or_none
from bridge.descriptor import Details, Layout, decode_details, decode_layout
from bridge.errors import (
    BadRequest,
    BridgeError,
    CapacityExceeded,
    ChannelClosed,
    HandleNotFound,
    channel_closed,
    request_failed,
)
from bridge.trace import Trace
from bridge.wire import messages as m


class Parcel(NamedTuple):
    """An item that is ours, but not yet in its framework: the arguments of a `Convert`."""

    data: Any
    layout: Layout
    details: Details
    trace: Trace


Received = tuple[Any, int]  # an array or a Parcel, and the call to answer, if any


class End:
    def __init__(self, connection: Connection, request: m.Open) -> None:
        self.name = request.name
        self.forks = connection.forks
        self.slice_s = connection.slice_s
        self._connection = connection
        self._transport = connection.transport
        self._request = request
        self._open()

    def _open(self) -> None:
        self._connection.keep_lease()
        self.port = self._transport.call(self._request, m.Port)

    def ask(self, make: Any, result_type: Any = m.Done, **fields: Any) -> Any:
        """Make a request about this channel."""
        return self._as_member(
            lambda: self._transport.call(make(self.port.channel, **fields), result_type)
        )

    def _as_member(self, step: Any) -> Any:
        try:
            return step()
        except ChannelClosed as error:
            if error.reason != "left":
                raise
        self._open()  # this process was stopped for longer than its lease
        return step()

    def leave(self) -> None:
        if self.forks == self._connection.forks:
            self._transport.notify(m.Leave(self.port.channel))

    def send(self, handle: int, as_request: bool, wait_s: float) -> int | None:
        """Gives the request's call, or zero."""
        ref_id = self._connection.ids.format(handle)
        ask = partial(self.ask, m.Send, m.Sent, ref=ref_id, request=as_request, wait_s=wait_s)
        return int(sent.call or "0", 16) if (sent := or_none(ask)) else None

    def receive(self, serve: bool, direct_arrays: bool, wait_s: float) -> Received | None:
        received: Received | None = self._as_member(
            lambda: or_none(self._fetch, m.Receive(self.port.channel, serve=serve, wait_s=wait_s))
        )
        return received

    def await_reply(
        self, call: int, request: int, direct_arrays: bool, wait_s: float
    ) -> Received | None:
        return or_none(self._fetch, m.Receive(call=f"{call:x}", wait_s=wait_s))

    def _fetch(self, request: m.Receive) -> Received:
        connection = self._connection
        connection.fall_back(reason := connection.obstacle("dlpack"))
        trace, request.keep = connection.trace("import"), True
        opened, region, layout, details = connection.inline.fetch(request, trace, reason)
        try:
            data = build(connection, opened.ref.ref, region, layout, details, None)
            if layout.uuid:
                from bridge.client.device.imports import Importer

                data = Importer(connection, opened.ref.ref, None, trace).inline(data, layout, True)
        except BaseException:
            self.drop(int(opened.call or "0", 16))
            raise
        return Parcel(data, layout, details, trace), int(opened.call or "0", 16)

    def hang_up(self, call: int, request: int) -> None:
        self._transport.notify(m.Cancel(call=f"{call:x}"))

    def reply(self, call: int, handle: int) -> None:
        self._transport.call(m.Answer(f"{call:x}", self._connection.ids.format(handle)), m.Done)

    def fail(self, call: int, message: str) -> None:
        self._transport.call(m.Answer(f"{call:x}", error=message), m.Done)

    def drop(self, call: int) -> None:
        if call and self.forks == self._connection.forks:
            self._transport.notify(m.Answer(f"{call:x}"))


class AttachedEnd(End):
    def __init__(self, connection: Connection, request: m.Open, direct: Direct) -> None:
        super().__init__(connection, request)
        self.slice_s = 0.25  # only a death or a stop in mid-step leaves a sleeper unwoken
        self._run, self._post = direct.run, direct.post
        self._is_grouped = request.group is not None

    def send(self, handle: int, as_request: bool, wait_s: float) -> int | None:
        self._transport.check_open()
        post, call, sent = self._post, 0, False
        if as_request and not (call := self._run(post.open_call)):
            raise CapacityExceeded(f"a client may await {_native.CALLS_EACH} replies")
        try:
            sent = self._run(post.send, self.port.queue, handle, call, wait_s)
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None
        finally:
            if call and not sent:
                post.hang_up(call, 0)
        return call if sent else None

    def receive(self, serve: bool, direct_arrays: bool, wait_s: float) -> Received | None:
        self._transport.check_open()
        if not self.port.group:
            self.port = self.ask(m.Join, m.Port)
        port, answers = self.port, serve or not self._is_grouped
        try:
            while item := self._run(self._post.peek, port.queue, port.group, wait_s):
                interrupt.check()
                call, wait_s = item.call if answers else 0, 0
                if (value := self._take(item, bool(call), direct_arrays)) is False:
                    continue
                if call and not serve:
                    self.drop(call)
                return value, call if serve else 0
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None
        finally:
            item = None  # an error's traceback must not keep it pinned
        return None

    def await_reply(
        self, call: int, request: int, direct_arrays: bool, wait_s: float
    ) -> Received | None:
        self._transport.check_open()
        try:
            item = self._run(self._post.peek_reply, call, request, wait_s)
        except _native.CallEnded as ended:
            raise request_failed(str(ended)) from None
        if item and item.is_failure:
            message, item = bytes(item.opened[0]).decode(), None  # type: ignore[arg-type]
            raise request_failed("failed", message)
        value = self._take(item, False, direct_arrays) if item else False
        return None if value is False else (value, 0)

    def _take(self, item: Item, answers: bool, direct_arrays: bool) -> Any:
        """Claim it, and give an array or a `Parcel`. False if another receiver has won it."""
        connection, post = self._connection, self._post
        if direct_arrays:
            value = self._run(connection.lane.accept, post, item, answers)
            if value is not None:
                return value
        source, encoded, encoded_details = item.opened
        layout, details = decode_layout(encoded), decode_details(encoded_details)
        ref_id = connection.ids.format(item.handle)
        if (
            layout.uuid
            or connection.policy.obstacles[layout.kind]
            or not isinstance(source, Region)
        ):
            return self._import_first(item, answers, ref_id)
        trace = connection.trace("import")
        if (is_own := self._run(post.claim, item, answers, 0, trace.id)) is None:
            return False
        try:
            with trace.span(layout.size_bytes):
                region = source.as_writable() if is_own else source
                attachment = connection.direct.attachment if connection.direct else None
                data = build(connection, ref_id, region, layout, details, attachment)
        except BaseException:
            self.drop(item.call if answers else 0)
            raise
        return Parcel(data, layout, details, trace)

    def _import_first(self, item: Item, answers: bool, ref_id: str) -> Any:
        """An import from a GPU, or by requests, needs the handle to be open still."""
        try:
            parcel = Import(self._connection, ref_id, None, False, convert=Parcel).run()
        except HandleNotFound:
            return False
        except BadRequest:  # nobody could open it, so it must not stay first in line
            if self._run(self._post.claim, item, answers, 0, 0) is not None and answers:
                self.drop(item.call)
            raise
        return self._run(self._post.claim, item, answers, 0, 0) is not None and parcel

    def hang_up(self, call: int, request: int) -> None:
        self._post.hang_up(call, request)

    def reply(self, call: int, handle: int) -> None:
        self._run(self._post.answer, call, 0, handle, False)

    def drop(self, call: int) -> None:
        with suppress(BridgeError):
            if call:
                self._run(self._post.answer, call, 0, 0, False)
