"""What this process has sent, and nobody has received yet.

A full pipe holds a sender back, but ids never fill it. So this does, by having data pickled again.
"""

import os
import threading

from bridge.client.lowlevel import LowLevel
from bridge.errors import HandleNotFound

MOST_BYTES = 1 << 30
_LEAST_SWEPT = 64


class Unread:
    def __init__(self) -> None:
        self.forget()

    def __len__(self) -> int:
        return len(self._sizes)

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._sizes: dict[str, int] = {}  # by id
        self._size_bytes = 0
        self._next_sweep = _LEAST_SWEPT  # it doubles, so that each entry is looked at a few times

    def add(self, sent: list[tuple[str, int]]) -> None:
        """Takes ids and sizes."""
        with self._lock:
            for ref_id, size_bytes in sent:
                if size_bytes:
                    self._sizes[ref_id] = size_bytes
                    self._size_bytes += size_bytes

    def has_room(self, client: LowLevel, size_bytes: int) -> bool:
        with self._lock:
            if not self._fits(size_bytes) or len(self._sizes) >= self._next_sweep:
                self._sweep(client)
            return self._fits(size_bytes)

    def _fits(self, size_bytes: int) -> bool:
        return not self._size_bytes or self._size_bytes + size_bytes <= MOST_BYTES

    def _sweep(self, client: LowLevel) -> None:
        self._sizes = {key: size for key, size in self._sizes.items() if _is_open(client, key)}
        self._size_bytes = sum(self._sizes.values())
        self._next_sweep = max(2 * len(self._sizes), _LEAST_SWEPT)


def _is_open(client: LowLevel, ref_id: str) -> bool:
    try:
        return client.is_open(ref_id)
    except HandleNotFound:  # it was of an earlier service
        return False


unread = Unread()
os.register_at_fork(after_in_child=unread.forget)
