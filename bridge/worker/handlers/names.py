"""Looks names up, and gives them to the handles of attached clients."""

from bridge.ref import check_name
from bridge.wire import messages as m
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Step
from bridge.worker.store.wait_queue import PendingRequest
from bridge.worker.store.waits import Unmet


class NameHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers) -> None:
        self._store, self._journal, self._names = parts.store, parts.journal, parts.names
        self._objects = objects

    def lookup(self, request: m.Lookup, pending: PendingRequest, now: float) -> m.Found:
        handle = self._names.handle_of(name := check_name(request.name, "name"))
        watched = (lambda: self._names.version), self._names.version
        if not handle:
            raise Unmet(f"no handle has the name {name!r}", *watched)
        if (ref := self._store.handles.ref_of(handle)[0]).ref == request.newer_than:
            raise Unmet(f"the name {name!r} has no newer version", *watched)
        return m.Found(ref, self._names.place_of(name) if request.token else 0)

    def publish(self, request: m.Publish, pending: PendingRequest, now: float) -> m.Done:
        session = pending.session
        is_done = self._journal.find(Step.PUBLISH, session.id, request)
        # There is no handle if its `ttl_s` has run out.
        if not is_done and (handle := self._store.transient_handle(request.ref, session.id)):
            self._journal.begin(Step.PUBLISH, session.id, request.id, handle)
            self._journal.end(True)  # the next worker would finish it
            self._objects.give_name(session.caller, handle, now)
        return m.Done()
