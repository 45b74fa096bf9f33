"""Chooses who sends a key to whom, so that its bytes reach each host once. Dask does the rest."""

import asyncio
import weakref
from typing import Any

from distributed.active_memory_manager import ReduceReplicas

BROADCAST_PREFIX = "bridge-broadcast-"
BUILT_PREFIX = "bridge-built-"

_MOST_TRIES = 3  # after which the fault is more likely the recipient's than the senders'


class _Spread:
    """One key's transfers. A host sends to one other at a time, so the copies double each round."""

    def __init__(self) -> None:
        self.arrivals: dict[str, asyncio.Lock] = {}  # by host, whose workers take turns
        self.sending_hosts: set[str] = set()
        self.transfer_ended = asyncio.Event()


class Spreading:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._hosts: dict[str, str] = {}  # by the addresses of their workers
        self._spreads: weakref.WeakValueDictionary[str, _Spread] = weakref.WeakValueDictionary()

    def join(self, worker: str, host_id: str) -> None:
        self._hosts[self._scheduler.coerce_address(worker)] = host_id

    def leave(self, worker: str) -> None:
        self._hosts.pop(worker, None)

    def host_of(self, worker: str) -> str:
        return self._hosts.get(worker, worker)

    def holders(self, key: str) -> list[str]:
        task = self._scheduler.tasks.get(key)
        return [worker.address for worker in task.who_has or ()] if task else []

    def emptiest_worker(self) -> tuple[str, str] | None:
        """Its address and its id."""
        worker = min(self._scheduler.running, key=lambda own: own.nbytes, default=None)
        return (worker.address, worker.server_id) if worker else None

    async def spread(self, key: str) -> None:
        """A worker that it does not reach fetches the key when a task needs that."""
        workers = [worker.address for worker in self._scheduler.running]
        await asyncio.gather(*(self.bring(key, worker) for worker in workers))

    async def bring(self, key: str, worker: str) -> None:
        spread = self._spreads.setdefault(key, _Spread())
        failed: set[str] = set()
        async with spread.arrivals.setdefault(self.host_of(worker), asyncio.Lock()):
            while worker in self._scheduler.workers and len(failed) < _MOST_TRIES:
                holders = [holder for holder in self.holders(key) if holder not in failed]
                if worker in holders or not holders:
                    return
                source = self._choose(spread, holders, worker)
                if source is None:
                    await spread.transfer_ended.wait()
                elif not await self._transfer(spread, key, source, worker):
                    failed.add(source)

    def _choose(self, spread: _Spread, holders: list[str], worker: str) -> str | None:
        neighbours = [own for own in holders if self.host_of(own) == self.host_of(worker)]
        idle = [own for own in holders if self.host_of(own) not in spread.sending_hosts]
        return next(iter(neighbours or idle), None)

    async def _transfer(self, spread: _Spread, key: str, source: str, worker: str) -> bool:
        busy_hosts = {self.host_of(source)} - {self.host_of(worker)}
        spread.sending_hosts |= busy_hosts
        try:
            if await self._scheduler.gather_on_worker(worker, {key: [source]}):
                return False
            self._scheduler.add_keys(worker, [key])  # which frees a key that was released meanwhile
            return True
        finally:
            spread.sending_hosts -= busy_hosts
            spread.transfer_ended.set()
            spread.transfer_ended.clear()


class _ReduceOtherReplicas(ReduceReplicas):
    def run(self) -> Any:
        for suggestion in super().run():
            if not str(suggestion.ts.key).startswith((BROADCAST_PREFIX, BUILT_PREFIX)):
                yield suggestion


def spare_replicas(scheduler: Any) -> None:
    """Within seconds, Dask would take a value that is to stay on each host off all but one."""
    manager = scheduler.extensions.get("amm")
    for policy in [*manager.policies] if manager else []:
        if type(policy) is ReduceReplicas:
            manager.policies.remove(policy)
            manager.add_policy(_ReduceOtherReplicas())
