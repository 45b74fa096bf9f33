"""Lets one client at a time build a value, and keeps and finds what they have built."""

import time
from collections import OrderedDict
from functools import partial
from itertools import islice

from bridge._native import now_ns
from bridge.errors import BadRequest
from bridge.ref import check_handle_name
from bridge.telemetry import events
from bridge.wire import messages as m
from bridge.wire.descriptor import make_ref
from bridge.wire.export_options import check_data_dir, decode_key, encode_key
from bridge.wire.manifest import NAMES_CACHE, Manifest
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.registry.changes import Change
from bridge.worker.registry.versions import Move, Shelf, Versions
from bridge.worker.store.contents import python_type
from bridge.worker.store.locks import Claim
from bridge.worker.store.wait_queue import PendingRequest, WaitQueue
from bridge.worker.store.waits import Unmet

_SCOPE = "build"
_REMEMBERED_FAMILIES = 1024


class BuildHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers, wait_queue: WaitQueue) -> None:
        self._parts = parts
        self._store = parts.store
        self._locks = parts.locks
        self._objects = objects
        self._wait_queue = wait_queue
        self._versions = Versions(parts.store, parts.names, parts.registry)
        # The session that last built a value of each family, and that build's parts
        self._latest: OrderedDict[str, tuple[int, bytes]] = OrderedDict()

    def build(self, request: m.Build, pending: PendingRequest, now: float) -> m.Turn:
        """A request that has had to wait never gets the turn, since its client may be paused."""
        session = pending.session
        holder = self._locks.first_ticket(_SCOPE, request.lock)
        if holder is None and pending.was_admitted:
            return m.Turn(False)
        if holder in (None, request.ticket):
            self._locks.join(request.ticket, Claim(session.id, _SCOPE, request.lock))
            session.remember(request.id, partial(self._give_up, request.ticket, session.id))
            return m.Turn(True, latest=self._latest_of(request.family, session.id))
        assert holder is not None
        if circle := self._circle(request, holder, set()):
            labels = " -> ".join(repr(label) for label in (circle[-1], *circle))
            raise BadRequest(f"these builds wait for each other in a circle: {labels}")
        if pending.is_overdue(now):
            return m.Turn(False, True, self._pid_of(self._locks.holder_for(holder)))
        raise Unmet("it is still being built", partial(self._locks.holds, holder), True)

    def keep(self, request: m.Keep, pending: PendingRequest, now: float) -> m.Kept:
        session = pending.session
        source = self._transient(request.ref, session.id)
        replaces = [self._store.ids.parse(ref_id) for ref_id in request.replaces]
        caller = self._parts.sessions.caller_of(session)
        move = Move(source, caller, request.manifest, request.persist, replaces)
        change = self._place(request, move, pending, now)
        return pending.resume_with(partial(self._finish_build, request, move, change))

    def use(self, request: m.Use, pending: PendingRequest, now: float) -> m.FoundKey:
        shelf = self._shelf_of(request)
        session = self._store.handles.session
        if request.ref is None:
            session.count_miss(shelf.cache)
            return m.FoundKey(None)
        source = self._store.ids.parse(request.ref)
        is_front = bool(source) and source == self._versions.front(shelf)
        if not is_front and source not in self._versions.behind(shelf).values():
            return m.FoundKey(None)
        is_kept = not request.persist or self._parts.registry.is_persisted(source)
        if not (request.to_front and shelf.has_front) or (is_front and is_kept):
            session.count_hit(shelf.cache, request.ref)
            return m.FoundKey(request.ref)
        caller = self._parts.sessions.caller_of(pending.session)
        move = Move(source, caller, persist=request.persist)
        change = self._place(request, move, pending, now)
        return pending.resume_with(partial(self._finish_use, shelf, move, change))

    def versions(
        self, request: m.ListVersions, pending: PendingRequest, now: float
    ) -> m.VersionListing:
        shelf = self._shelf_of(request)
        front = self._version(self._versions.front(shelf))
        behind = map(self._version, self._versions.behind(shelf).values())
        return m.VersionListing(front, [version for version in behind if version])

    def set_default(
        self, request: m.SetDefault, pending: PendingRequest, now: float
    ) -> m.Defaulted:
        shelf = Shelf(self._parts.caches.check(request.cache), encode_key(request.key), None, True)
        source = self._transient(request.ref, pending.session.id)
        move = Move(source, self._parts.sessions.caller_of(pending.session))
        is_own = self._versions.set_default(move, shelf, now)
        self._parts.registry.close(source, "replaced", move.caller, now)
        return m.Defaulted(is_own)

    def built(self, request: m.ListBuilt, pending: PendingRequest, now: float) -> m.BuiltListing:
        index = self._store.index
        index.touch_held()
        handles = [*self._parts.names.built(), *index.largest_cached(request.limit + 1)]
        cache_names = self._parts.caches.names()
        listed = islice(handles, request.limit)
        entries = (self._built_entry(handle, cache_names) for handle in listed)
        return m.BuiltListing([entry for entry in entries if entry], len(handles) > request.limit)

    # Turns

    def _give_up(self, ticket: int, session_id: int, now: float) -> None:
        self._locks.leave(ticket, session_id)

    def _circle(self, request: m.Build, holder: int, seen: set[int]) -> list[str]:
        """The builds from the one that it asks for to one that it is inside, if they wait so."""
        if holder in request.within:
            return [request.label]
        seen.add(holder)
        for pending in self._wait_queue.asleep:
            inner = pending.request
            if not (isinstance(inner, m.Build) and holder in inner.within):
                continue
            next_holder = self._locks.first_ticket(_SCOPE, inner.lock)
            if next_holder is None or next_holder in seen:
                continue
            onward = m.Build(inner.lock, 0, inner.label, within=request.within)
            if rest := self._circle(onward, next_holder, seen):
                return [request.label, *rest]
        return []

    def _pid_of(self, session_id: int) -> int | None:
        sessions = self._parts.sessions
        connected = (own for own in sessions if own.id == session_id and own.connected)
        return next(map(sessions.pid_of, connected), None)

    def _latest_of(self, family: str, own_id: int) -> m.LatestBuild | None:
        if family not in self._latest:
            return None
        session_id, parts = self._latest[family]
        return m.LatestBuild(parts, None if session_id == own_id else self._pid_of(session_id))

    # Versions

    def _shelf_of(self, request: m.Keep | m.Use | m.ListVersions) -> Shelf:
        place = request.shelf
        cache = NAMES_CACHE if place.cache is None else self._parts.caches.check(place.cache)
        name = None if place.name is None else check_handle_name(place.name)
        return Shelf(cache, encode_key(place.key), name, place.has_entry and name is None)

    def _transient(self, ref_id: str, session_id: int) -> int:
        handle = self._store.transient_handle(ref_id, session_id)
        if not handle:
            raise self._store.handles.not_found(ref_id)
        return handle

    def _place(
        self, request: m.Keep | m.Use, move: Move, pending: PendingRequest, now: float
    ) -> Change[None]:
        if request.persist:
            check_data_dir(self._parts.disk is not None)
        change = self._versions.place(move, self._shelf_of(request), now)
        undo = partial(self._objects.undo_export, pending.session, change.handle)
        pending.session.remember(request.id, undo)
        return change

    def _close_source(self, move: Move, placed: int) -> None:
        if placed != move.source:
            now = self._store.follower.polled_at
            self._parts.registry.close(move.source, "replaced", move.caller, now)

    def _finish_use(self, shelf: Shelf, move: Move, change: Change[None]) -> m.FoundKey:
        change.result()
        self._close_source(move, change.handle)
        ref_id = self._store.ids.format(change.handle)
        self._store.handles.session.count_hit(shelf.cache, ref_id)
        return m.FoundKey(ref_id)

    def _finish_build(self, request: m.Keep, move: Move, change: Change[None]) -> m.Kept:
        change.result()
        self._close_source(move, change.handle)
        session_id = move.caller.session
        self._locks.leave(request.ticket, session_id)
        latest = self._latest_of(request.family, session_id)
        self._latest[request.family] = session_id, request.manifest.parts
        self._latest.move_to_end(request.family)
        if len(self._latest) > _REMEMBERED_FAMILIES:
            self._latest.popitem(last=False)
        self._announce(request, move, change.handle)
        return m.Kept(self._store.ids.format(change.handle), latest)

    def _announce(self, request: m.Keep, move: Move, handle: int) -> None:
        publisher = self._parts.publisher
        described = self._store.handles.describe(handle) if publisher.wanted else None
        if not described:
            return
        manifest = request.manifest
        started_ns = now_ns() - int(manifest.duration_s * 1e9)
        about = {"function": manifest.function, "reason": request.reason}
        publisher.publish(events.BUILD, handle, described[0], move.caller, started_ns, **about)

    def _version(self, handle: int) -> m.Version | None:
        descriptor = self._store.admin.descriptor(handle) if handle else None
        if descriptor is None:
            return None
        is_persisted = self._parts.registry.is_persisted(handle)
        return m.Version(self._store.ids.format(handle), descriptor[1], is_persisted)

    def _built_entry(self, handle: int, cache_names: list[str]) -> m.BuiltEntry | None:
        store = self._store
        described = store.handles.describe(handle)
        if not described or not described[1].built:
            return None
        layout, details, _ = described
        manifest: Manifest = described[1].built
        last_use_ns = store.admin.last_use(handle)
        entry = m.BuiltEntry(
            make_ref(store.ids.format(handle), layout, details),
            manifest.function,
            max(time.time() - manifest.built_at, 0.0),
            (now_ns() - last_use_ns) / 1e9 if last_use_ns else None,
            layout.name,
            persisted=self._parts.registry.is_persisted(handle),
            python_type=python_type(layout),
            shared_bytes=store.contents.shared_bytes(handle, layout),
        )
        for key in store.admin.keys([handle]) if layout.name is None else ():
            cache = store.admin.cache_of(handle)
            if cache == NAMES_CACHE:
                entry.name = str(decode_key(key))
            else:
                entry.cache = cache_names[cache]
                entry.key = decode_key(key)
        return entry
