"""Admits requests and keeps the table moving. The loop gives it frames and the time."""

from typing import TYPE_CHECKING

import msgspec
import zmq

from bridge.common.config import Settings
from bridge.common.policy import REASONS, Policy
from bridge.errors import (
    BadRequest,
    BridgeError,
    NotAuthorized,
    WorkerUnavailable,
    ZeroCopyUnavailable,
)
from bridge.telemetry.events import NOBODY
from bridge.telemetry.publisher import Publisher
from bridge.wire import encoding
from bridge.wire.operations import Rule, has_rule
from bridge.worker import guard
from bridge.worker.disk.directory import DataDir
from bridge.worker.eviction import Eviction
from bridge.worker.handlers.parts import Parts
from bridge.worker.handlers.table import Handlers
from bridge.worker.marks import WorkerMarks
from bridge.worker.net.connections import PeerConnection, check_descriptors, pid_of
from bridge.worker.net.replies import Envelope, Piece, Replies
from bridge.worker.recovery import values
from bridge.worker.recovery.checkpoint import Checkpoint
from bridge.worker.recovery.journal import Counter, Journal
from bridge.worker.recovery.replay import replay
from bridge.worker.registry.registry import Registry
from bridge.worker.sessions import Session, Sessions
from bridge.worker.store.caches import Caches
from bridge.worker.store.channels import Channels
from bridge.worker.store.drops import Drops
from bridge.worker.store.locks import Locks
from bridge.worker.store.names import Names
from bridge.worker.store.store import Store
from bridge.worker.store.wait_queue import GPU_POLL_S, PendingRequest, WaitQueue
from bridge.worker.store.waits import NoRoom, NotYet, OnDisk, Unmet

if TYPE_CHECKING:
    from bridge.worker.disk.disk import Disk


