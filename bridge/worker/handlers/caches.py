"""Opens and lists caches, and takes the steps on their keys for clients that are not attached."""

from bridge.ref import check_name
from bridge.wire import messages as m
from bridge.wire.export_options import decode_key, encode_key
from bridge.worker.handlers.parts import Parts
from bridge.worker.store.wait_queue import PendingRequest
from bridge.worker.store.waits import NotYet


class CacheHandlers:
    def __init__(self, parts: Parts) -> None:
        self._store, self._caches = parts.store, parts.caches
        self._session = parts.store.handles.session

    def open(self, request: m.OpenCache, pending: PendingRequest, now: float) -> m.CacheStats:
        self._caches.open(check_name(request.name, "name"), request.max_bytes, request.ttl_s, now)
        self._store.follower.catch_up()
        self._caches.poll(now)
        if self._caches.has_work:
            raise NotYet()
        return self._caches.stats(request.name)

    def list(self, request: m.ListCaches, pending: PendingRequest, now: float) -> m.CacheListing:
        return m.CacheListing([*map(self._caches.stats, self._caches.names())])

    def find(self, request: m.FindKey, pending: PendingRequest, now: float) -> m.FoundKey:
        cache, key = self._caches.check(request.cache), encode_key(request.key)
        return m.FoundKey(self._session.find_cached(cache, key, request.use))

    def erase(self, request: m.EraseKey, pending: PendingRequest, now: float) -> m.Erased:
        existed = self._session.erase_cached(
            self._caches.check(request.cache), encode_key(request.key)
        )
        return m.Erased(existed or bool(request.retry))

    def keys(self, request: m.ListKeys, pending: PendingRequest, now: float) -> m.KeyListing:
        cache = self._caches.check(request.cache)
        handles, cursor = self._store.index.cached(cache, request.cursor, request.versions)
        return m.KeyListing([*map(decode_key, self._store.admin.keys(handles))], cursor)
