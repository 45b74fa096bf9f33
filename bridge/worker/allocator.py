"""Which bytes of the arena are free, and which of those still have pages. No sockets, no clock.

Best fit over coalesced free extents, preferring warm ones: filling pages that are already resident
is many times faster than faulting in new ones. Warmth is tracked by chunk.
"""

import mmap
from bisect import bisect_left, insort
from collections.abc import Iterable

from bridge.table.handles import Extent

ALIGNMENT = 64
PAGE_ALIGNED_FROM = 64 << 10
CHUNK_BITS = 21
_CANDIDATES = 8  # how many fitting extents are looked at in search of a warm one


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def block_bytes(size_bytes: int) -> int:
    return (size_bytes + ALIGNMENT - 1) & -ALIGNMENT or ALIGNMENT


def _chunks(offset: int, size: int) -> range:
    return range(offset >> CHUNK_BITS, ((offset + size - 1) >> CHUNK_BITS) + 1)


def _alignment(size: int) -> int:
    return mmap.PAGESIZE if size >= PAGE_ALIGNED_FROM else ALIGNMENT


class Allocator:
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = block_bytes(capacity_bytes)
        self.used_bytes = 0
        self._by_size: list[tuple[int, int]] = []  # free extents as (size, offset), sorted
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}  # by the extent's end
        self._resident: set[int] = set()  # chunks that were handed out since their last trim
        self._freed_at: dict[int, float] = {}  # chunks with free bytes that may have pages
        self._insert(0, self.size_bytes)

    @property
    def largest_free(self) -> int:
        return self._by_size[-1][0] if self._by_size else 0

    def holds(self, extent: Extent) -> bool:
        return extent[0] < self.size_bytes

    def find(self, size_bytes: int) -> tuple[int, Extent] | None:
        """A free extent's start and the block to cut from it, or None. Changes nothing."""
        size = block_bytes(size_bytes)
        alignment = _alignment(size)
        best = None
        looked = 0
        for position in range(bisect_left(self._by_size, (size, 0)), len(self._by_size)):
            free, start = self._by_size[position]
            offset = round_up(start, alignment)
            if offset + size > start + free:
                continue
            if (offset + size // 2) >> CHUNK_BITS in self._resident:
                return start, (offset, size)
            best = best or (start, (offset, size))
            if (looked := looked + 1) == _CANDIDATES:
                break
        return best

    def cold_bytes(self, block: Extent) -> int:
        """Roughly how much new memory filling this block takes."""
        if self._resident.issuperset(chunks := _chunks(*block)):
            return 0
        return min(block[1], sum(chunk not in self._resident for chunk in chunks) << CHUNK_BITS)

    def take(self, start: int, block: Extent) -> None:
        """Allocate what `find` has just returned."""
        offset, size = block
        end = start + self._remove(start)
        if offset > start:
            self._insert(start, offset - start)
        if offset + size < end:
            self._insert(offset + size, end - offset - size)
        self._resident.update(_chunks(offset, size))
        self.used_bytes += size

    def free(self, block: Extent, now: float) -> None:
        offset, size = block
        self.used_bytes -= size
        for chunk in _chunks(offset, size):
            self._freed_at[chunk] = now
        if offset + size in self._size_at:
            size += self._remove(offset + size)
        if offset in self._start_of:
            offset = self._start_of[offset]
            size += self._remove(offset)
        self._insert(offset, size)

    def trim(self, idle_before: float, most_bytes: int) -> list[Extent]:
        """Forget the warmth of chunks that have been idle, and return their whole free pages."""
        idle = sorted(chunk for chunk, when in self._freed_at.items() if when < idle_before)
        idle = idle[: max(most_bytes >> CHUNK_BITS, 1)]
        if not idle:
            return []
        pages = []
        for size, offset in self._by_size[bisect_left(self._by_size, (mmap.PAGESIZE, 0)) :]:
            chunks = _chunks(offset, size)
            for chunk in idle[bisect_left(idle, chunks.start) : bisect_left(idle, chunks.stop)]:
                start = round_up(max(offset, chunk << CHUNK_BITS), mmap.PAGESIZE)
                end = min(offset + size, (chunk + 1) << CHUNK_BITS) & -mmap.PAGESIZE
                if end > start:
                    pages.append((start, end - start))
                    self._resident.discard(chunk)
        for chunk in idle:
            del self._freed_at[chunk]
        return pages

    def fits_beside(self, size_bytes: int, kept: Iterable[Extent]) -> bool:
        size = block_bytes(size_bytes)
        start = 0
        for offset, length in [*sorted(kept), (self.size_bytes, 0)]:
            if round_up(start, _alignment(size)) + size <= offset:
                return True
            start = offset + length
        return False

    def recount(self, blocks: Iterable[Extent]) -> None:
        """Check that these blocks and the free extents tile the arena exactly."""
        blocks = list(blocks)
        assert self.used_bytes == sum(size for _, size in blocks)
        assert all(offset % _alignment(size) == 0 for offset, size in blocks)
        assert self._by_size == sorted((size, at) for at, size in self._size_at.items())
        assert self._start_of == {at + size: at for at, size in self._size_at.items()}
        assert not self._size_at.keys() & self._start_of.keys(), "free neighbours were not joined"
        end = 0
        for offset, size in sorted([*blocks, *self._size_at.items()]):
            assert offset == end
            end += size
        assert end == self.size_bytes

    def _insert(self, offset: int, size: int) -> None:
        insort(self._by_size, (size, offset))
        self._size_at[offset] = size
        self._start_of[offset + size] = offset

    def _remove(self, offset: int) -> int:
        size = self._size_at.pop(offset)
        del self._start_of[offset + size]
        del self._by_size[bisect_left(self._by_size, (size, offset))]
        return size
