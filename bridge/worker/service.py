"""Answers requests and keeps the table moving. The loop gives it frames and the time."""

import os

import msgspec
import zmq
from msgspec.structs import replace

from bridge import trace
from bridge.config import Settings, Switches
from bridge.errors import (
    BadRequest,
    BridgeError,
    NotAuthorized,
    WorkerUnavailable,
    ZeroCopyUnavailable,
)
from bridge.policy import REASONS, Policy
from bridge.telemetry.events import NOBODY
from bridge.telemetry.publisher import Publisher
from bridge.trace import Operation, Sink, Trace
from bridge.wire import codec
from bridge.wire import messages as m
from bridge.worker import guard, reports
from bridge.worker.backlog import GPU_POLL_S, Backlog, Call
from bridge.worker.exchange import Exchange
from bridge.worker.facts import Facts
from bridge.worker.journal import Journal
from bridge.worker.links import Link, check_descriptors, pid_of
from bridge.worker.loans import Loans
from bridge.worker.names import Names
from bridge.worker.recovery import recover
from bridge.worker.replies import Piece, Replies, Route
from bridge.worker.sessions import Session, Sessions
from bridge.worker.store import Store
from bridge.worker.transfers import Transfers
from bridge.worker.waits import NoRoom, NotYet, Unmet

_ROUNDS_FOR_STATS = 4  # a close, the release that follows it, and a few slices of either

_SESSIONLESS = (
    m.Hello,
    m.Ping,
    m.Bye,
    m.Stop,
    m.GetStats,
    m.GetActivity,
    m.List,
    m.Close,
    m.Cancel,
    m.Marks,
    m.Lookup,
    m.ListChannels,
)


