"""Keeps the names that are persisted in step with their files."""

import errno
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from bridge._native import SEGMENT_BITS, DeviceBlock, DiskCopy, OpenHandle, block_bytes, now_ns
from bridge.common.sizes import exact_size
from bridge.errors import BridgeError, CapacityExceeded, StorageError, TooLarge
from bridge.gpu import copies
from bridge.telemetry import events
from bridge.telemetry.events import NOBODY, Caller
from bridge.worker import guard
from bridge.worker.disk import value_file
from bridge.worker.disk.catalog import Catalog
from bridge.worker.disk.jobs import Jobs
from bridge.worker.disk.pieces import Data
from bridge.worker.disk.space import SPILL_FILE, DiskSpace
from bridge.worker.disk.spilling import Report
from bridge.worker.disk.value_file import Stored
from bridge.worker.recovery.journal import Counter
from bridge.worker.store.names import Names
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NotYet

_KEPT_OUTCOMES = 8192

Close = Callable[[int, str, Caller, float], object]  # a handle, for a reason


@dataclass(slots=True)
class _Value:
    name: str
    handle: int
    file_bytes: int


@dataclass(slots=True)
class _Write:
    file: int
    value: _Value
    caller: Caller
    opened: OpenHandle  # pins its blocks
    blocks: list[int]  # that each buffer is the whole of, or zero
    started_ns: int


