"""The caches' names and limits, and the eviction of their entries."""

from collections.abc import Callable

from bridge._native import CACHES
from bridge.errors import BadRequest, CapacityExceeded
from bridge.wire.messages import CacheStats
from bridge.worker.recovery.checkpoint import Checkpoint
from bridge.worker.store.store import Store

_SPARE_SHARE = 8  # one part in this many of the table is kept free of entries
_AHEAD_SHARE, _MOST_AHEAD_BYTES = 64, 16 << 20  # evicted beyond what an export lacks


class Caches:
    def __init__(
        self, store: Store, checkpoint: Checkpoint, evict: Callable[[list[int], float], None]
    ) -> None:
        self._store, self._usage, self._checkpoint = store, store.index.caches, checkpoint
        self._evict, self._evicted_at = evict, 0.0
        self._known: dict[str, tuple[int, int]] = {}  # the number and the limit, by name
        for number, (name, max_bytes) in checkpoint.inherit("cache").items():
            self._set(name, number, max_bytes)

    def open(self, name: str, max_bytes: int | None) -> None:
        known = self._known.get(name)
        number, limit = known or (len(self._known), self._store.capacity_bytes)
        if number == CACHES:
            raise CapacityExceeded(f"a worker may have {CACHES} caches")
        if known != (number, limit := max_bytes or limit):
            self._checkpoint.save("cache", number, (name, limit))
            self._set(name, number, limit)

    def check(self, number: int) -> int:
        if number >= len(self._known):
            raise BadRequest(f"cache: there is no cache {number}; open it first")
        return number

    def names(self) -> list[str]:
        return list(self._known)

    def stats(self, name: str) -> CacheStats:
        number, max_bytes = self._known[name]
        counts = self._store.admin.cache_counts(number)
        return CacheStats(name, number, max_bytes, *self._usage.totals(number), *counts)

    @property
    def has_work(self) -> bool:
        return self._usage.is_over_limit

    def poll(self, now: float) -> None:
        """Keep each cache within its limit, and leave room in the table for other handles."""
        usage, index, lacking = self._usage, self._store.index, 0
        if usage.entries:
            left = min(index.slots_left, index.blocks_left)
            lacking = max(self._store.entries // _SPARE_SHARE - left, 0)
        if lacking or usage.is_over_limit:
            self._evict(usage.pop_victims(0, lacking), now)

    def make_room(self, size_bytes: int, now: float) -> bool:
        """False if there is nothing to evict."""
        if self._evicted_at == now:
            return True  # for another request, and it has yet to be reclaimed
        if not self._usage.entries:
            return False
        self._evicted_at = now
        ahead = min(self._store.capacity_bytes // _AHEAD_SHARE, _MOST_AHEAD_BYTES)
        self._evict(self._usage.pop_victims(size_bytes + ahead, 0), now)
        return True

    def _set(self, name: str, number: int, max_bytes: int) -> None:
        self._known[name] = number, max_bytes
        self._usage.set_limit(number, max_bytes)
