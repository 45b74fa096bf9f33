"""The caches' names and limits, and the eviction of entries that are beyond those."""

import math
from collections.abc import Callable
from typing import NamedTuple

from bridge.errors import BadRequest, CapacityExceeded
from bridge.wire.manifest import DATASETS_CACHE, NAMES_CACHE
from bridge.wire.messages import CacheStats
from bridge.worker.recovery.checkpoint import Checkpoint
from bridge.worker.store.store import Store

_SPARE_SHARE = 8  # one part in this many of the table is kept free of entries
_ANY_TIME_NS = (1 << 64) - 1


class _Cache(NamedTuple):
    number: int
    max_bytes: int
    ttl_s: float


class Caches:
    def __init__(
        self, store: Store, checkpoint: Checkpoint, evict: Callable[[list[int], float], None]
    ) -> None:
        self._store, self._usage, self._checkpoint = store, store.index.caches, checkpoint
        self._evict = evict
        self._known: dict[str, _Cache] = {}  # by name
        for number, (name, max_bytes, ttl_s) in checkpoint.inherit("cache").items():
            self._set(name, _Cache(number, max_bytes, ttl_s), 0)

    def open(self, name: str, max_bytes: int | None, ttl_s: float | None, now: float) -> None:
        known = self._known.get(name)
        cache = known or _Cache(len(self._known), self._store.capacity_bytes, math.inf)
        if cache.number == NAMES_CACHE:
            raise CapacityExceeded(f"a worker may have {NAMES_CACHE} caches")
        if max_bytes is not None:
            cache = cache._replace(max_bytes=max_bytes)
        if ttl_s is not None:
            cache = cache._replace(ttl_s=ttl_s)
        if cache != known:
            self._checkpoint.save("cache", cache.number, (name, cache.max_bytes, cache.ttl_s))
            self._set(name, cache, now)

    def check(self, number: int) -> int:
        if number >= len(self._known):
            raise BadRequest(f"cache: there is no cache {number}; open it first")
        return number

    def names(self) -> list[str]:
        return list(self._known)

    def stats(self, name: str) -> CacheStats:
        number, max_bytes, ttl_s = self._known[name]
        entries, versions, used_bytes = self._usage.totals(number)
        counts = self._store.admin.cache_counts(number)
        limit_s = None if math.isinf(ttl_s) else ttl_s
        return CacheStats(name, number, max_bytes, entries, used_bytes, *counts, versions, limit_s)

    def has_published(self) -> bool:
        """Whether any entry was set, rather than built or taken from a dataset."""
        for name, cache in self._known.items():
            if name == DATASETS_CACHE:
                continue
            cursor = None
            while cursor != 0:
                handles, cursor = self._store.index.cached(cache.number, cursor or 0, False)
                described = filter(None, map(self._store.handles.describe, handles))
                if any(details.built is None for _, details, _ in described):
                    return True
        return False

    @property
    def has_work(self) -> bool:
        return self._usage.is_over_limit

    def poll(self, now: float) -> None:
        """Keep each cache within its limit, and leave room in the table for other handles."""
        usage, index = self._usage, self._store.index
        if usage.is_over_limit:
            self._evict(usage.pop_over_limit(), now)
        if not usage.entries:
            return
        left = min(index.slots_left, index.blocks_left)
        if (lacking := self._store.entries // _SPARE_SHARE - left) > 0:
            self._evict(usage.pop_for_room(0, lacking, _ANY_TIME_NS), now)

    def _set(self, name: str, cache: _Cache, now: float) -> None:
        self._known[name] = cache
        self._usage.set_limit(cache.number, cache.max_bytes)
        self._store.index.set_cache_ttl(cache.number, cache.ttl_s, now)
