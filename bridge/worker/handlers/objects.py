"""Closes and lists handles, and hears what readers have had to copy of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from bridge._native import now_ns
from bridge.errors import BadRequest
from bridge.ref import MAX_NAME_CHARACTERS, is_id
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY
from bridge.wire import messages as m
from bridge.wire.descriptor import decode_layout, make_ref
from bridge.wire.export_options import encode_key
from bridge.wire.manifest import NAMES_CACHE
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Step
from bridge.worker.sessions import Session
from bridge.worker.store.contents import python_type
from bridge.worker.store.handles import Journalling
from bridge.worker.store.transfers import Transfer
from bridge.worker.store.wait_queue import PendingRequest

_LISTING_BYTES = 4 << 20  # of details in one reply


class ObjectHandlers:
    def __init__(self, parts: Parts) -> None:
        self._store, self._journal, self._names = parts.store, parts.journal, parts.names
        self._sessions, self._publisher = parts.sessions, parts.publisher
        self._registry, self._has_disk = parts.registry, parts.disk is not None

    def close(self, request: m.Close, pending: PendingRequest, now: float) -> m.Closed:
        session = pending.session
        if request.unused:
            handle = self._names.handle_of(request.ref)
            if not (session and self._store.channel_admin.is_unplaced(handle, session.id)):
                return m.Closed()
        close = partial(self._close, request, session)
        return pending.resume_with(self._registry.remove(request.ref, close, now).result)

    def _close(self, request: m.Close, session: Session | None, now: float) -> m.Closed:
        handles = self._store.handles
        handle = self._names.handle_of(request.ref)
        closed = m.Closed()
        if request.describe and handles.describe(handle):
            closed = m.Closed(*handles.ref_of(handle)[:2])
        caller = self._sessions.caller_of(session)
        if not is_id(request.ref) and len(request.ref) <= MAX_NAME_CHARACTERS:
            # The other versions of a built value go with its name.
            handles.session.erase_cached(NAMES_CACHE, encode_key(request.ref))
        if not request.take:
            reason = "unreferenced" if request.unreferenced else "closed"
            return closed if self._registry.close(handle, reason, caller, now) else m.Closed()
        take = partial(self._registry.close, handle, "taken", caller, now)
        if not self.take_once(session, request, handle, take):
            raise self._names.not_found(request.ref)
        return closed

    def list(self, request: m.List, pending: PendingRequest, now: float) -> m.Listing:
        store, sessions = self._store, self._sessions
        if request.largest:
            handles = store.index.largest_handles(request.limit + 1)
        else:
            handles = store.index.handles_after(store.ids.parse(request.after), request.limit + 1)
        pids = {session.id: sessions.pid_of(session) for session in sessions if session.connected}
        pids |= sessions.producers.pids()
        has_folder = bool(self._registry.count_persisted())
        listing, size = m.Listing([], more=True), 0
        for handle in handles:
            if len(listing.entries) == request.limit or size > _LISTING_BYTES:
                return listing
            if (described := store.handles.describe(handle)) is None:  # it was corrupt
                store.index.reconcile(handle, now)
                continue
            layout, details, details_bytes = described
            size += details_bytes
            ref = make_ref(store.ids.format(handle), layout, details)
            due, pid = store.index.due(handle), pids.get(store.index.producer_of(handle))
            entry = m.Entry(ref, pid, None if math.isinf(due) else max(due - now, 0.0), layout.name)
            entry.channel = self._publisher.channels.get(store.admin.channel_of(handle))
            entry.python_type = python_type(layout)
            entry.shared_bytes = store.contents.shared_bytes(handle, layout)
            if self._has_disk:
                entry.spilled = any(block.is_spilled for block in store.residency.blocks_of(handle))
                entry.persisted = has_folder and self._registry.is_persisted(handle)
            listing.entries.append(entry)
        listing.more = bool(listing.entries) and len(handles) > request.limit
        return listing

    def rebuilt(self, request: m.Rebuilt, pending: PendingRequest, now: float) -> m.Done:
        handle = self._store.ids.parse(request.ref)
        try:
            layout = decode_layout(request.layout)
        except msgspec.DecodeError as error:
            raise BadRequest(f"layout: {error}") from None
        self._store.contents.learn(handle, request.shared_bytes)
        self._publisher.publish(
            events.FALLBACK,
            handle,
            msgspec.structs.replace(layout, size_bytes=request.copied_bytes),
            pending.session.caller,
            now_ns() - int(min(request.duration_s * 1e9, now_ns())),
            **events.about_rebuilt(request),
        )
        return m.Done()

    # For other handlers

    def evict(self, entries: Sequence[int], now: float) -> None:
        """Close those entries of caches. That is far quicker while nobody listens."""
        if not self._publisher.wanted:
            return self._store.index.evict_silently(entries, now)
        for handle in entries:
            self._registry.close(handle, "evicted", NOBODY, now)
        return None

    def take_once(
        self,
        session: Session | None,
        request: m.Close | m.Release,
        handle: int,
        take: Callable[[Journalling], object],
    ) -> bool:
        """True if this request, or an earlier copy of it, is the one that closed the handle."""
        journal, own_ids = self._journal, (session.id, session.former_id) if session else (0,)
        if any(own and journal.find(Step.TAKE, own, request) for own in own_ids):
            return True

        def journalled(close: Callable[[], bool]) -> bool:
            journal.begin(Step.TAKE, own_ids[0], request.id, handle)
            journal.end(is_taken := close())
            return is_taken

        return bool(take(journalled))

    def undo_export(self, session: Session, handle: int, now: float) -> None:
        """Unless it has been sent or named since."""
        if not self._store.channel_admin.is_placed(handle):
            self._registry.close(handle, "cancelled", session.caller, now)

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
