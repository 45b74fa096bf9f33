"""Answers the requests about names, channels and calls. No sockets, and no clock.

For a client that is not attached it takes the steps that an attached one takes for itself.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from bridge import _native
from bridge._native import Item, Region
from bridge.descriptor import Layout, make_labels
from bridge.errors import (
    BadRequest,
    CapacityExceeded,
    HandleNotFound,
    RequestFailed,
    channel_closed,
    request_failed,
)
from bridge.ref import check_name
from bridge.trace import Trace
from bridge.wire import messages as m
from bridge.worker import reports
from bridge.worker.channels import Channels, Member
from bridge.worker.fetches import Fetch
from bridge.worker.names import Names
from bridge.worker.sessions import Session
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers
from bridge.worker.waits import NoRoom, Unmet

T = TypeVar("T")


class Exchange:
    def __init__(
        self, store: Store, names: Names, transfers: Transfers, orphan_ttl_s: float | None
    ) -> None:
        self.channels = Channels(store.queues, orphan_ttl_s)
        self._store = store
        self._names = names
        self._transfers = transfers

    def answer(self, session: Session, request: Any, now: float) -> msgspec.Struct:
        channels, queues = self.channels, self._store.queues
        match request:
            case m.Lookup():
                return self._lookup(request)
            case m.Publish():
                self._transfers.give_name(session, self._unplaced(session, request.ref), now)
            case m.Open():
                member_id = (member := channels.open(session.id, request, now)).id
                session.remember(request.id, lambda now: self._leave(session, member_id, now))
                return self._port(session, member)
            case m.Leave():
                self._leave(session, request.channel, now)
            case m.Join():
                channels.join(member := channels.member(session.id, request.channel))
                return self._port(session, member)
            case m.AwaitGroups():
                found = channels.count_groups(channels.member(session.id, request.channel))
                if found < request.count:
                    raise Unmet(f"the channel has {found} of {request.count} groups")
            case m.Finish():
                queues.finish(channels.member(session.id, request.channel).channel.ticket)
            case m.Delete():
                channels.delete(channels.member(session.id, request.channel).channel.name)
                self._sweep(now)
            case m.Send():
                return self._send(session, request)
            case m.Answer():
                self._reply(session, request, now)
        return m.Done()

    def receive(
        self, session: Session, request: m.Receive, trace: Trace, fetch: Fetch | None, now: float
    ) -> tuple[m.Opened, Region]:
        """The item is the caller's from here on, even if it has more pieces."""
        store, post = self._store, self._store.post
        self._transfers.admit(session, request.reason)
        member = None if request.call else self.channels.member(session.id, request.channel)
        answers = member is not None and (request.serve or member.group is None)
        while True:
            if fetch is None:
                item = (
                    self._peek(member) if member else self._peek_reply(session, request.call or "")
                )
                fetch = Fetch.of_item(store, item, trace)
            assert fetch.item is not None
            with suppress(HandleNotFound):  # another receiver has had it while a GPU was at work
                region, item = fetch.on_host(now), fetch.item
                if self._run(post.claim, item, answers, session.id, 0) is not None:
                    break
            fetch = None
        if member is None:
            del session.calls[item.call]
        if item.is_failure:
            raise request_failed("failed", bytes(region).decode())
        opened, piece = self._transfers.deliver(session, request, fetch, region, False, now)
        if (call := item.call) and answers:
            if request.serve:
                opened.call = f"{call:x}"
                session.remember(request.id, lambda _: self._drop_call(session, call))
            else:
                self._drop_call(session, call)
        return opened, piece

    def hang_up(self, session: Session, call: int) -> None:
        if handle := session.calls.pop(call, None):
            self._store.post.hang_up(call, handle)

    def release(self, session: Session, now: float) -> None:
        """It has gone: end its part in every channel and call."""
        for call in list(session.calls):
            self.hang_up(session, call)
        self.channels.leave_all(session.id, now)
        self._store.queues.after_death(session.id)
        self._sweep(now)

    def expire(self, now: float) -> None:
        if self.channels.expire(now):
            self._sweep(now, "orphaned")

    def _sweep(self, now: float, reason: str = "dropped") -> None:
        self._store.catch_up(now)
        for handle in self._store.queues.strays():
            self._transfers.close(handle, reason, None, now)

    def _run(self, step: Callable[..., T], *arguments: Any) -> T:
        while True:
            try:
                return step(*arguments)
            except _native.RingFull:
                self._store.catch_up(self._store.settled_at)

    def _port(self, session: Session, member: Member) -> m.Port:
        port = self.channels.port(member)
        return (
            port if session.board is not None else m.Port(port.channel, port.depth, port.overflow)
        )

    def _leave(self, session: Session, member_id: int, now: float) -> None:
        if self.channels.leave(session.id, member_id, now):
            self._sweep(now)

    def _lookup(self, request: m.Lookup) -> m.Found:
        handle = self._names.handle_of(name := check_name(request.name, "name"))
        if not handle:
            raise Unmet(f"no handle has the name {name!r}")
        if (ref := reports.ref_of(self._store, handle)[0]).ref == request.newer_than:
            raise Unmet(f"the name {name!r} has no newer version")
        return m.Found(ref, self._names.place_of(name) if request.token else 0)

    def _unplaced(self, session: Session, ref_id: str) -> int:
        handle = self._store.ids.parse(ref_id)
        if self._store.keeper.descriptor(handle) is None:
            return 0  # its time to live has run out already
        if not self._store.queues.is_unplaced(handle, session.id):
            raise BadRequest(
                f"ref: {ref_id} is not a transient export of this client's, or was sent before"
            )
        return handle

    def _to_send(self, session: Session, ref_id: str) -> int:
        if not (handle := self._unplaced(session, ref_id)):
            raise HandleNotFound(f"no open handle {ref_id!r} to send")
        return handle

    def _send(self, session: Session, request: m.Send) -> m.Sent:
        post, channel = self._store.post, self.channels.member(session.id, request.channel).channel
        handle, sent = self._to_send(session, request.ref), False
        if not (call := request.request and post.open_call()) and request.request:
            raise CapacityExceeded(f"unattached clients may await {_native.CALLS_EACH} replies")
        try:
            for _ in range(2):
                if sent := self._run(post.send, channel.ticket, handle, call, 0):
                    break
                self._store.queues.listen(channel.ticket)
        except _native.ChannelClosed as closed:
            raise channel_closed(channel.name, str(closed)) from None
        finally:
            if call and not sent:
                post.hang_up(call, 0)
        if not sent:
            raise Unmet(f"channel {channel.name!r} is full")
        if not call:
            return m.Sent()
        session.calls[call] = handle
        session.remember(request.id, lambda _: self.hang_up(session, call))
        return m.Sent(f"{call:x}")

    def _peek(self, member: Member) -> Item:
        self.channels.join(member)
        port, name = self.channels.port(member), member.channel.name
        try:
            for _ in range(2):  # it may have come just before we listened
                if item := self._run(self._store.post.peek, port.queue, port.group, 0):
                    return item
                self._store.queues.listen(port.queue)
        except _native.ChannelClosed as closed:
            raise channel_closed(name, str(closed)) from None
        raise Unmet(f"channel {name!r} is empty")

    def _peek_reply(self, session: Session, call_id: str) -> Item:
        if (handle := session.calls.get(call := int(call_id, 16))) is None:
            raise RequestFailed(f"call: {call_id} has ended, or has outlasted its lease", "left")
        try:
            for _ in range(2):
                if item := self._run(self._store.post.peek_reply, call, handle, 0):
                    return item
                self._store.queues.listen_for_reply(call)
        except _native.CallEnded as ended:
            self.hang_up(session, call)
            raise request_failed(str(ended)) from None
        raise Unmet("the request has no reply")

    def _drop_call(self, session: Session, call: int) -> None:
        self._store.post.answer(call, session.id, 0, False)

    def _reply(self, session: Session, request: m.Answer, now: float) -> None:
        store, handle = self._store, 0
        if request.error is not None:
            text = request.error.encode()
            layout = Layout("dlpack", "uint8", (len(text),), len(text), "inline")
            labels = make_labels("worker", None, None, None, transient=True)
            with suppress(NoRoom, CapacityExceeded):  # the requester then learns only of a failure
                _, region = store.borrow(len(text), now)
                memoryview(region)[:] = text
                handle = store.seal(region, layout, labels, session.id, now)
        elif request.ref is not None:
            handle = self._to_send(session, request.ref)
        store.post.answer(int(request.call, 16), session.id, handle, request.error is not None)
