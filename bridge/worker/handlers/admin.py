"""Greets clients, ends their requests and leases, and reports on the worker."""

import os
from collections import Counter
from collections.abc import Callable

import msgspec

import bridge
from bridge._native import now_ns
from bridge.common.config import Switches
from bridge.wire import messages as m
from bridge.wire.descriptor import decode_layout
from bridge.wire.limits import VERSION
from bridge.wire.processes import is_running
from bridge.worker.handlers.channel_proxy import ChannelProxy
from bridge.worker.handlers.parts import Parts
from bridge.worker.net.connections import check_descriptors
from bridge.worker.recovery.journal import Counter as Kept
from bridge.worker.sessions import Session
from bridge.worker.store.wait_queue import PendingRequest, WaitQueue

_ROUNDS_FOR_STATS = 4  # a close, the release that follows it, and a few slices of either


class AdminHandlers:
    def __init__(
        self,
        parts: Parts,
        wait_queue: WaitQueue,
        proxy: ChannelProxy,
        poll: Callable[[float], object],
        urls: tuple[list[str], str | None],
    ) -> None:
        """`urls` are those for local and any remote subscribers, and any for remote clients."""
        self._parts, self._wait_queue, self._proxy, self._poll = parts, wait_queue, proxy, poll
        self._telemetry_urls, self._listen = urls

    def hello(self, request: m.Hello, pending: PendingRequest, now: float) -> m.Welcome:
        store, policy, settings = self._parts.store, self._parts.policy, self._parts.settings
        counters = self._parts.journal.counters
        is_local = not pending.connection.is_remote
        if request.stays:
            check_descriptors()
        return m.Welcome(
            VERSION,
            os.getpid(),
            store.ids.arena,
            store.capacity_bytes,
            policy.max_bytes,
            settings.max_frame_bytes,
            settings.lease_s,
            Switches(**{name: getattr(settings, name) for name in Switches.__struct_fields__}),
            self._telemetry_urls[-pending.connection.is_remote],
            policy.device_max_bytes,
            self._listen,
            self._parts.disk is not None,
            bridge.__version__,
            (now_ns() - counters[Kept.STARTED_NS]) / 1e9,
            counters[Kept.RESTARTS],
            is_local and is_running(request.process),
            msgspec.structs.asdict(settings) if is_local else {},
            keeps_versions=True,
        )

    def ping(self, request: m.Ping, pending: PendingRequest, now: float) -> m.Pong:
        sessions = self._parts.sessions
        if request.process and pending.session:
            sessions.set_process(pending.session, request.process)
        return m.Pong(sessions.producers.hear_from(request.process))

    def bye(self, request: m.Bye, pending: PendingRequest, now: float) -> m.Done:
        if pending.session and pending.session.area is None:
            pending.session.process = request.process
            self._parts.sessions.remove(pending.session, now)
        return m.Done()

    def cancel(self, request: m.Cancel, pending: PendingRequest, now: float) -> m.Done:
        if not (session := pending.session):
            return m.Done()
        self.drop_request(session, request.request)
        if request.request:
            session.record_cancel(request.request, pending.connection)
        if (transfer := session.transfers.pop(request.transfer or 0, None)) and transfer.undo:
            transfer.undo(now)
        if request.call:
            self._proxy.hang_up(session, int(request.call, 16))
        if request.request is not None and (undo := session.undo.pop(request.request, None)):
            undo(now)
        return m.Done()

    def drop_request(self, session: Session, request_id: int | None) -> None:
        """Drop what is in progress for that request."""
        session.transfers.drop_request(request_id)
        self._wait_queue.drop(
            lambda pending: pending.session is session and pending.request.id == request_id
        )

    def marks(self, request: m.Marks, pending: PendingRequest, now: float) -> m.Done:
        if self._parts.policy.marks:
            pid = request.pid or None
            self._parts.publisher.publish_spans(request.spans, request.lost, pid, request.rank)
        return m.Done()

    def stats(self, request: m.GetStats, pending: PendingRequest, now: float) -> m.Stats:
        store = self._parts.store
        self._catch_up(now)
        totals = (len(store.index), store.used_bytes(now), store.capacity_bytes)
        persisted = self._parts.registry.count_persisted()
        disk = self._parts.disk.stats(persisted) if self._parts.disk else None
        clients = self._parts.sessions.count()
        return m.Stats(*totals, clients, store.devices.stats(), disk, store.index.caches.used_bytes)

    def pinned(self, request: m.ListPinned, pending: PendingRequest, now: float) -> m.PinnedListing:
        store, sessions = self._parts.store, self._parts.sessions
        self._catch_up(now)
        found, count, pinned_bytes = store.index.pinned_blocks(request.limit)

        def pid_in(area: int) -> int:
            """The worker pins what it is sending or receiving for a client."""
            return (sessions.pid_of(own) or 0) if (own := sessions.in_area(area)) else os.getpid()

        blocks = [
            m.PinnedBlock(
                size_bytes,
                on_gpu,
                sorted({*map(pid_in, areas)}),
                (now_ns() - since_ns) / 1e9 if since_ns else None,
                store.ids.format(handle) if handle else None,
                decode_layout(layout).name if layout else None,
                self._parts.publisher.channels.get(channel),
            )
            for size_bytes, on_gpu, areas, since_ns, handle, layout, channel in found
        ]
        return m.PinnedListing(blocks, count, pinned_bytes)

    def _catch_up(self, now: float) -> None:
        store = self._parts.store
        for _ in range(_ROUNDS_FOR_STATS):
            if store.follower.has_work or store.channel_admin.is_sweeping:
                self._poll(now)

    def activity(self, request: m.GetActivity, pending: PendingRequest, now: float) -> m.Activity:
        index, sessions = self._parts.store.index, self._parts.sessions
        counters = self._parts.publisher.counters
        counters.keep(now, request.keep_s, {session.id for session in sessions})
        handles, held = Counter(index.handles_by_producer()), Counter[int]()
        for producer, _, size in index.bytes_by_producer():
            held[producer] += size
        pinned = {own.id: index.pinned_by(own.area) for own in sessions if own.area is not None}
        holders = [
            m.Holder(
                session.id,
                sessions.pid_of(session),
                any(connection.is_remote for connection in session.connections),
                handles.pop(session.id, 0),
                held.pop(session.id, 0),
                sum(size for _, size in pinned.get(session.id, ())),
                *counters.by_session.get(session.id, (0, 0, 0)),
            )
            for session in sessions
        ]
        if handles:
            holders.append(m.Holder(0, None, False, handles.total(), held.total(), 0, 0, 0))
        totals = (counters.transfers, counters.moved_bytes, counters.copied_bytes)
        fallbacks, waiting = dict(counters.fallbacks), len(self._wait_queue.requests())
        activity = m.Activity(
            counters.since_s, now, *totals, counters.latency(), fallbacks, holders, waiting
        )
        activity.saved_bytes = _saved_bytes(holders, pinned)
        return activity


def _saved_bytes(holders: list[m.Holder], pinned: dict[int, list[tuple[int, int]]]) -> int:
    """A block counts once for each process after the first that holds it."""
    held = {(holder.pid, block) for holder in holders for block in pinned.get(holder.client, ())}
    blocks = {block for _, block in held}
    return sum(size for _, (_, size) in held) - sum(size for _, size in blocks)
