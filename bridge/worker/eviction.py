"""Drops what can be made again, which is the entries of caches and built values.

They go when the arena or the machine is short of memory, and when they have lain unused. The least
recently used go first, unless a cache is read in epochs (`native/store/epochs.hpp`). One that some
process holds stays, since dropping it would free nothing.
"""

import math
from collections.abc import Callable

from bridge._native import now_ns
from bridge.telemetry.events import NOBODY
from bridge.worker.handlers.parts import Parts
from bridge.worker.store.memory_limits import HostMemory
from bridge.worker.store.waits import Space

_AHEAD_SHARE, _MOST_AHEAD_BYTES = 64, 16 << 20  # evicted beyond what an export lacks
_SPARE_SHARE, _MOST_SPARE_BYTES = 16, 1 << 30  # with less free than this, the machine is short
_LOOK_S = 5.0  # between looks at what is held
_PASS_GAP_S = 0.1  # searches for room that are closer together than this are parts of one


class Eviction:
    def __init__(self, parts: Parts, evict: Callable[[list[int], float], None]) -> None:
        """`evict` closes entries of caches."""
        self._parts = parts
        self._store = parts.store
        self._usage = parts.store.index.caches
        self._evict = evict
        self._spare_bytes = min(HostMemory().limit() // _SPARE_SHARE, _MOST_SPARE_BYTES)
        self._next_look = 0.0
        self._unused_before_ns = 0
        self._searched_at = -math.inf
        self._held_since_ns = 0  # for a search that is under way

    @property
    def has_work(self) -> bool:
        return self._usage.oldest_use < self._unused_before_ns

    def poll(self, now: float) -> None:
        if self.has_work:
            self._evict(self._usage.pop_unused(self._unused_before_ns), now)

    def housekeeping(self, now: float) -> None:
        if not (self._usage.entries or self._parts.names.has_built):
            return
        self._drop_unused(now)
        host = self._store.host
        if host.headroom() < self._spare_bytes:
            host.release_free_pages()
            self._relieve_host(self._spare_bytes - host.headroom(), now)

    def make_room(self, size_bytes: int, now: float) -> bool:
        """In the host arena. False if there is nothing to evict."""
        if self._searched_at == now and self._held_since_ns:
            return True  # for another request, and it has yet to be reclaimed
        if not (self._usage.entries or self._parts.names.has_built):
            return False
        is_under_way = self._held_since_ns and now - self._searched_at <= _PASS_GAP_S
        self._searched_at = now
        ahead_bytes = min(self._store.capacity_bytes // _AHEAD_SHARE, _MOST_AHEAD_BYTES)
        wanted_bytes = size_bytes + ahead_bytes
        if is_under_way and self._drop_oldest(wanted_bytes, self._held_since_ns, now):
            return True
        self._held_since_ns = self._touch_held()
        if self._drop_oldest(wanted_bytes, self._held_since_ns, now):
            return True
        self._held_since_ns = 0
        return False

    def make_room_on_gpu(self, space: Space, now: float) -> bool:
        """Drops the oldest value that is there. False if there is none."""
        before_ns = self._touch_held()
        last_use = self._store.admin.last_use
        handles = [*self._store.index.cached_on_gpus(), *self._droppable_names()]
        for handle in sorted(handles, key=last_use):
            blocks = self._store.residency.blocks_of(handle)
            if last_use(handle) < before_ns and any(space.holds(block.extent) for block in blocks):
                return self._parts.registry.close(handle, "evicted", NOBODY, now)
        return False

    def _touch_held(self) -> int:
        """Gives a time since which everything that is held has been used."""
        before_ns = now_ns() - 1
        self._store.index.touch_held()
        return before_ns

    def _droppable_names(self) -> list[int]:
        """The oldest first."""
        is_persisted = self._parts.registry.is_persisted
        handles = [own for own in self._parts.names.built() if not is_persisted(own)]
        return sorted(handles, key=self._store.admin.last_use)

    def _drop_oldest(self, size_bytes: int, before_ns: int, now: float) -> bool:
        """A slice of what was last used before that time. False if there is no such thing."""
        last_use = self._store.admin.last_use
        names = [own for own in self._droppable_names() if last_use(own) < before_ns]
        entries_before_ns = last_use(names[0]) if names else before_ns
        if entries := self._usage.pop_for_room(size_bytes, 0, entries_before_ns):
            self._evict(entries, now)
            return True
        for handle in names:
            if size_bytes <= 0 or last_use(handle) > self._usage.oldest_use:
                break
            size_bytes -= sum(block.size for block in self._store.residency.blocks_of(handle))
            self._parts.registry.close(handle, "evicted", NOBODY, now)
        return bool(names) or self._usage.oldest_use < before_ns

    def _drop_unused(self, now: float) -> None:
        ttl_s = self._parts.settings.unused_ttl_s
        if ttl_s is None or now < self._next_look:
            return
        self._next_look = now + min(ttl_s / 4, _LOOK_S)
        self._unused_before_ns = max(self._touch_held() - int(ttl_s * 1e9), 0)
        self._free_names(self._unused_before_ns, now)

    def _free_names(self, before_ns: int, now: float) -> None:
        """Of the built values that were last used before then. A persisted one stays on disk."""
        for handle in self._parts.names.built():
            if self._store.admin.last_use(handle) >= before_ns:
                continue
            if not self._parts.registry.is_persisted(handle):
                self._parts.registry.close(handle, "evicted", NOBODY, now)
            elif self._parts.disk:
                self._parts.disk.put_away(handle, now)

    def _relieve_host(self, lacking_bytes: int, now: float) -> None:
        if lacking_bytes <= 0:
            return
        before_ns = self._touch_held()
        if not self._drop_oldest(lacking_bytes, before_ns, now):
            self._free_names(before_ns, now)
        self._store.follower.reclaim()
        self._store.host.release_free_pages()
