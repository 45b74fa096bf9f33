"""The unused indexes of one of the table's arrays."""

from bridge.errors import CapacityExceeded


class IndexPool:
    """Reuses the latest index first, which keeps the touched part of the segment small."""

    def __init__(self, size: int, what: str) -> None:
        self._size = size
        self._what = what
        self._fresh = 0
        self._returned: list[int] = []
        self.give = self._returned.append

    @property
    def in_use(self) -> int:
        return self._fresh - len(self._returned)

    def require(self, count: int) -> None:
        if self.in_use + count > self._size:
            raise CapacityExceeded(
                f"the table holds at most {self._size} {self._what}: "
                f"{self.in_use} are in use, and {count} more were asked for"
            )

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self.require(1)
        self._fresh += 1
        return self._fresh - 1
