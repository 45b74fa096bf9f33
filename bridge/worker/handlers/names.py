"""Looks names up, and gives them to the handles of attached clients."""

from itertools import islice

from bridge.ref import check_name
from bridge.wire import messages as m
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Step
from bridge.worker.store.wait_queue import PendingRequest
from bridge.worker.store.waits import Unmet

_LISTED_AT_ONCE = 8192


class NameHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers) -> None:
        self._store, self._journal, self._names = parts.store, parts.journal, parts.names
        self._objects = objects

    def lookup(self, request: m.Lookup, pending: PendingRequest, now: float) -> m.Found:
        handle = self._names.handle_of(name := check_name(request.name, "name"))
        watched = (lambda: self._names.version), self._names.version
        if not handle:
            raise Unmet(str(self._names.not_found(name)), *watched)
        if (ref := self._store.handles.ref_of(handle)[0]).ref == request.newer_than:
            raise Unmet(f"the name {name!r} has no newer version", *watched)
        place = self._names.place_of(name) if request.token else 0
        return m.Found(ref, place, bool(self._store.channel_admin.persisted_in(handle)))

    def list(self, request: m.ListNames, pending: PendingRequest, now: float) -> m.NameListing:
        names = self._names.starting_with(request.prefix, request.after)
        return m.NameListing([*islice(names, _LISTED_AT_ONCE)], any(names))

    def publish(self, request: m.Publish, pending: PendingRequest, now: float) -> m.Done:
        session = pending.session
        is_done = self._journal.find(Step.PUBLISH, session.id, request)
        # There is no handle if its `ttl_s` has run out.
        if not is_done and (handle := self._store.transient_handle(request.ref, session.id)):
            self._journal.begin(Step.PUBLISH, session.id, request.id, handle)
            self._journal.end(True)  # the next worker would finish it
            self._objects.give_name(session.caller, handle, now)
        handle = self._store.ids.parse(request.ref)
        described = self._store.handles.describe(handle)
        if not (described and described[0].name):
            return m.Done()
        return self._objects.once_stored(m.Done(), handle, described[0], pending, now)
