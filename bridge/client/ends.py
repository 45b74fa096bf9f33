"""A client's end of a channel: in the table if it is attached, and otherwise by requests.

Each method that takes `wait_s` gives None when that has run out.
"""

from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

from bridge import _native, interrupt
from bridge._native import Item, Region
from bridge.client.connection import Connection
from bridge.client.direct import Direct
from bridge.client.imports import Import, build
from bridge.client.pending import Incoming, Outgoing
from bridge.client.waiting import or_none
from bridge.descriptor import Details, Layout, decode_details, decode_layout
from bridge.errors import (
    BadRequest,
    BridgeError,
    CapacityExceeded,
    ChannelClosed,
    HandleNotFound,
    WaitTimeout,
    channel_closed,
    request_failed,
)
from bridge.telemetry import hooks
from bridge.trace import Trace
from bridge.wire import messages as m


class Parcel(NamedTuple):
    """An item that is ours, but not yet in its framework: the arguments of a `Convert`."""

    data: Any
    layout: Layout
    details: Details
    trace: Trace


# Only a death or a stop in mid-step leaves a sleeper on the table unwoken.
RECHECK_S = 0.25


class End:
    def __init__(self, connection: Connection, request: m.Open) -> None:
        self.name = request.name
        self.forks = connection.forks
        self.slice_s = connection.slice_s
        self._connection = connection
        self._transport = connection.transport
        self._request = copy(request)  # as it is before it has been sent
        self._open(request)

    def _open(self, request: m.Open) -> None:
        self._connection.keep_lease()
        try:
            self.port = self._transport.call(request, m.Port)
        except BaseException:
            self._transport.abandon(request)
            raise

    def ask(self, make: Any, result_type: Any = m.Done, **fields: Any) -> Any:
        """Make a request about this channel."""
        return self._as_member(
            lambda: self._transport.call(make(self.port.channel, **fields), result_type)
        )

    def _as_member(self, step: Any) -> Any:
        """After a lapse it opens the channel again, and raises only if something was lost."""
        port = self.port
        try:
            return step()
        except ChannelClosed as error:
            if error.reason not in ("left", "lapsed"):
                raise
            lapse = error
        if self.port is port:  # or another thread has done it
            self._open(copy(self._request))
            self._transport.notify(m.Leave(port.channel))
        if lapse.reason == "lapsed":
            raise ChannelClosed(f"{lapse}. The channel is open again", "lapsed")
        return step()

    def leave(self) -> None:
        if self.forks == self._connection.forks:
            self._transport.notify(m.Leave(self.port.channel))

    def send(self, handle: int, as_request: bool, outgoing: Outgoing, wait_s: float) -> int | None:
        """Gives the request's call, or zero."""
        ref_id = self._connection.ids.format(handle)

        def step() -> m.Sent | None:
            request = outgoing.note(m.Send(self.port.channel, ref_id, as_request, wait_s))
            return or_none(self._transport.call, request, m.Sent)

        if (sent := self._as_member(step)) is None:
            return None
        if call := int(sent.call or "0", 16):
            outgoing.calls.append(call)
        return call

    def withdraw(self, outgoing: Outgoing) -> None:
        """Close what was exported and not sent, and give up a request that was."""
        self._connection.abandon(outgoing)
        for handle in outgoing.handles:
            self._discard(handle)
            for call in outgoing.calls:
                self._hang_up(call, handle)

    def receive(self, incoming: Incoming, serve: bool, direct_arrays: bool, wait_s: float) -> Any:
        """An array or a `Parcel`."""

        def fetch() -> bool | None:
            request = m.Receive(self.port.channel, serve=serve, wait_s=wait_s)
            return or_none(self._fetch, request, incoming)

        while not (incoming.copy and self._confirm(incoming)):
            if not self._as_member(fetch):
                return None
        return self._parcel(*incoming.copy)

    def await_reply(self, call: int, request: int, direct_arrays: bool, wait_s: float) -> Any:
        incoming = Incoming()
        try:
            asking = m.Receive(call=f"{call:x}", wait_s=wait_s)
            return or_none(self._fetch, asking, incoming) and self._parcel(*incoming.copy)
        finally:
            self.give_up(incoming)

    def _fetch(self, request: m.Receive, incoming: Incoming) -> bool:
        """Copy an item, which the worker keeps until `_confirm`."""
        connection = self._connection
        connection.fall_back(reason := connection.obstacle("dlpack"))
        trace, request.keep = connection.trace("import"), True
        try:
            opened, *rest = connection.inline.fetch(request, trace, reason)
            incoming.release = m.Release(opened.receipt or "", take=True)
            incoming.call = int(opened.call or "0", 16)
            incoming.copy = opened.ref.ref, *rest, trace
        except WaitTimeout:
            raise
        except BaseException:
            self._transport.abandon(request)
            raise
        return True

    def _confirm(self, incoming: Incoming) -> bool:
        """False if this client's lease has lapsed meanwhile, and the item has gone elsewhere."""
        if release := incoming.release:
            release.retry = self._transport.arena if release.id else ""
            try:
                self._transport.call(release, m.Done)
            except HandleNotFound:
                incoming.clear()
                return False
            incoming.release = None
        return True

    def _parcel(
        self, ref_id: str, region: Region, layout: Layout, details: Details, trace: Trace
    ) -> Parcel:
        data = build(self._connection, ref_id, region, layout, details, None)
        if layout.uuid:
            from bridge.client.device.imports import Importer

            data = Importer(self._connection, ref_id, None, trace).inline(data, layout, True)
        return Parcel(data, layout, details, trace)

    def give_up(self, incoming: Incoming) -> None:
        """Nobody else is to have this item."""
        if incoming.release and self.forks == self._connection.forks:
            self._transport.notify(m.Release(incoming.release.receipt))
        incoming.clear()

    def _discard(self, handle: int) -> None:
        self._transport.notify(m.Close(self._connection.ids.format(handle), unused=True))

    def _hang_up(self, call: int, request: int) -> None:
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
        self.slice_s = RECHECK_S
        self._run, self._run_into, self._post = direct.run, direct.run_into, direct.post
        self._is_grouped = request.group is not None

    def send(self, handle: int, as_request: bool, outgoing: Outgoing, wait_s: float) -> int | None:
        self._transport.check_open()
        post, calls, call = self._post, outgoing.calls, 0
        if as_request and not (
            call := calls[0] if calls else self._run_into(calls, post.open_call)
        ):
            raise CapacityExceeded(f"a client may await {_native.CALLS_EACH} replies")
        try:
            return call if self._run(post.send, self.port.queue, handle, call, wait_s) else None
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None

    def receive(self, incoming: Incoming, serve: bool, direct_arrays: bool, wait_s: float) -> Any:
        if incoming.item:  # it was claimed by a call that was interrupted
            return self._take(incoming.item, incoming, direct_arrays)
        self._transport.check_open()
        if not self.port.group:
            self.port = self.ask(m.Join, m.Port)
        port, answers = self.port, serve or not self._is_grouped
        try:
            while item := self._run(self._post.peek, port.queue, port.group, wait_s):
                interrupt.check()
                incoming.item, incoming.call, wait_s = item, item.call if answers else 0, 0
                if (value := self._take(item, incoming, direct_arrays)) is not False:
                    return value
                incoming.clear()
        except _native.ChannelClosed as closed:
            raise channel_closed(self.name, str(closed)) from None
        finally:
            item = None  # an error's traceback must not keep it pinned
        return None

    def await_reply(self, call: int, request: int, direct_arrays: bool, wait_s: float) -> Any:
        self._transport.check_open()
        try:
            item = self._run(self._post.peek_reply, call, request, wait_s)
        except _native.CallEnded as ended:
            raise request_failed(str(ended)) from None
        if item and item.is_failure:
            message, item = bytes(item.opened[0]).decode(), None  # type: ignore[arg-type]
            raise request_failed("failed", message)
        value = self._take(item, Incoming(), direct_arrays) if item else False
        return None if value is False else value

    def _take(self, item: Item, incoming: Incoming, direct_arrays: bool) -> Any:
        """Claim it, and give an array or a `Parcel`. False if another receiver has won it."""
        connection, post, answers = self._connection, self._post, bool(incoming.call)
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
            return self._import_first(item, incoming, ref_id)
        trace = connection.trace("import")
        if (is_own := self._run(post.claim, item, answers, 0, trace.id)) is None:
            return False
        with trace.span(layout.size_bytes):
            region = source.as_writable() if is_own else source
            attachment = connection.direct.attachment if connection.direct else None
            data = build(connection, ref_id, region, layout, details, attachment)
        return Parcel(data, layout, details, trace)

    def _import_first(self, item: Item, incoming: Incoming, ref_id: str) -> Any:
        """An import from a GPU, or by requests, needs the handle to be open still."""
        claim = self._post.claim, item, bool(incoming.call), 0, 0
        try:
            if incoming.copy is None:
                incoming.copy = Import(self._connection, ref_id, None, False, convert=Parcel).run()
        except HandleNotFound:
            return False
        except BadRequest:  # nobody could open it, so it must not stay first in line
            self._run(*claim)
            raise
        return self._run(*claim) is not None and incoming.copy

    def _discard(self, handle: int) -> None:
        self._post.discard(handle)
        hooks.flush()

    def _hang_up(self, call: int, request: int) -> None:
        if call:
            self._post.hang_up(call, request)

    def reply(self, call: int, handle: int) -> None:
        self._run(self._post.answer, call, 0, handle, False)

    def drop(self, call: int) -> None:
        with suppress(BridgeError):
            if call and self.forks == self._connection.forks:
                self._run(self._post.answer, call, 0, 0, False)
