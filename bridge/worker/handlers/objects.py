"""Closes and lists handles."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from bridge._native import now_ns
from bridge.errors import HandleNotFound
from bridge.ref import is_id
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY, Caller
from bridge.wire import messages as m
from bridge.wire.descriptor import Layout
from bridge.wire.export_options import check_data_dir
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Step
from bridge.worker.sessions import Session
from bridge.worker.store.transfers import Transfer
from bridge.worker.store.wait_queue import PendingRequest

T = TypeVar("T")

_LISTING_BYTES = 4 << 20  # of details in one reply


class ObjectHandlers:
    def __init__(self, parts: Parts) -> None:
        self._store, self._journal, self._names = parts.store, parts.journal, parts.names
        self._sessions, self._publisher = parts.sessions, parts.publisher
        self._persistence = parts.disk.persistence if parts.disk else None

    def close(self, request: m.Close, pending: PendingRequest, now: float) -> m.Closed:
        closed, ref = self._close(request, pending.session, now), request.ref
        if (persistence := self._persistence) is None:
            return closed
        meant = self._store.ids.parse(ref) if is_id(ref) else ref
        return _after(lambda now: persistence.confirm_removal(meant, now), closed, pending, now)

    def _close(self, request: m.Close, session: Session | None, now: float) -> m.Closed:
        store = self._store
        handle, closed, started_ns = self._names.handle_of(request.ref), m.Closed(), now_ns()
        if request.unused and not (session and store.channel_admin.is_unplaced(handle, session.id)):
            return closed
        if request.describe and store.handles.describe(handle):
            closed = m.Closed(*store.handles.ref_of(handle)[:2])
        caller = self._sessions.caller_of(session)
        if not request.take:
            return closed if self.close_handle(handle, "closed", caller, now) else m.Closed()
        if layout := self.take_once(session, request, request.ref, now):
            self._publisher.publish(
                events.CLOSE, handle, layout, caller, started_ns, reason="taken"
            )
        return closed

    def list(self, request: m.List, pending: PendingRequest, now: float) -> m.Listing:
        store, sessions = self._store, self._sessions
        if request.largest:
            handles = store.index.largest_handles(request.limit + 1)
        else:
            handles = store.index.handles_after(store.ids.parse(request.after), request.limit + 1)
        pids = {session.id: sessions.pid_of(session) for session in sessions if session.connected}
        listing, size = m.Listing([], more=True), 0
        for handle in handles:
            if len(listing.entries) == request.limit or size > _LISTING_BYTES:
                return listing
            try:
                ref, name, details_bytes = store.handles.ref_of(handle)
            except HandleNotFound:  # it was corrupt
                store.index.reconcile(handle, now)
                continue
            size += details_bytes
            due, pid = store.index.due(handle), pids.get(store.index.producer_of(handle))
            entry = m.Entry(ref, pid, None if math.isinf(due) else max(due - now, 0.0), name)
            entry.channel = self._publisher.channels.get(store.admin.channel_of(handle))
            if self._persistence is not None:
                entry.spilled = any(block.is_spilled for block in store.residency.blocks_of(handle))
                entry.persisted = bool(store.channel_admin.persisted_in(handle))
            listing.entries.append(entry)
        listing.more = bool(listing.entries) and len(handles) > request.limit
        return listing

    # For other handlers

    def close_handle(self, handle: int, reason: str, caller: Caller, now: float) -> bool:
        """True if this call is the one that closed it."""
        started_ns = now_ns()
        if (layout := self._store.handles.close(handle, now)) is not None:
            self._publisher.publish(events.CLOSE, handle, layout, caller, started_ns, reason=reason)
        return layout is not None

    def evict(self, entries: Sequence[int], now: float) -> None:
        """Close those entries of caches. That is far quicker while nobody listens."""
        if not self._publisher.wanted:
            return self._store.index.close_silently(entries, now)
        for handle in entries:
            self.close_handle(handle, "evicted", NOBODY, now)
        return None

    def take_once(
        self, session: Session | None, request: m.Close | m.Release, ref: str, now: float
    ) -> Layout | None:
        """Close it, or raise if another has. None for a retry of a request that took it already."""
        journal, own_ids = self._journal, (session.id, session.former_id) if session else (0,)
        if any(own and journal.find(Step.TAKE, own, request) for own in own_ids):
            return None
        handle, taken = self._names.handle_of(ref), False
        if described := self._store.handles.describe(handle):
            journal.begin(Step.TAKE, own_ids[0], request.id, handle)
            journal.end(taken := self._store.handles.session.close(handle))
        if not (described and taken):
            raise self._names.not_found(ref)
        self._store.index.reconcile(handle, now)
        return described[0]

    def undo_export(self, session: Session, handle: int, now: float) -> None:
        """Unless it has been sent or named since."""
        if not self._store.channel_admin.is_placed(handle):
            self.close_handle(handle, "cancelled", session.caller, now)

    def give_name(self, caller: Caller, handle: int, now: float) -> None:
        """Unless it is to be persisted: `once_stored` then does that."""
        if (described := self._store.handles.describe(handle)) and not described[0].persist:
            self._names.publish(handle, lambda old, why: self.close_handle(old, why, caller, now))

    def once_stored(
        self, result: T, handle: int, layout: Layout, pending: PendingRequest, now: float
    ) -> T:
        """Gives the result of an export once the disk has its value, or has lost the old one."""
        persistence, name, caller = self._persistence, layout.name, pending.session.caller
        if layout.persist:
            check_data_dir(persistence is not None)
        if persistence is None or name is None:
            return result
        if layout.persist:
            return _after(
                lambda now: persistence.save(handle, name, caller, now), result, pending, now
            )
        return _after(lambda now: persistence.confirm_removal(name, now), result, pending, now)

    def publish_transfer(self, session: Session, transfer: Transfer, handle: int) -> None:
        trace = transfer.trace
        if transfer.span:
            trace.end(transfer.span, transfer.layout.size_bytes)
        self._publisher.publish(
            events.FALLBACK,
            handle,
            transfer.layout,
            session.caller,
            trace.started_ns,
            route="inline",
            operation=trace.operation,
            reason=transfer.reason,
            correlation_id=trace.id,
        )


def _after(check: Callable[[float], None], result: T, pending: PendingRequest, now: float) -> T:
    """For a request that has had its effect, and whose further attempts only repeat `check`."""

    def resume(now: float) -> T:
        check(now)
        return result

    pending.resume = resume
    return resume(now)
