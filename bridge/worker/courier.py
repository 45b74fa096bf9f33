"""Sends, receives and replies on behalf of clients that are not attached. No sockets, no clock.

It takes the steps that an attached client takes for itself, and records each in the journal.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from bridge import _native
from bridge._native import Item, Region
from bridge.descriptor import Labels, Layout, encode, make_labels
from bridge.errors import (
    CapacityExceeded,
    HandleNotFound,
    RequestFailed,
    channel_closed,
    request_failed,
)
from bridge.trace import Trace
from bridge.wire import messages as m
from bridge.worker.channels import Channels, Member
from bridge.worker.facts import Facts
from bridge.worker.fetches import Fetch
from bridge.worker.journal import Journal, Step
from bridge.worker.replies import Piece
from bridge.worker.sessions import Session
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers
from bridge.worker.waits import NoRoom, Unmet

T = TypeVar("T")


class Courier:
    def __init__(
        self, store: Store, journal: Journal, facts: Facts, channels: Channels, transfers: Transfers
    ) -> None:
        self._facts = facts
        self._store = store
        self._journal = journal
        self._channels = channels
        self._transfers = transfers

    def send(self, session: Session, request: m.Send) -> m.Sent:
        if before := self._journal.find(Step.SEND, session.former_id, request):
            return m.Sent(f"{before[1]:x}" if before[1] else None)  # its call has lapsed since
        if done := self._journal.find(Step.SEND, session.id, request):
            handle, call = done[:2]
        else:
            channel = self._channels.member(session.id, request.channel).channel
            handle = self._to_send(session, request.ref)
            try:
                call = _or_sleep(
                    partial(self._try_send, session, request, channel.ticket, handle),
                    partial(self._store.queues.listen, channel.ticket),
                    f"channel {channel.name!r} is full",
                )
            except _native.ChannelClosed as closed:
                raise channel_closed(channel.name, str(closed)) from None
        if not call:
            return m.Sent()
        session.calls[call] = handle
        self._facts.save("call", call, (session.id, handle))
        session.remember(request.id, lambda _: self.hang_up(session, call))
        return m.Sent(f"{call:x}")

    def receive(
        self, session: Session, request: m.Receive, trace: Trace, fetch: Fetch | None, now: float
    ) -> tuple[m.Opened, Piece]:
        """A receipt keeps the item until its last piece has gone out, or until its release."""
        store = self._store
        self._transfers.admit(session, request.reason)
        done = self._journal.find(Step.RECEIVE, session.id, request)
        if done and (request.keep or store.is_ready(done[1])):
            handle, receipt, call = done[:3]
            fetch = Fetch.begin(store, store.ids.format(receipt), trace, 0, now)
            fetch.handle, fetch.ref_id = handle, store.ids.format(handle)
        else:
            fetch, receipt, call = self._claim_next(session, request, trace, fetch, now)
        undo = self.note_kept(session, request.id, receipt, call)
        region = fetch.on_host(now)
        if request.call:
            self.hang_up(session, int(request.call, 16), answered=True)
        if fetch.item and fetch.item.is_failure:
            raise request_failed("failed", bytes(region).decode())
        closes = 0 if request.keep else receipt
        opened, piece = self._transfers.deliver(session, request, fetch, region, closes, undo, now)
        if call and not request.serve:
            store.post.answer(call, session.id, 0, False)
        opened.call = f"{call:x}" if call and request.serve else None
        opened.receipt = store.ids.format(receipt) if request.keep else None
        return opened, piece

    def note_kept(
        self, session: Session, request: int, receipt: int, call: int
    ) -> Callable[[float], None]:
        """Gives the way to undo the request."""

        def undo(now: float) -> None:
            self.give_back(session, receipt, now)
            if call:
                self._store.post.answer(call, session.id, 0, False)

        if receipt:
            session.receipts.add(receipt)
        session.remember(request, undo)
        return undo

    def give_back(self, session: Session, receipt: int, now: float) -> None:
        """The item is next in line for its group again. A request or a reply just ends."""
        session.receipts.discard(receipt)
        if not self._store.queues.give_back(receipt):
            self._store.close(receipt, now)

    def release(self, session: Session, request: m.Release, now: float) -> None:
        session.receipts.discard(receipt := self._store.ids.parse(request.receipt))
        # Unless the session has lapsed, only the first try can have taken it, however long ago.
        is_repeat = request.retry and not session.former_id and not self._store.is_ready(receipt)
        if request.take and not is_repeat:
            self._transfers.take_once(session, request, request.receipt, now)
        else:
            self._store.close(receipt, now)

    def reply(self, session: Session, request: m.Answer, now: float) -> None:
        """Answering twice does no harm, so a retry needs no record."""
        store, call, handle = self._store, int(request.call, 16), 0
        if request.error is not None:
            return self._fail(session, call, request.error.encode(), now)
        if request.ref is not None and request.retry:
            handle = store.own_handle(request.ref, session.id, unplaced=False)
        elif request.ref is not None:
            handle = self._to_send(session, request.ref)
        store.post.answer(call, session.id, handle, False)
        return None

    def _fail(self, session: Session, call: int, text: bytes, now: float) -> None:
        store, journal, handle = self._store, self._journal, 0
        layout = Layout("dlpack", "uint8", (len(text),), len(text), "inline")
        labels = make_labels("worker", None, None, None, transient=True)
        with suppress(NoRoom, CapacityExceeded):  # the requester then learns only of a failure
            _, region = store.borrow(len(text), now)
            memoryview(region)[:] = text
            handle = store.seal(
                region,
                layout,
                labels,
                session.id,
                now,
                lambda own: journal.begin(Step.FAIL, session.id, 0, own, call),
            )
        store.post.answer(call, session.id, handle, True)
        journal.end(False)

    def hang_up(self, session: Session, call: int, answered: bool = False) -> None:
        if handle := session.calls.pop(call, None):
            self._store.post.hang_up(call, 0 if answered else handle)
            self._facts.save("call", call, None)

    def _run(self, step: Callable[..., T], *arguments: Any) -> T:
        while True:
            try:
                return step(*arguments)
            except _native.RingFull:
                self._store.catch_up(self._store.settled_at)

    def _to_send(self, session: Session, ref_id: str) -> int:
        if not (handle := self._store.own_handle(ref_id, session.id)):
            raise HandleNotFound(f"no open handle {ref_id!r} to send")
        return handle

    def _try_send(self, session: Session, request: m.Send, ticket: int, handle: int) -> int | None:
        post, sent = self._store.post, False
        if not (call := post.open_call() if request.request else 0) and request.request:
            raise CapacityExceeded(f"unattached clients may await {_native.CALLS_EACH} replies")
        self._journal.begin(Step.SEND, session.id, request.id, handle, call)
        try:
            sent = self._run(post.send, ticket, handle, call, 0)
        finally:
            if call and not sent:
                post.hang_up(call, 0)
            self._journal.end(sent)
        return call if sent else None

    def _claim_next(
        self, session: Session, request: m.Receive, trace: Trace, fetch: Fetch | None, now: float
    ) -> tuple[Fetch, int, int]:
        """Also gives its receipt, and the call that is now the session's to answer."""
        store = self._store
        member = None if request.call else self._channels.member(session.id, request.channel)
        while True:
            if fetch is None:
                found = self._peek(member) if member else self._peek_reply(session, request)
                fetch = Fetch.of_item(store, found, trace)
            try:
                region, item = fetch.on_host(now), fetch.item
            except HandleNotFound:  # another receiver has had it while a GPU was at work
                fetch = None
                continue
            assert item is not None
            call = item.call if member and (request.serve or member.group is None) else 0
            receipt = 0
            if not item.is_failure:
                receipt = self._seal_receipt(session, request, member, fetch, region, call, now)
            won = self._run(store.post.claim, item, bool(call), session.id, 0) is not None
            if receipt:
                if not won:
                    store.close(receipt, now)
                self._journal.end(won)
            if won:
                return fetch, receipt, call
            fetch = None

    def _seal_receipt(
        self,
        session: Session,
        request: m.Receive,
        member: Member | None,
        fetch: Fetch,
        region: Region,
        call: int,
        now: float,
    ) -> int:
        """A second handle, which keeps the item until its receiver says that it has it all."""
        store, item = self._store, fetch.item
        assert item is not None
        in_ring = member and not item.is_returned
        port = self._channels.port(member) if member and in_ring else m.Port(0, 0, "block")
        step = partial(self._journal.begin, Step.RECEIVE, session.id, request.id, fetch.handle)
        proof = call, port.queue, port.group, item.cursor
        labels = Labels(fetch.details, encode(fetch.details), None, True)
        receipt = store.seal(
            region, fetch.layout, labels, session.id, now, lambda own: step(own, *proof)
        )
        if member and not call:
            store.post.keep(receipt, item)
        return receipt

    def _peek(self, member: Member) -> Item:
        self._channels.join(member)
        port, name = self._channels.port(member), member.channel.name
        try:
            return _or_sleep(
                partial(self._run, self._store.post.peek, port.queue, port.group, 0),
                partial(self._store.queues.listen, port.queue),
                f"channel {name!r} is empty",
            )
        except _native.ChannelClosed as closed:
            raise channel_closed(name, str(closed)) from None

    def _peek_reply(self, session: Session, request: m.Receive) -> Item:
        if (handle := session.calls.get(call := int(request.call or "0", 16))) is None:
            raise RequestFailed(f"call: {call:x} has ended, or has outlasted its lease", "left")
        try:
            return _or_sleep(
                partial(self._run, self._store.post.peek_reply, call, handle, 0),
                partial(self._store.queues.listen_for_reply, call),
                "the request has no reply",
            )
        except _native.CallEnded as ended:
            self.hang_up(session, call)
            raise request_failed(str(ended)) from None


def _or_sleep(attempt: Callable[[], T | None], listen: Callable[[], int], why: str) -> T:
    if (result := attempt()) is None:
        seen = listen()
        if (result := attempt()) is None:  # it may have changed just before we listened
            raise Unmet(why, listen, seen)
    return result
