"""What the table does not say and the next worker must know: the clients, channels and calls.

Each change is appended to a log, in memory that the supervisor keeps. One store of the log's end
commits it, so a worker may die at any point, and it never waits for the supervisor.
"""

import mmap
from typing import Any

import msgspec

from bridge.errors import CapacityExceeded

_AREA_BYTES = 64 << 20  # there are two, and compacting moves the log to the other
_FIRST = mmap.PAGESIZE  # the word before them is the log's end
_SECOND = _FIRST + _AREA_BYTES
_SLACK_BYTES = 1 << 20  # of outdated changes, before the log is compacted


def new_memory() -> mmap.mmap:
    """Shared with each forked worker. Only the pages in use take memory."""
    return mmap.mmap(-1, _SECOND + _AREA_BYTES)


class Checkpoint:
    def __init__(self, memory: mmap.mmap) -> None:
        self._memory, self._end = memory, memoryview(memory)[:8].cast("Q")
        self._records: dict[tuple[str, int], bytes] = {}  # the oldest first
        self._live_bytes = 0
        self._end[0] = self._end[0] or _FIRST
        at = self._start = _FIRST if self._end[0] < _SECOND else _SECOND
        while at < self._end[0]:
            record = memory[at : (at := at + 4 + int.from_bytes(memory[at : at + 4]))]
            topic, key, value = msgspec.msgpack.decode(record[4:])
            self._apply(topic, key, value, record)

    def inherit(self, topic: str) -> dict[int, Any]:
        """By key, the oldest first."""
        return {
            key: msgspec.msgpack.decode(record[4:])[2]
            for (own, key), record in self._records.items()
            if own == topic
        }

    def save(self, topic: str, key: int, value: object) -> None:
        """None forgets it."""
        body = msgspec.msgpack.encode((topic, key, value))
        record = len(body).to_bytes(4) + body
        if value is not None and self._live_bytes + len(record) > _AREA_BYTES - _SLACK_BYTES:
            raise CapacityExceeded(
                f"the worker's records of clients and open channels may take {_AREA_BYTES} bytes"
            )
        used = self._end[0] + len(record) - self._start
        if used >= min(2 * self._live_bytes + _SLACK_BYTES, _AREA_BYTES):
            self._compact()
        self._write(self._end[0], record)
        self._apply(topic, key, value, record)

    def _apply(self, topic: str, key: int, value: object, record: bytes) -> None:
        self._live_bytes -= len(self._records.get((topic, key), b""))
        if value is None:
            self._records.pop((topic, key), None)
        else:
            self._records[topic, key] = record
            self._live_bytes += len(record)

    def _write(self, at: int, records: bytes) -> None:
        self._memory[at : at + len(records)] = records
        self._end[0] = at + len(records)

    def _compact(self) -> None:
        self._start = _FIRST if self._start == _SECOND else _SECOND
        self._write(self._start, b"".join(self._records.values()))
