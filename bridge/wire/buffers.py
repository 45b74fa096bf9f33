"""A handle's buffers, seen as the flat bytes that `protocol/data.md` describes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from bridge._native import Region
from bridge.errors import BadRequest


class Buffers:
    def __init__(self, regions: Sequence[Region], start: int = 0) -> None:
        self.regions = regions
        self.starts = [*accumulate((region.size for region in regions), initial=start)]
        self.size_bytes = self.starts.pop()

    def locate(self, offset: int) -> tuple[int, int]:
        """Which buffer has that byte, and its offset there."""
        number = bisect_right(self.starts, offset) - 1
        return number, offset - self.starts[number]

    def slices(self, offset: int, size_bytes: int) -> Iterator[Region]:
        """The parts of that range, in order. Raises `IndexError` if it passes the end."""
        number, start = self.locate(offset)
        while size_bytes:
            region = self.regions[number]
            yield region.slice(start, taken := min(size_bytes, region.size - start))
            number, start, size_bytes = number + 1, 0, size_bytes - taken

    def write(self, offset: int, data: memoryview) -> None:
        """Copies tensor data."""
        for part in self.slices(offset, len(data)):
            memoryview(part)[:], data = data[: part.size], data[part.size :]


def cut(region: Region, start: int, sizes: Sequence[int]) -> list[Region]:
    """Buffers of these sizes, one after another from that offset."""
    return list(map(region.slice, accumulate(sizes, initial=start), sizes))


def buffer_sizes(listed: list[int] | None, size_bytes: int) -> list[int]:
    """Check a request's `buffers`."""
    if listed and sum(listed) != size_bytes:
        raise BadRequest(f"buffers: expected {size_bytes} bytes in all, got {sum(listed)}")
    return listed or [size_bytes]