class Service:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        journal: Journal,
        facts: Facts,
        publisher: Publisher,
        events: list[str],
        listen: str | None,
        replies: Replies,
        now: float,
    ) -> None:
        """`events` has the URL for local subscribers, and then any for remote ones."""
        self._events = events
        self.stopping = False
        self._store = store
        self._publisher = publisher
        self._replies = replies
        self._policy = Policy(
            settings.max_bytes or store.capacity_bytes,
            settings.max_bytes or settings.device_capacity,
            worker=settings,
        )
        self._names = names = Names(store)
        self._transfers = Transfers(
            store, journal, names, self._policy, publisher, settings.max_frame_bytes
        )
        self._exchange = Exchange(
            store, journal, facts, names, self._transfers, settings.orphan_ttl_s
        )
        self.sessions = Sessions(store, journal, facts, settings.lease_s, self._exchange.release)
        self._loans = Loans(store, self._policy)
        self.backlog = Backlog(store, self.sessions, self._attempt)
        self._marked = False  # whether the worker's own recorder may have something to drain
        self._welcome = m.Welcome(
            m.VERSION,
            os.getpid(),
            store.ids.arena,
            store.capacity_bytes,
            self._policy.max_bytes,
            settings.max_frame_bytes,
            settings.lease_s,
            Switches(**{name: getattr(settings, name) for name in Switches.__struct_fields__}),
            events[0],
            self._policy.device_max_bytes,
            listen,
        )
        recover(store, journal, facts, self.sessions, names, self._transfers, self._exchange, now)

    # From the loop

    def receive(
        self,
        route: Route,
        frame: zmq.Frame,
        header: bytes,
        piece: memoryview,
        link: Link,
        now: float,
    ) -> None:
        try:
            request = codec.decode_request(header)
        except BadRequest as error:
            self._replies.refuse(link, route, codec.request_id(header), error)
            return
        guard.for_peer("follow the table", self.settle, now)
        self._attempt(Call(route, request, piece, link, len(header) + len(piece)), now, frame)
        self.backlog.wake(now)

    def lose_link(self, link: Link, now: float) -> None:
        """A connection has closed. No item must go to a request that came through it."""
        self.backlog.drop(lambda call: call.link is link)
        self.sessions.lose_link(link, now)
        self.backlog.wake(now)

    def attach(self, pid: int | None) -> Session:
        if all(self._policy.obstacles.values()):
            raise ZeroCopyUnavailable(f"on the worker, {REASONS['disabled']}", "disabled")
        check_descriptors()
        return self.sessions.attach(pid)

    def remove(self, session: Session, now: float) -> None:
        guard.for_peer("follow the table", self.settle, now)  # its last notes
        store, caller = self._store, self.sessions.caller_of(session)
        self.sessions.remove(session, now)
        for handle in store.table.pending_from(session.id) if store.devices.in_use else ():
            self._transfers.close(handle, "abandoned", caller, now)

    def settle(self, now: float) -> bool:
        """Catch up with what clients did to the table. True if they had done anything."""
        store = self._store
        rescanned = self.backlog.rescan(now)
        settled = store.settle(now, self._publisher.tally.is_on(now) or self._publisher.wanted)
        if notes := settled.notes:
            boards, sessions = {note[1] for note in notes}, self.sessions
            callers = {board: sessions.caller_of(sessions.on_board(board)) for board in boards}
            guard.for_peer("publish events", self._publisher.publish_notes, notes, callers)
        for session in filter(None, map(self.sessions.on_board, settled.left)):
            self.sessions.disconnect(session, now)
        self.sessions.release_dead(now)
        self._exchange.settle(now)
        for handle, reason in store.table.pop_due(now):
            self._transfers.close(handle, reason, NOBODY, now)
        self.backlog.retry(rescanned or bool(settled.freed), now)
        if self._marked:
            self._publish_marks()
        self.backlog.restock(now)
        return settled.active

    def _expect_marks(self) -> None:
        self._marked = True

    def _publish_marks(self) -> None:
        self._marked = False
        if trace.recorder.counts()[0]:
            self._marked = True
        spans, lost = trace.drain()
        self._publisher.publish_spans([], lost, None, -1)
        for rank, ranks_own in spans.items():
            self._publisher.publish_spans(ranks_own, 0, os.getpid(), int(rank))

    def tidy(self, now: float) -> None:
        """End the leases that have lapsed, and the advance loans that lie unused."""
        self._store.advance.tidy(now)
        self._store.queues.trim_returns()
        for ref_id in map(self._store.ids.format, self._store.table.take_set_aside()):
            guard.log.error("handle %s was corrupt, and has been set aside", ref_id)
        self.backlog.wake(now, everyone=True)  # a client may have stopped before it could wake us
        waiting = self.backlog.sessions()
        for session in self.sessions.lapsed(now):
            if session in waiting:
                self.sessions.renew(session.key)
            else:
                self.sessions.lapse(session, now)

    def next_due(self, now: float) -> float:
        """When `settle` must next run, if no client does anything."""
        if self._store.unsettled or self._store.queues.is_sweeping:
            return now
        if self._marked:
            return now + GPU_POLL_S
        store, channels = self._store, self._exchange.channels
        return min(
            self.backlog.next_due(now),
            store.table.next_due,
            store.devices.next_due,
            channels.next_due,
            self.sessions.next_due,
        )

    def is_idle(self) -> bool:
        # A GPU view, unlike one on the host, would not survive the worker.
        if self._store.devices.in_use:
            return False
        held = len(self._store.table) or len(self._exchange.channels) or self.backlog.asleep
        return not (held or self.sessions.count() or self._publisher.wanted)

    # Requests

    def _attempt(self, call: Call, now: float, frame: zmq.Frame | None = None) -> None:
        """The request's `frame` comes with its first attempt."""
        request = call.request
        try:
            if frame is not None:
                self._admit(call, frame)
            if self.backlog.hold_back(call, now):
                return None
            try:
                result, piece = self._answer(call, now)
            except (NoRoom, NotYet, Unmet) as cause:
                return self.backlog.add(call, cause, now)
            self.backlog.note_served(call)
            reply = codec.encode_result(request.id, result)
            return self._replies.send(call.link, call.route, request.id, reply, piece)
        except BridgeError as error:
            return self._replies.refuse(call.link, call.route, request.id, error)
        except Exception as error:
            failure = guard.report(f"answer a request of type {type(request).__name__}", error)
            return self._replies.refuse(call.link, call.route, request.id, failure)

    def _admit(self, call: Call, frame: zmq.Frame) -> None:
        session = call.session = self._session_of(call)
        if session is None:
            return
        if session.board is None and call.link not in session.links:
            self.sessions.note_link(session, call.link, 0 if call.link.is_remote else pid_of(frame))
        request = call.request
        session.rank = request.rank
        if session.is_overtaken(request.id, bool(request.retry), call.link):
            raise BadRequest(f"id: request {request.id} has been retried on another connection")
        if request.retry:
            self._forget(session, request.id)

    def _session_of(self, call: Call) -> Session | None:
        request = call.request
        if request.retry not in ("", "unknown", self._store.ids.arena):
            raise WorkerUnavailable(
                "the worker has exited, and another has its place: connect again"
            )
        if call.link.is_remote and (request.token or isinstance(request, m.Stop)):
            raise NotAuthorized("only a local client may attach, or stop the worker")
        if request.token:
            return self.sessions.with_token(request.token)
        key = request.session or call.route[0]
        session = self.sessions.renew(key)
        if session is None and (request.session or not isinstance(request, _SESSIONLESS)):
            return self.sessions.lease(key, request.pid or None, call.link)
        return session

    def _answer(self, call: Call, now: float) -> tuple[msgspec.Struct, Piece | None]:
        store, session = self._store, call.session
        match request := call.request:
            case m.Loan():
                lent = self._loans.lend(session, request, now)
                self.backlog.restock(now)  # before the reply, so that its slots are there
                return lent, None
            case m.Reserve():
                return self._loans.reserve(session, request, now), None
            case m.GetSegment():
                return self._loans.segment(session, request), None
            case m.Download():
                traced = self._trace("import", request)
                return self._loans.download(session, request, traced, call.progress, now), None
            case m.Export():
                traced = self._trace("export", request)
                return self._transfers.export(session, request, call.piece, traced, now), None
            case m.Write():
                return self._transfers.write(session, request, call.piece, now), None
            case m.Import():
                traced = self._trace("import", request)
                return self._transfers.open(session, request, traced, call.progress, now)
            case m.Read():
                return self._transfers.read(session, request, now)
            case m.Receive():
                traced = self._trace("import", request)
                return self._exchange.courier.receive(session, request, traced, call.progress, now)
            case m.Hello():
                if request.stays:
                    check_descriptors()
                return replace(self._welcome, telemetry=self._events[-call.link.is_remote]), None
            case m.GetStats():
                for _ in range(_ROUNDS_FOR_STATS):
                    if store.unsettled or store.queues.is_sweeping:
                        self.settle(now)
                totals = (len(store.table), store.used_bytes(now), store.capacity_bytes)
                return m.Stats(*totals, self.sessions.count(), store.devices.stats()), None
            case m.List():
                return reports.listing(store, self.sessions, request, now), None
            case m.GetActivity():
                found = reports.activity(store, self.sessions, self._publisher.tally, request, now)
                return replace(found, waiting=len(self.backlog.calls())), None
            case m.ListChannels():
                return m.ChannelListing(self._exchange.channels.listing(now)), None
            case m.Close():
                return self._close(session, request, now), None
            case m.Marks() if self._policy.marks:
                self._publisher.publish_spans(
                    request.spans, request.lost, request.pid or None, request.rank
                )
            case m.Cancel() if session:
                self._cancel(session, request, now)
            case m.Bye() if session and session.board is None:
                self.sessions.remove(session, now)
            case m.Stop():
                self.stopping = True
            case _:
                return self._exchange.answer(session, request, now), None
        return m.Done(), None

    def _close(self, session: Session | None, request: m.Close, now: float) -> m.Closed:
        store, caller = self._store, self.sessions.caller_of(session)
        handle, closed = self._names.handle_of(request.ref), m.Closed()
        if request.unused and not (session and store.queues.is_unplaced(handle, session.id)):
            return closed
        if request.describe and store.describe(handle):
            closed = m.Closed(*reports.ref_of(store, handle)[:2])
        if request.take:
            self._transfers.take(session, request, caller, now)
        elif not self._transfers.close(handle, "closed", caller, now):
            return m.Closed()
        return closed

    def _trace(
        self, operation: Operation, request: m.Export | m.Import | m.Download | m.Receive
    ) -> Trace:
        marked = request.marks and self._policy.marks and self._publisher.marks_wanted
        sink = Sink(str(request.rank), self._expect_marks) if marked else None
        return Trace(operation, sink, request.correlation_id)

    def _forget(self, session: Session, request_id: int | None) -> None:
        """Drop what is in progress for that request."""
        session.transfers = {k: t for k, t in session.transfers.items() if t.request != request_id}
        self.backlog.drop(lambda call: call.session is session and call.request.id == request_id)

    def _cancel(self, session: Session, request: m.Cancel, now: float) -> None:
        self._forget(session, request.request)
        if (transfer := session.transfers.pop(request.transfer or 0, None)) and transfer.undo:
            transfer.undo(now)
        if request.call:
            self._exchange.courier.hang_up(session, int(request.call, 16))
        if request.request is not None and (undo := session.undo.pop(request.request, None)):
            undo(now)