class Persistence:
    def __init__(
        self,
        store: Store,
        names: Names,
        counters: memoryview,
        arena: memoryview,
        catalog: Catalog,
        space: DiskSpace,
        jobs: Jobs,
        close: Close,
        report: Report,
    ) -> None:
        self._store, self._names, self._counters, self._arena = store, names, counters, arena
        self._catalog, self._space, self._jobs = catalog, space, jobs
        self._close, self._report = close, report
        self._values: dict[int, _Value] = {}  # by file, as are the next two
        self._removing: dict[int, _Value] = {}
        self._removed: dict[int, int] = {}  # the sizes of those that blocks may still refer to
        self._deleting = 0
        self._writing: set[int] = set()  # handles
        self._outcomes: dict[int, BridgeError | None] = {}  # of recent writes, by handle
        self._failed_removals: dict[int, tuple[_Value, BaseException]] = {}
        self._last_file = SPILL_FILE

    def __len__(self) -> int:
        return len(self._values)

    def load(self, now: float) -> None:
        """Give every stored value its name, but not one that an earlier worker saw closed."""
        values, removed, highest = self._catalog.scan()
        named_up_to = self._counters[Counter.PERSISTED]
        self._last_file = max(self._last_file, highest, named_up_to)
        for file in removed:
            path = self._catalog.path_of(file, "old")
            self._removed[file] = path.stat().st_size if path.exists() else 0
            self._space.persisted_bytes += self._removed[file]
        for file, stored in values.items():
            value = _Value(stored.name, self._names.handle_of(stored.name), _file_bytes(stored))
            self._space.persisted_bytes += value.file_bytes
            is_open = self._store.channel_admin.persisted_in(value.handle) == file
            if is_open and not self._was_on_gpu(value.handle):
                self._values[file] = value
            elif (
                is_open
                or file > named_up_to
                or (self._store.index.has_set_aside and not value.handle)
            ):
                value.handle = self._add_spilled(file, stored, now)
                guard.for_peer("name a persisted value", self._publish, file, value, NOBODY, now)
            else:
                value.handle = 0
                self._remove(file, value)
        self._counters[Counter.PERSISTED] = self._last_file

    def _was_on_gpu(self, handle: int) -> bool:
        """That memory went with the last worker."""
        return any(own.extent[0] >> SEGMENT_BITS for own in self._store.residency.blocks_of(handle))

    def save(self, handle: int, name: str, caller: Caller, now: float) -> None:
        """Returns once the handle is on disk and has its name. Until then, raises `NotYet`."""
        if handle in self._outcomes or self._store.channel_admin.persisted_in(handle):
            if error := self._outcomes.get(handle):
                raise type(error)(*error.args)  # or it would keep the request's data alive
            return
        if handle not in self._writing:
            try:
                self._begin(handle, name, caller, now)
            except BridgeError:
                self._close(handle, "cancelled", caller, now)
                raise
        raise NotYet()

    def confirm_removal(self, name_or_handle: str | int, now: float) -> None:
        """Raises `NotYet` until a close of that persisted value is on disk."""
        self.poll(now)
        if any(name_or_handle in (value.name, value.handle) for value in self._removing.values()):
            raise NotYet()
        for file, (value, error) in self._failed_removals.items():
            if name_or_handle in (value.name, value.handle):
                del self._failed_removals[file]
                raise StorageError(f"{value.name!r} may come back at the next start: {error}")

    def poll(self, now: float) -> None:
        persisted_in = self._store.channel_admin.persisted_in
        for file in self._store.index.take_closed_files():
            if (value := self._values.get(file)) and persisted_in(value.handle) != file:
                self._remove(file, self._values.pop(file))
        if self._removed:
            self._space.poll(now)
            for file in [file for file in self._removed if not self._space.references[file]]:
                del self._space.references[file]
                self._deleting += 1
                finish = partial(self._finish_deletion, self._removed.pop(file))
                self._jobs.submit("persist", partial(self._catalog.delete, file), finish)

    def housekeeping(self) -> None:
        """A view of a removed value needs only its memory, and not its file."""
        for file in list(self._removed)[:16]:
            self._store.residency.drop_copies_of_resident(file, self._removed[file])
            self._removed[file] = self._removed.pop(file)  # the others' turn comes first

    def _begin(self, handle: int, name: str, caller: Caller, now: float) -> None:
        store, space = self._store, self._space
        if (opened := store.handles.session.open(handle)) is None:
            raise StorageError(f"{name!r} was closed before it was known to be on disk")
        if store.handles.is_ready(handle) is None:
            raise NotYet()
        if sum(sizes := [buffer.size for buffer in opened.buffers]) > store.capacity_bytes:
            raise TooLarge(
                f"cannot persist {name!r}: it takes {exact_size(sum(sizes))}, and would have to "
                f"come back through an arena whose capacity is {exact_size(store.capacity_bytes)}"
            )
        stored = Stored(name, opened.layout, opened.details, sizes, [(1 << 64) - 1] * len(sizes))
        value = _Value(name, handle, _file_bytes(stored))
        if not space.take_for_value(value.file_bytes, now):
            self.housekeeping()
            self.poll(now)
            if self._removing or self._deleting:
                raise NotYet()
            raise CapacityExceeded(
                f"cannot persist {name!r}: it takes {exact_size(value.file_bytes)} on disk, and "
                f"{exact_size(space.used_bytes)} of a disk_capacity of "
                f"{exact_size(space.capacity_bytes)} is in use. Any earlier version is unchanged"
            )
        extents = {block.id: block.extent for block in store.residency.blocks_of(handle)}
        buffers: list[Data] = []
        blocks = []
        for region in opened.buffers:
            if isinstance(region, DeviceBlock):
                buffers.append(copies.download_in_pieces(store.devices.locate(region), region))
                blocks.append(0)
                continue
            offset, size_bytes = extents.get(region.block, (0, 0))
            is_whole = size_bytes == block_bytes(region.size) and region.address % 64 == 0
            buffers.append(self._arena[offset:][:size_bytes] if is_whole else memoryview(region))
            blocks.append(region.block if is_whole else 0)
        self._last_file += 1
        write = _Write(self._last_file, value, caller, opened, blocks, now_ns())
        work = partial(self._catalog.add, write.file, stored, buffers)
        self._jobs.submit("persist", work, partial(self._finish_write, write))
        self._writing.add(handle)

    def _finish_write(self, write: _Write, outcome: Future[Stored], now: float) -> None:
        store, value, file, handle = self._store, write.value, write.file, write.value.handle
        self._writing.remove(handle)
        if len(self._outcomes) >= _KEPT_OUTCOMES:
            del self._outcomes[next(iter(self._outcomes))]
        if error := outcome.exception():
            self._space.persisted_bytes -= value.file_bytes
            is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            self._outcomes[handle] = (CapacityExceeded if is_full else StorageError)(
                f"cannot persist {value.name!r} in {self._catalog.path_of(file).parent} on disk: "
                f"{error}. Any earlier version is unchanged"
            )
            self._close(handle, "cancelled", write.caller, now)
            return
        stored, self._outcomes[handle] = outcome.result(), None
        for block, copy in zip(write.blocks, _copies(file, stored), strict=True):
            self._space.references[file] += bool(block) and store.residency.set_copy(block, copy)
        try:
            if not self._publish(file, value, write.caller, now):
                # Its producer has given up, but the old version has gone from the disk already.
                value.handle = self._add_spilled(file, stored, now)
                self._publish(file, value, write.caller, now)
        except CapacityExceeded as refusal:  # there is no room for another name
            self._outcomes[handle] = CapacityExceeded(str(refusal))
            self._remove(file, self._values.pop(file))
        self._counters[Counter.PERSISTED] = file
        self._report(events.PERSIST, value.handle, write.started_ns)

    def _add_spilled(self, file: int, stored: Stored, now: float) -> int:
        self._space.references[file] += len(stored.sizes)
        buffers = list(zip(stored.sizes, _copies(file, stored), strict=True))
        return self._store.residency.add_spilled(buffers, stored.layout, stored.details, now)

    def _publish(self, file: int, value: _Value, caller: Caller, now: float) -> bool:
        """False if its handle has closed."""
        self._values[file] = value
        return self._names.publish(
            value.handle, lambda old, reason: self._close(old, reason, caller, now), file
        )

    def _remove(self, file: int, value: _Value) -> None:
        self._removing[file] = value
        work = partial(self._catalog.remove, file, value.name)
        self._jobs.submit("persist", work, partial(self._finish_removal, file))

    def _finish_removal(self, file: int, outcome: Future[None], now: float) -> None:
        value = self._removing.pop(file)
        if error := outcome.exception():
            guard.log.error("could not remove %r from the disk: %s", value.name, error)
            self._failed_removals[file] = value, error
        else:
            self._removed[file] = value.file_bytes

    def _finish_deletion(self, file_bytes: int, outcome: Future[None], now: float) -> None:
        self._deleting -= 1
        outcome.result()
        self._space.persisted_bytes -= file_bytes


def _file_bytes(stored: Stored) -> int:
    return stored.positions()[-1] + len(value_file.trailer_of(stored))


def _copies(file: int, stored: Stored) -> list[DiskCopy]:
    return [
        DiskCopy(file, *pair) for pair in zip(stored.positions(), stored.checksums, strict=False)
    ]
