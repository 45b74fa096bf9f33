"""The turn to build a value, which is a lease on one of Dask's semaphores."""

from typing import Any, NamedTuple


class _Lease(NamedTuple):
    name: str
    worker: str


class Turns:
    """A lease ends with its worker. Dask's own would end after a time, however long a build is."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._semaphores = scheduler.extensions["semaphores"]
        self._wanted: dict[str, _Lease] = {}  # by id: those that are held or waited for

    async def take(self, name: str, worker: str, lease_id: str, timeout_s: float | None) -> bool:
        worker = self._scheduler.coerce_address(worker)
        if worker not in self._scheduler.workers:
            return False
        self._wanted[lease_id] = _Lease(name, worker)
        self._semaphores.create(name, max_leases=1, lease_timeout=None)
        is_granted = await self._semaphores.acquire(name, timeout_s, lease_id)
        if lease_id not in self._wanted:  # it was ended during the wait
            self._release(name, lease_id)
            return False
        return bool(is_granted)

    def end(self, lease_id: str) -> None:
        if lease := self._wanted.pop(lease_id, None):
            self._release(lease.name, lease_id)

    def end_all_of(self, worker: str) -> None:
        for lease_id, lease in [*self._wanted.items()]:
            if lease.worker == worker:
                self.end(lease_id)

    def _release(self, name: str, lease_id: str) -> None:
        semaphores = self._semaphores
        if lease_id in semaphores.leases.get(name, ()):
            semaphores.release(name, lease_id)
        if not (semaphores.leases.get(name) or semaphores.metrics["pending"].get(name)):
            semaphores.close(name)
