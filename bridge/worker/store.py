"""The arenas, their allocators and the handle table as one thing. No sockets, and no clock."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from bridge import _native
from bridge._native import (
    SEGMENTS,
    Allocator,
    DeviceBlock,
    Keeper,
    Ledger,
    Post,
    Queues,
    Region,
    Segments,
    Stock,
)
from bridge.descriptor import Details, Labels, Layout, decode_details, decode_layout, encode
from bridge.errors import BadRequest, CapacityExceeded
from bridge.ref import RefIds
from bridge.sizes import exact_size
from bridge.worker.advance import Advance
from bridge.worker.devices import Arena, Devices
from bridge.worker.waits import NoRoom

if TYPE_CHECKING:
    from bridge._native import Extent, Note

ENTRIES = 1 << 21
BOARDS = 1024
IDLE_PAGES_S = 10.0  # free pages go back to the system after this long
_TRIM_BYTES = 32 << 20  # for each call, so that requests are not held up
_SPARE_BYTES = 16 << 20  # headroom left for everything else


@dataclass(slots=True)
class Settled:
    """What `settle` found."""

    freed: "list[Extent]" = field(default_factory=list)
    notes: "list[Note]" = field(default_factory=list)
    left: list[int] = field(default_factory=list)  # boards whose client has disconnected
    active: bool = False


class Store:
    def __init__(
        self,
        segments: Segments,
        capacity_bytes: int,
        orphan_ttl_s: float | None,
        headroom: Callable[[], int],
        device_capacity: int | None = None,
    ) -> None:
        self.capacity_bytes = capacity_bytes
        self.ids = RefIds(segments.arena_id)
        self.allocator = Allocator(capacity_bytes)
        self.keeper = Keeper(segments)
        ttl_s = math.inf if orphan_ttl_s is None else orphan_ttl_s
        self.table = Ledger(self.keeper, self.allocator, ttl_s)
        self.stock = Stock(self.keeper, self.table, self.allocator)
        self.queues = Queues(self.keeper, self.table)
        self.settled_at = 0.0
        self.advance = Advance(self.stock)
        self._unreported, self._with_notes = Settled(), False
        self.devices = Devices(self.keeper, device_capacity)
        self._host_headroom = headroom
        # The worker's own access, on behalf of clients that are not attached.
        self._board = self.table.open_board()
        self._own = _native.attach(*segments.fds, -1, self._board, 0, "", b"")
        self.post = Post(self._own)

    def recover(self, boards: list[int], now: float) -> None:
        """Rebuild the indexes from the table. These clients' boards are open, the oldest first."""
        self.table.recover([self._board, *boards], now)
        self.devices.skip(filter(self.table.is_lost, range(SEGMENTS)))

    def lend(self, board: int, size_bytes: int, now: float) -> int:
        allocator = self.allocator
        if (extent := allocator.find(size_bytes)) is None:
            raise NoRoom(size_bytes, "the arena has no room", allocator)
        cold_bytes = allocator.cold_bytes(extent)
        if cold_bytes and cold_bytes + _SPARE_BYTES > self._headroom():
            self._release(math.inf, self.capacity_bytes)  # warm pages are a luxury now
            cold_bytes = allocator.cold_bytes(extent)
            if cold_bytes + _SPARE_BYTES > (headroom := self._headroom()):
                cause = (
                    f"the host or its cgroup has only {exact_size(headroom)} to spare, "
                    "once the blocks that are lent have been written"
                )
                raise NoRoom(size_bytes, cause, allocator)
        allocator.take(extent)
        return self._lend_block(board, allocator, extent, bool(cold_bytes), now)

    def _headroom(self) -> int:
        """Less what is lent but untouched, which the host does not count until it is written."""
        touched = os.fstat(self.keeper.arena_fd).st_blocks * 512
        promised = max(self.allocator.warm_bytes, self.allocator.used_bytes)
        return max(self._host_headroom() - max(promised - touched, 0), 0)

    def lend_on_device(self, board: int, arena: Arena, size_bytes: int, now: float) -> int:
        extent = self.devices.take(arena, size_bytes, now)
        return self._lend_block(board, self.devices, extent, False, now)

    def _lend_block(
        self, board: int, source: Allocator | Devices, extent: "Extent", cold: bool, now: float
    ) -> int:
        if not self.table.blocks_left:
            self.stock.recall(now)
            self._reclaim(now, self._unreported)
        try:
            return self.table.lend_block(board, extent, cold)
        except CapacityExceeded:
            source.free(extent, now)
            raise

    def lend_slots(self, board: int, count: int, now: float) -> list[int]:
        if self.table.slots_left < count:
            self.stock.recall(now)
        return self.table.lend_slots(board, count)

    def settle(self, now: float, with_notes: bool) -> Settled:
        """Drain every ring, and reclaim the blocks that nothing holds."""
        settled, self._unreported = self._unreported, Settled()
        self._with_notes, self.settled_at = with_notes, now
        self._drain(now, settled)
        self._reclaim(now, settled)
        self.devices.settle(now)
        return settled

    def catch_up(self, now: float) -> None:
        """Drain every ring. The next `settle` reports what was in them."""
        self._drain(now, self._unreported)

    @property
    def unsettled(self) -> bool:
        return self.table.unsettled or self._unreported.active or bool(self._unreported.left)

    def _drain(self, now: float, settled: Settled) -> None:
        active, left, notes = self.table.drain(now, self._with_notes)
        settled.active |= active
        settled.left += left
        settled.notes += notes

    def _reclaim(self, now: float, settled: Settled) -> None:
        if not self.table.scan():
            return
        self._drain(now, settled)  # `ledger.hpp` says why
        freed = self.table.reclaim(now)
        settled.freed += freed
        settled.active = True
        for extent in freed if self.devices.in_use else ():
            if not self.allocator.holds(extent):
                self.devices.free(extent, now)

    def restock(self, now: float) -> None:
        """Fill the clients' shelves. Only new pages need the costly look at the headroom."""
        if self.stock.refill(0, now):
            self.stock.refill(max(self._headroom() // 2 - _SPARE_BYTES, 0), now)

    def used_bytes(self, now: float) -> int:
        """Of the host arena, leaving out what is only lent in advance."""
        idle = self.stock.idle_bytes(now)
        return self.allocator.used_bytes - idle

    def trim(self, now: float) -> bool:
        """Give some idle pages back. True if there may be more."""
        self.devices.trim(now)
        return self._release(now - IDLE_PAGES_S, _TRIM_BYTES)

    def _release(self, idle_before: float, most_bytes: int) -> bool:
        pages = self.allocator.trim(idle_before, most_bytes)
        for offset, size in pages:
            _native.release_pages(self.keeper.arena_fd, offset, size)
        return bool(pages)

    # On behalf of others

    def borrow(self, size_bytes: int, now: float) -> tuple[int, Region]:
        block = self.lend(self._board, size_bytes, now)
        region = self._own.claim(block, size_bytes, False)
        assert region is not None
        return block, region

    def seal(
        self,
        region: Region,
        layout: Layout,
        labels: Labels,
        producer: int,
        now: float,
        before: Callable[[int], None] | None = None,
    ) -> int:
        """`before` is told the handle just before it exists."""
        encoded, details = encode(layout), labels.encoded
        count = _native.slots_for(len(encoded) + len(details))
        self._own.add_slots(slots := self.lend_slots(self._board, count, now))
        if before:
            before(slots[0])
        ttl_s = -1 if labels.ttl_s is None else labels.ttl_s
        sealing = (encoded, details, ttl_s, producer, 0, 0, "", labels.transient)
        try:
            handle = self._own.seal(region, sealing)
        except _native.RingFull:
            self.catch_up(now)
            handle = self._own.seal(region, sealing)
        self.table.reconcile(handle, now)
        return handle

    def own_handle(self, ref_id: str, session: int, unplaced: bool = True) -> int:
        """A transient handle of that session's, or zero if it has closed."""
        if self.keeper.descriptor(handle := self.ids.parse(ref_id)) is None:
            return 0
        if self.table.producer_of(handle) != session or (
            unplaced and not self.queues.is_unplaced(handle, session)
        ):
            raise BadRequest(
                f"ref: {ref_id} is not a transient export of this client's, or was sent before"
            )
        return handle

    def discard(self, handle: int) -> bool:
        """Close it, and leave the indexes to the caller. True if this call is the one that did."""
        try:
            return self._own.close(handle, 0)
        except _native.RingFull:
            self.catch_up(self.settled_at)
            return self._own.close(handle, 0)

    def open(self, handle: int) -> tuple[Region | DeviceBlock, bytes, bytes] | None:
        return self._own.open(handle)

    def is_ready(self, handle: int) -> bool | None:
        """None while its producer's stream has yet to write it, and False once it is closed."""
        return self._own.await_ready(handle, 0)

    def describe(self, handle: int) -> tuple[Layout, Details, int] | None:
        """A sealed handle's description, and the size of its labels. Sets a corrupt one aside."""
        if (descriptor := self.keeper.descriptor(handle)) is None:
            return None
        try:
            return decode_layout(descriptor[0]), decode_details(descriptor[1]), len(descriptor[1])
        except (msgspec.DecodeError, ValueError):
            self.table.set_aside(handle)
            return None

    def close(self, handle: int, now: float) -> Layout | None:
        """The handle's layout, if this call is the one that closed it."""
        described = self.describe(handle)
        was_open = described and self.discard(handle)
        self.table.reconcile(handle, now)
        return described[0] if described and was_open else None