class Service:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        data_dir: DataDir | None,
        journal: Journal,
        checkpoint: Checkpoint,
        publisher: Publisher,
        urls: tuple[list[str], str | None],
        replies: Replies,
        now: float,
    ) -> None:
        self._store, self._publisher, self._replies = store, publisher, replies
        self._policy = policy = Policy(
            settings.max_bytes or store.capacity_bytes,
            settings.max_bytes or settings.device_capacity,
            worker=settings,
        )
        self._channels = Channels(
            store.channel_admin, checkpoint, Drops(store, publisher), settings.orphan_ttl_s
        )
        self._marks = WorkerMarks(publisher, policy.marks)
        self.sessions = Sessions(store, journal, checkpoint, settings, self._release)
        self.wait_queue = WaitQueue(store, self.sessions, self._attempt, self._make_room)
        self._locks, names = Locks(checkpoint), Names(store)
        self._caches = Caches(store, checkpoint, self._evict)
        self.disk: Disk | None = None
        if data_dir:
            from bridge.worker.disk import disk  # most workers need none of what it loads

            self.disk = disk.Disk(data_dir, store, publisher)
        persistence = self.disk.persistence if self.disk else None
        self._registry = Registry(store, names, journal, checkpoint, publisher, persistence)
        self._landing: set[int] = set()  # sessions that have gone, and keep their locks meanwhile
        self._parts = parts = Parts(
            settings,
            policy,
            store,
            journal,
            checkpoint,
            names,
            self._registry,
            self._channels,
            self.sessions,
            publisher,
            self._marks,
            self._locks,
            self._caches,
            self.disk,
        )
        self._handlers = Handlers(parts, self.wait_queue, self.poll, urls)
        self._eviction = Eviction(parts, self._evict)
        replay(parts, self._handlers, now)

    @property
    def stopping(self) -> bool:
        return self._handlers.stopping.is_stopping

    def stop(self) -> None:
        self._handlers.stopping.is_stopping = True

    def finish(self, now: float) -> None:
        """Once the loop has ended. Raises `StorageError` if some durable items are lost."""
        self._parts.journal.counters[Counter.STOPPING] = 1
        self.wait_queue.drop(lambda pending: pending.resume is None)  # no item may leave any more
        if self.disk:
            self.disk.finish_jobs(now)
        self.poll(now)
        try:
            self._handlers.stopping.finish(now)
        finally:
            if self.disk:
                self.disk.finish_jobs(now)
                self.disk.close()

    # From the loop

    def receive(
        self,
        envelope: Envelope,
        frame: zmq.Frame,
        header: bytes,
        piece: memoryview,
        connection: PeerConnection,
        now: float,
    ) -> None:
        try:
            request = encoding.decode_request(header)
        except BadRequest as error:
            self._replies.refuse(connection, envelope, encoding.request_id(header), error)
            return
        guard.for_peer("follow the table", self.poll, now)
        pending = PendingRequest(envelope, request, piece, connection, len(header) + len(piece))
        self._attempt(pending, now, frame)
        self.wait_queue.wake(now)

    def lose_connection(self, connection: PeerConnection, now: float) -> None:
        """A connection has closed. No item must go to a request that came through it."""
        self.wait_queue.drop(lambda pending: pending.connection is connection)
        self.sessions.lose_connection(connection, now)
        self.wait_queue.wake(now)

    def attach(self, pid: int | None) -> Session:
        if all(self._policy.fallback_reasons.values()):
            raise ZeroCopyUnavailable(f"on the worker, {REASONS['disabled']}", "disabled")
        check_descriptors()
        return self.sessions.attach(pid)

    def is_present(self, session: Session) -> bool:
        return self._store.admin.is_present(session.id)

    def remove(self, session: Session, now: float) -> None:
        guard.for_peer("follow the table", self.poll, now)  # its last events
        store, caller = self._store, self.sessions.caller_of(session)
        self.sessions.remove(session, now)
        for handle in store.index.pending_from(session.id) if store.devices.in_use else ():
            self._registry.close(handle, "abandoned", caller, now)

    def poll(self, now: float) -> bool:
        """Catch up with what clients did to the table. True if they had done anything."""
        store, sessions, publisher = self._store, self.sessions, self._publisher
        rescanned = self.wait_queue.rescan(now)
        polled = store.follower.poll(now, publisher.counters.is_on(now) or publisher.wanted)
        for batch in polled.events:
            callers = {area: sessions.caller_of(sessions.in_area(area)) for area in batch.areas()}
            guard.for_peer("count events", publisher.publish_client_events, batch, callers)
        for session in filter(None, map(sessions.in_area, polled.left)):
            sessions.disconnect(session, now)
        sessions.release_dead(now)
        self._handlers.channels.poll(now)
        for handle, reason in store.index.pop_due(now):
            self._expire(handle, reason, now)
        self._caches.poll(now)
        self._eviction.poll(now)
        has_moved = self.disk is not None and self.disk.poll(now)
        if self._registry.has_changes or self._landing:
            self._registry.poll(now)
            self._release_locks()
        self.wait_queue.retry(rescanned or has_moved or bool(polled.freed), now)
        if self._marks.is_pending:
            self._marks.publish()
        self.wait_queue.preallocate(now)
        if publisher.queue:
            guard.for_peer("publish events", publisher.queue.send_some)
        return polled.active

    def housekeeping(self, now: float) -> None:
        """End the leases that have lapsed, and take back preallocated blocks that lie unused."""
        store = self._store
        store.preallocation.housekeeping(now)
        self._eviction.housekeeping(now)
        if self.disk:
            self.disk.housekeeping(now)
        for ref_id in map(store.ids.format, corrupt := store.index.take_set_aside()):
            guard.log.error("handle %s was corrupt, and has been set aside", ref_id)
        if corrupt and self.disk:
            values.reload_damaged(self._parts, self.disk.persistence, now)
        self.wait_queue.wake(now, everyone=True)  # a client may have stopped before it woke us
        waiting = self.wait_queue.sessions()
        for session in self.sessions.lapsed(now):
            if session in waiting:
                self.sessions.renew(session.key)
            else:
                self.sessions.lapse(session, now)

    def next_due(self, now: float) -> float:
        """When `poll` must next run, if no client does anything."""
        store = self._store
        if store.follower.has_work or store.channel_admin.is_sweeping or self._caches.has_work:
            return now
        if self._eviction.has_work or (self.disk and self.disk.has_work):
            return now
        if self._marks.is_pending or self._registry.has_changes:
            return now + GPU_POLL_S
        return min(
            self.wait_queue.next_due(now),
            store.index.next_due,
            store.devices.next_due,
            self._channels.next_due,
            self.sessions.next_due,
            self._publisher.queue.next_due(now),
        )

    def is_idle(self) -> bool:
        # A GPU view, unlike one on the host, would not survive the worker.
        if self._store.devices.in_use:
            return False
        handles = len(self._store.index) - self._registry.count_persisted()
        held = handles or self._store.index.caches.entries or len(self._channels)
        held = held or len(self.wait_queue.asleep)
        return not (held or self.has_clients())

    def has_clients(self) -> bool:
        return bool(self.sessions.count() or self._publisher.wanted)

    def _release(self, session: Session, may_be_alive: bool, now: float) -> None:
        self._registry.call_off_all(session.id, now)
        self._landing.add(session.id)
        self._release_locks()
        self._handlers.channels.release(session, may_be_alive, now)

    def _release_locks(self) -> None:
        """A lock passes on only once its last holder's write has landed, or never will."""
        for session_id in [own for own in self._landing if not self._registry.is_landing(own)]:
            self._landing.remove(session_id)
            self._locks.leave_all(session_id)

    def _expire(self, handle: int, reason: str, now: float) -> None:
        channel = self._publisher.channels.get(self._store.admin.channel_of(handle))
        if self._registry.close(handle, reason, NOBODY, now) and channel:
            guard.log.warning(
                "an item of channel %r was %s before it was received", channel, reason
            )

    def _evict(self, entries: list[int], now: float) -> None:
        self._handlers.objects.evict(entries, now)

    def _make_room(self, no_room: NoRoom, now: float) -> bool:
        """What can be made again gives way first, since that takes no time."""
        if (space := no_room.space) is not self._store.allocator:
            return self._eviction.make_room_on_gpu(space, now)
        lacking = no_room.size_bytes + space.used_bytes - space.capacity_bytes
        lacking = lacking if lacking > 0 else no_room.size_bytes  # its gaps or the host are short
        if self._eviction.make_room(lacking, now):
            return True
        return self.disk is not None and self.disk.make_room(lacking, no_room, now)

    # Requests

    def _attempt(self, pending: PendingRequest, now: float, frame: zmq.Frame | None = None) -> None:
        """The request's `frame` comes with its first attempt."""
        request, to = pending.request, (pending.connection, pending.envelope, pending.request.id)
        try:
            if frame is not None:
                self._admit(pending, frame)
            if self.wait_queue.hold_back(pending, now):
                return None
            try:
                result, piece = self._answer(pending, now)
            except (NoRoom, NotYet, Unmet) as cause:
                return self.wait_queue.add(pending, cause, now)
            self.wait_queue.record_served(pending)
            return self._replies.send(*to, encoding.encode_result(request.id, result), piece)
        except BridgeError as error:
            return self._replies.refuse(*to, error)
        except Exception as error:
            failure = guard.report(f"answer a request of type {type(request).__name__}", error)
            return self._replies.refuse(*to, failure)

    def _answer(self, pending: PendingRequest, now: float) -> tuple[msgspec.Struct, Piece | None]:
        try:
            return self._handlers.answer(pending, now)
        except OnDisk as wanted:
            handle = wanted.handle
        assert self.disk is not None
        self.disk.restoring.require(handle)
        raise NotYet()

    def _admit(self, pending: PendingRequest, frame: zmq.Frame) -> None:
        request, connection = pending.request, pending.connection
        session = pending.session = self._session_of(pending)
        if session is None:
            return
        if session.area is None and connection not in session.connections:
            self.sessions.add_connection(
                session, connection, 0 if connection.is_remote else pid_of(frame)
            )
        session.rank = request.rank
        if session.is_overtaken(request.id, bool(request.retry), connection):
            raise BadRequest(f"id: request {request.id} has been retried on another connection")
        if session.area is None and has_rule(request, Rule.ATTACHED):
            raise NotAuthorized(
                "only an attached client may borrow memory; this request has no token"
            )
        if request.retry:
            self._handlers.admin.drop_request(session, request.id)

    def _session_of(self, pending: PendingRequest) -> Session | None:
        request = pending.request
        if request.retry not in ("", "unknown", self._store.ids.arena):
            raise WorkerUnavailable(
                "the worker has exited, and another has its place: connect again"
            )
        if pending.connection.is_remote and (request.token or has_rule(request, Rule.LOCAL)):
            raise NotAuthorized("only a local client may attach, or stop the worker")
        if request.token:
            return self.sessions.with_token(request.token)
        key = request.session or pending.envelope[0]
        session = self.sessions.renew(key)
        if session is None and (request.session or has_rule(request, Rule.SESSION)):
            return self.sessions.lease(key, request.pid or None, pending.connection)
        return session
