"""The parts that work on `data_dir`, as one thing."""

import mmap

from bridge.telemetry.events import NOBODY
from bridge.telemetry.publisher import Publisher
from bridge.wire.messages import DiskStats
from bridge.worker.disk.channel_files import ChannelFiles
from bridge.worker.disk.directory import DataDir
from bridge.worker.disk.files import Files
from bridge.worker.disk.jobs import Jobs
from bridge.worker.disk.persistence import Persistence
from bridge.worker.disk.restoring import Restoring
from bridge.worker.disk.space import DiskSpace
from bridge.worker.disk.spilling import Spilling
from bridge.worker.guard import log
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NoRoom


class Disk:
    def __init__(self, data_dir: DataDir, store: Store, publisher: Publisher) -> None:
        self._data_dir = data_dir
        self._store = store
        self._publisher = publisher
        self._was_in_place = True
        self.jobs = jobs = Jobs()
        self._files = files = Files(data_dir)
        self.space = space = DiskSpace(data_dir, store.residency, jobs)
        arena = memoryview(mmap.mmap(store.admin.arena_fd, 0))
        self._spilling = Spilling(store, arena, data_dir, files, space, jobs, self._report)
        self.restoring = Restoring(store, arena, data_dir, files, jobs, self._report)
        self.persistence = Persistence(store, arena, data_dir, files, space, jobs, self._report)
        self.channel_files = ChannelFiles(
            store, arena, data_dir, files, self.persistence, self.restoring
        )

    def poll(self, now: float) -> bool:
        """True if some work has ended, or some memory has been freed."""
        has_ended = self.jobs.poll(now) or self._spilling.has_freed
        self._spilling.has_freed = False
        self.space.poll(now)
        self.persistence.poll(now)
        return has_ended

    @property
    def has_work(self) -> bool:
        return self._spilling.has_freed

    def make_room(self, lacking_bytes: int, no_room: NoRoom, now: float) -> bool:
        """True while some room is on its way."""
        return self._spilling.make_room(lacking_bytes, no_room, now)

    def put_away(self, handle: int, now: float) -> None:
        """Frees the memory of a persisted value that nobody holds."""
        self._spilling.put_away(handle, now)

    def housekeeping(self, now: float) -> None:
        self.space.housekeeping(now)
        self.persistence.housekeeping()
        self.channel_files.housekeeping(self.space.references)
        is_in_place = self._data_dir.is_in_place()
        if self._was_in_place and not is_in_place:
            log.error(
                "data_dir: %s has been removed or replaced. What is in memory stays, but nothing "
                "can be persisted until the service is started again",
                self._data_dir.path,
            )
        self._was_in_place = is_in_place

    def stats(self, persisted: int) -> DiskStats:
        space, spilled_bytes = self.space, self._store.residency.spilled_bytes
        totals = space.used_bytes, space.capacity_bytes, spilled_bytes, space.persisted_bytes
        return DiskStats(*totals, persisted)

    def finish_jobs(self, now: float) -> None:
        """Those that have been begun, and those that they lead to."""
        while self.jobs.unfinished:
            self.jobs.wait()
            self.poll(now)

    def close(self) -> None:
        self._files.close()

    def _report(self, name: str, handle: int, started_ns: int) -> None:
        if self._publisher.wanted and (described := self._store.handles.describe(handle)):
            self._publisher.publish(name, handle, described[0], NOBODY, started_ns)
