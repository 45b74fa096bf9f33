"""The arenas and the handle table as one thing, which lends blocks and slots."""

import math
import mmap
import os
import resource
import weakref
from collections.abc import Callable, Sequence

from bridge import _native
from bridge._native import (
    SEGMENTS,
    Allocator,
    ChannelAdmin,
    HandleIndex,
    NameAdmin,
    Preallocator,
    Residency,
    SharedMemory,
    TableAdmin,
)
from bridge.common.sizes import round_up
from bridge.errors import BadRequest, WorkerUnavailable
from bridge.ref import RefIds
from bridge.worker.store.contents import Contents
from bridge.worker.store.devices import Arena, Devices
from bridge.worker.store.follower import Follower
from bridge.worker.store.handles import Handles
from bridge.worker.store.host import HostArena
from bridge.worker.store.preallocation import PreallocationPolicy
from bridge.worker.store.waits import OnDisk

AREAS = 1024
_LEAST_ENTRIES, _MOST_ENTRIES = 1 << 21, 1 << 23
# With less address space than this beside the arena's two mappings, the table is made smaller.
_ROOMY_BYTES, _CRAMPED_ENTRIES = 5 << 30, 1 << 18
_BYTES_PER_ENTRY = 128  # of capacity
_NO_LIMIT = (1 << 64) - 1  # the handlers apply the policy


def new_memory(capacity_bytes: int) -> SharedMemory:
    """The arena is a sparse file, wider than its capacity, so that a large block finds a gap."""
    entries = min(max(capacity_bytes // _BYTES_PER_ENTRY, _LEAST_ENTRIES), _MOST_ENTRIES)
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    most = min([1 << 40, *(limit // 64 for limit in limits if limit != resource.RLIM_INFINITY)])
    width = round_up(capacity_bytes + min(3 * capacity_bytes, most), mmap.PAGESIZE)
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY and address_space < _ROOMY_BYTES + 2 * width:
        entries = _CRAMPED_ENTRIES
    return SharedMemory(int.from_bytes(os.urandom(8)), entries, AREAS, width)


class Store:
    def __init__(
        self,
        memory: SharedMemory,
        capacity_bytes: int,
        orphan_ttl_s: float | None,
        headroom: Callable[[], int],
        device_capacity: int | None = None,
    ) -> None:
        self.capacity_bytes = capacity_bytes
        self.ids = RefIds(memory.arena_id)
        self.entries = memory.entries
        self.allocator = Allocator(capacity_bytes, os.fstat(memory.fds[1]).st_size)
        self.admin = TableAdmin(memory)
        ttl_s = math.inf if orphan_ttl_s is None else orphan_ttl_s
        self.index = HandleIndex(self.admin, self.allocator, ttl_s)
        self.channel_admin = ChannelAdmin(self.admin, self.index)
        self.name_admin = NameAdmin(self.admin, self.index)
        self.residency = Residency(self.index)
        self.preallocator = Preallocator(self.admin, self.index, self.allocator)
        self.preallocation = PreallocationPolicy(self.preallocator)
        self.host = HostArena(self.allocator, self.admin, headroom)
        self.devices = Devices(self.admin, device_capacity)
        self.follower = Follower(self.index, self.allocator, self.devices)
        self._area = self.index.open_area()
        attachment = _native.attach(*memory.fds, -1, self._area, 0, "", b"")
        link = _OwnLink(weakref.proxy(self), self._area)
        session = _native.Session(attachment, link, _NO_LIMIT, True)
        self.handles = Handles(session, self.admin, self.index, self.ids)
        self.contents = Contents()

    def recover(self, areas: list[int], now: float) -> None:
        """Rebuild the indexes from the table. These clients' areas are open, the oldest first."""
        self.follower.polled_at = now
        self.index.recover([self._area, *areas], now)
        self.devices.skip(filter(self.index.is_lost, range(SEGMENTS)))

    def lend(self, area: int, sizes: Sequence[int], now: float) -> list[int]:
        self._require_blocks(len(sizes), now)
        return [self.index.lend_block(area, *taken) for taken in self.host.take(sizes, now)]

    def lend_on_device(
        self, area: int, arena: Arena, sizes: Sequence[int], now: float
    ) -> list[int]:
        self._require_blocks(len(sizes), now)
        extents = self.devices.take(arena, sizes, now)
        return [self.index.lend_block(area, extent, False) for extent in extents]

    def _require_blocks(self, count: int, now: float) -> None:
        if self.index.blocks_left < count:
            self.preallocator.recall(now)
            self.follower.reclaim()
            self.index.require_blocks(count)

    def lend_slots(self, area: int, count: int, now: float) -> list[int]:
        if self.index.slots_left < count:
            self.preallocator.recall(now)
        return self.index.lend_slots(area, count)

    def transient_handle(self, ref_id: str, session: int, unplaced: bool = True) -> int:
        """A transient handle of that session's, or zero if it has closed."""
        if self.admin.descriptor(handle := self.ids.parse(ref_id)) is None:
            return 0
        if self.index.producer_of(handle) != session or (
            unplaced and not self.channel_admin.is_unplaced(handle, session)
        ):
            raise BadRequest(
                f"ref: {ref_id} is not a transient export of this client's, or was sent before"
            )
        return handle

    def preallocate(self, now: float) -> None:
        """Fill the clients' free lists. Only new pages need the costly look at the headroom."""
        if self.preallocator.refill(0, now):
            self.preallocator.refill(self.host.preallocation_budget(), now)
            self.host.keep_within_capacity()

    def used_bytes(self, now: float) -> int:
        """Of the host arena, leaving out what is only preallocated."""
        idle = self.preallocator.idle_bytes(now)
        return self.allocator.used_bytes - idle

    def trim(self, now: float) -> bool:
        """Give some idle memory back. True if there may be more."""
        self.devices.trim(now)
        return self.host.trim(now) | self.index.trim()


class _OwnLink:
    """Answers the worker's own session, as a client's requests would be answered."""

    def __init__(self, store: Store, area: int) -> None:
        self._store, self._area = store, area

    def lend_blocks(self, _kind: str, sizes: list[int], *_: object) -> list[int]:
        return self._store.lend(self._area, sizes, self._store.follower.polled_at)

    def lend_slots(self, count: int) -> list[int]:
        return self._store.lend_slots(self._area, count, self._store.follower.polled_at)

    def drain_events(self) -> None:
        self._store.follower.catch_up()

    def restore(self, handle: int) -> None:
        residency = self._store.residency
        residency.hold_for_import(handle, 0)  # which calls off a spill that is under way
        if any(block.is_spilled for block in residency.blocks_of(handle)):
            raise OnDisk(handle)

    def reattach(self, _cause: str) -> None:
        raise WorkerUnavailable("the worker's supervisor has exited")

    def commit(self) -> None:
        """Nothing interrupts the worker."""

    def report_events(self) -> None:
        """The worker publishes its events, and has no handlers of its own."""
