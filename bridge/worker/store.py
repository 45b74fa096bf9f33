"""The arenas, their allocators and the handle table as one thing. No sockets, and no clock."""

import math
import mmap
import os
from collections.abc import Callable

from bridge import _native
from bridge._native import DeviceBlock, Keeper, Region
from bridge.descriptor import Labels, Layout, decode_layout, encode
from bridge.errors import CapacityExceeded
from bridge.ref import RefIds
from bridge.sizes import exact_size
from bridge.table.handles import HandleTable, Settled
from bridge.worker.allocator import Allocator, round_up
from bridge.worker.devices import Arena, Devices
from bridge.worker.waits import NoRoom

ENTRIES = 1 << 21
BOARDS = 1024
IDLE_PAGES_S = 10.0  # free pages go back to the system after this long
_TRIM_BYTES = 128 << 20  # for each call, so that requests are not held up
_SPARE_BYTES = 16 << 20  # headroom left for everything else


class Store:
    def __init__(
        self,
        capacity_bytes: int,
        orphan_ttl_s: float | None,
        headroom: Callable[[], int],
        entries: int = ENTRIES,
        boards: int = BOARDS,
        device_capacity: int | None = None,
    ) -> None:
        arena_id = int.from_bytes(os.urandom(8))
        self.capacity_bytes = capacity_bytes
        self.ids = RefIds(arena_id)
        self.allocator = Allocator(capacity_bytes)
        self.keeper = Keeper(arena_id, entries, boards, round_up(capacity_bytes, mmap.PAGESIZE))
        self.table = HandleTable(self.keeper, entries, boards, orphan_ttl_s)
        self.devices = Devices(self.keeper, device_capacity)
        self._headroom = headroom
        # The worker's own access, on behalf of clients that are not attached.
        self._board = self.table.open_board()
        self._own = _native.attach(
            self.keeper.control_fd, self.keeper.arena_fd, -1, self._board, 0, "", b""
        )

    def lend(
        self, board: int, size_bytes: int, now: float, staged: bool = False
    ) -> tuple[int, bool]:
        """A block for that board's client, and whether it lacks pages."""
        found = self.allocator.find(size_bytes)
        if found is None:
            raise NoRoom(size_bytes, "the arena has no room", self.allocator)
        start, extent = found
        cold_bytes = self.allocator.cold_bytes(extent)
        if cold_bytes and cold_bytes + _SPARE_BYTES > self._headroom():
            self._release(math.inf, self.capacity_bytes)  # warm pages are a luxury now
            cold_bytes = self.allocator.cold_bytes(extent)
            if cold_bytes + _SPARE_BYTES > (headroom := self._headroom()):
                cause = f"the host or its cgroup has only {exact_size(headroom)} to spare"
                raise NoRoom(size_bytes, cause, self.allocator)
        self.allocator.take(start, extent)
        try:
            return self.table.lend_block(board, extent, staged), bool(cold_bytes)
        except CapacityExceeded:
            self.allocator.free(extent, now)
            raise

    def lend_on_device(
        self, board: int, arena: Arena, size_bytes: int, now: float, staged: bool
    ) -> int:
        extent = self.devices.take(arena, size_bytes, now)
        try:
            return self.table.lend_block(board, extent, staged)
        except CapacityExceeded:
            self.devices.free(extent, now)
            raise

    def settle(self, now: float, with_notes: bool) -> Settled:
        settled = self.table.settle(now, with_notes)
        for extent in settled.freed:
            (self.allocator if self.allocator.holds(extent) else self.devices).free(extent, now)
        self.devices.settle(now)
        return settled

    def trim(self, now: float) -> bool:
        """Give some idle pages back. True if there may be more."""
        self.devices.trim(now)
        return self._release(now - IDLE_PAGES_S, _TRIM_BYTES)

    def _release(self, idle_before: float, most_bytes: int) -> bool:
        pages = self.allocator.trim(idle_before, most_bytes)
        for offset, size in pages:
            _native.release_pages(self.keeper.arena_fd, offset, size)
        return bool(pages)

    def recount(self) -> None:
        self.allocator.recount(filter(self.allocator.holds, self.table.recount()))

    # On behalf of others

    def borrow(self, size_bytes: int, now: float) -> tuple[int, Region]:
        block, _ = self.lend(self._board, size_bytes, now)
        region = self._own.claim(block)
        assert region is not None
        return block, region.slice(0, size_bytes)

    def seal(
        self,
        region: Region,
        layout: Layout,
        labels: Labels,
        producer: int,
        now: float,
    ) -> int:
        encoded, details = encode(layout), labels.encoded
        slots = self.table.lend_slots(self._board, _native.slots_for(len(encoded) + len(details)))
        ttl_s = -1 if labels.ttl_s is None else labels.ttl_s
        self._own.seal(region, (slots, encoded, details, ttl_s, producer, 0, 0, ""))
        self.table.reconcile(slots[0], now)
        return slots[0]

    def open(self, handle: int) -> tuple[Region | DeviceBlock, bytes, bytes] | None:
        return self._own.open(handle)

    def is_ready(self, handle: int) -> bool | None:
        """None while its producer's stream has yet to write it, and False once it is closed."""
        return self._own.await_ready(handle, 0)

    def close(self, handle: int, now: float) -> Layout | None:
        """The handle's layout, if this call is the one that closed it."""
        descriptor = self.keeper.descriptor(handle)
        if descriptor is None or not self._own.close(handle, 0):
            return None
        self.table.reconcile(handle, now)
        return decode_layout(descriptor[0])
