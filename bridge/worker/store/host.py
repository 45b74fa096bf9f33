"""The host arena: where blocks go, and how much memory they may take from the system."""

import math
import os
from collections.abc import Callable, Sequence

from bridge import _native
from bridge._native import Allocator, SharedMemory, TableAdmin
from bridge.common.sizes import exact_size, round_up
from bridge.errors import BadRequest, CapacityExceeded
from bridge.worker.store.waits import Extent, NoRoom

IDLE_PAGES_S = 10.0  # free pages go back to the system after this long
_TRIM_BYTES = 32 << 20  # for each call, so that requests are not held up
_SLACK_BYTES = 32 << 20  # of free pages that may be kept beyond the capacity
_SPARE_BYTES = 16 << 20  # headroom left for everything else

Taken = tuple[Extent, bool]  # and whether it lacks pages


def make_resident(
    memory: SharedMemory, reserve: int, capacity: int, headroom: Callable[[], int]
) -> None:
    """Give the arena's first `reserve` bytes their pages, before any client needs them."""
    if not reserve:
        return
    if reserve > capacity:
        raise BadRequest(
            f"reserve: expected at most the capacity, {exact_size(capacity)}, "
            f"got {exact_size(reserve)}"
        )
    size = min(round_up(reserve, _native.CHUNK_BYTES), capacity)
    if size + _SPARE_BYTES > (spare := headroom()) or not memory.make_resident(size):
        raise CapacityExceeded(
            f"reserve: cannot keep {exact_size(reserve)} in memory, since the host or its cgroup "
            f"has only {exact_size(spare)} to spare"
        )


class HostArena:
    def __init__(
        self, allocator: Allocator, admin: TableAdmin, headroom: Callable[[], int]
    ) -> None:
        self._allocator, self._admin, self._host_headroom = allocator, admin, headroom

    def take(self, sizes: Sequence[int], now: float) -> list[Taken]:
        """An extent for each size, or else none."""
        allocator, spare_bytes, new_bytes = self._allocator, 0, 0
        taken: list[Taken] = []
        try:
            if sum(sizes) > allocator.size_bytes - allocator.used_bytes:
                raise self._no_room(sizes)
            for size_bytes in sizes:
                if (extent := allocator.find(size_bytes)) is None:
                    raise self._no_room(sizes)
                if allocator.cold_bytes(extent) > spare_bytes:
                    spare_bytes = self._spare_for(extent, sizes)
                spare_bytes -= (cold_bytes := allocator.cold_bytes(extent))
                new_bytes += cold_bytes
                allocator.take(extent)
                taken.append((extent, bool(cold_bytes)))
        except NoRoom:
            self.give_back(taken, now)
            raise
        if new_bytes:
            self.keep_within_capacity(new_bytes)
        return taken

    def keep_within_capacity(self, new_bytes: int = 0) -> None:
        """Give free pages back, so that new ones elsewhere in the file take no more memory."""
        most_bytes = self._allocator.size_bytes + _SLACK_BYTES - new_bytes
        while (excess := self._touched_bytes() - most_bytes) > 0:
            if not self._release(math.inf, excess):
                return

    def give_back(self, taken: list[Taken], now: float) -> None:
        """For extents that were never lent."""
        for extent, is_cold in taken:
            if is_cold:
                self._allocator.forget_warmth(extent)
            self._allocator.free(extent, now)

    def preallocation_budget(self) -> int:
        return max(self.headroom() // 2 - _SPARE_BYTES, 0)

    def trim(self, now: float) -> bool:
        """Give some idle pages back. True if there may be more."""
        self.keep_within_capacity()
        return self._release(now - IDLE_PAGES_S, _TRIM_BYTES)

    def release_free_pages(self) -> None:
        self._release(math.inf, self._allocator.range_bytes)

    def _no_room(self, sizes: Sequence[int], cause: str = "the arena has no room") -> NoRoom:
        return NoRoom(sum(sizes), cause, self._allocator, max(sizes))

    def _spare_for(self, extent: Extent, sizes: Sequence[int]) -> int:
        """How much new memory may be touched. Raises if that is too little for the extent."""
        cold_bytes = self._allocator.cold_bytes
        if cold_bytes(extent) + _SPARE_BYTES > (headroom := self.headroom()):
            self.release_free_pages()
            if cold_bytes(extent) + _SPARE_BYTES > (headroom := self.headroom()):
                raise self._no_room(
                    sizes,
                    f"the host or its cgroup has only {exact_size(headroom)} to spare, "
                    "once the blocks that are lent have been written",
                )
        return headroom - _SPARE_BYTES

    def headroom(self) -> int:
        """Less what is lent but untouched, which the host does not count until it is written."""
        touched = self._touched_bytes()
        promised = max(self._allocator.warm_bytes, self._allocator.used_bytes)
        return max(self._host_headroom() - max(promised - touched, 0), 0)

    def _touched_bytes(self) -> int:
        return os.fstat(self._admin.arena_fd).st_blocks * 512

    def _release(self, idle_before: float, most_bytes: int) -> bool:
        pages = self._allocator.trim(idle_before, most_bytes)
        for offset, size in pages:
            self._admin.release_arena_pages(offset, size)
        return bool(pages)
