"""The parts that work on `data_dir`, as one thing."""

import mmap

from bridge.telemetry.events import NOBODY
from bridge.telemetry.publisher import Publisher
from bridge.wire.messages import DiskStats
from bridge.worker.disk.catalog import Catalog
from bridge.worker.disk.directory import DataDir
from bridge.worker.disk.jobs import Jobs
from bridge.worker.disk.persistence import Close, Persistence
from bridge.worker.disk.restoring import Restoring
from bridge.worker.disk.space import DiskSpace
from bridge.worker.disk.spilling import Spilling
from bridge.worker.store.names import Names
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NoRoom


class Disk:
    def __init__(
        self,
        data_dir: DataDir,
        store: Store,
        names: Names,
        counters: memoryview,
        publisher: Publisher,
        close: Close,
    ) -> None:
        self._store, self._publisher = store, publisher
        self.jobs = jobs = Jobs()
        self._catalog = catalog = Catalog(data_dir.values)
        self._space = space = DiskSpace(data_dir, store.residency, jobs)
        arena, report = memoryview(mmap.mmap(store.admin.arena_fd, 0)), self._report
        self._spilling = Spilling(store, arena, data_dir, space, jobs, report)
        self._restoring = Restoring(store, arena, data_dir, catalog, jobs, report)
        self.persistence = Persistence(
            store, names, counters, arena, catalog, space, jobs, close, report
        )
        store.restore = self._restoring.require

    def recover(self, now: float) -> None:
        """Once the table's indexes and the names have been rebuilt."""
        self._space.recover(now)
        self.persistence.load(now)

    def poll(self, now: float) -> bool:
        """True if some work has ended, or some memory has been freed."""
        has_ended = self.jobs.poll(now) or self._spilling.has_freed
        self._spilling.has_freed = False
        self._space.poll(now)
        self.persistence.poll(now)
        return has_ended

    @property
    def has_work(self) -> bool:
        return self._spilling.has_freed

    def make_room(self, lacking_bytes: int, no_room: NoRoom, now: float) -> bool:
        """True while some room is on its way."""
        return self._spilling.make_room(lacking_bytes, no_room, now)

    def housekeeping(self, now: float) -> None:
        self._space.housekeeping(now)
        self.persistence.housekeeping()

    def stats(self) -> DiskStats:
        space, spilled_bytes = self._space, self._store.residency.spilled_bytes
        totals = space.used_bytes, space.capacity_bytes, spilled_bytes, space.persisted_bytes
        return DiskStats(*totals, len(self.persistence))

    def close(self, now: float) -> None:
        """Finish what has been begun for persisted values: a write, a removal, then a deletion."""
        for _ in range(3):
            self.jobs.wait_for("persist")
            self.poll(now)
        self.jobs.wait_for("persist")
        self._catalog.close()

    def _report(self, name: str, handle: int, started_ns: int) -> None:
        if self._publisher.wanted and (described := self._store.handles.describe(handle)):
            self._publisher.publish(name, handle, described[0], NOBODY, started_ns)
