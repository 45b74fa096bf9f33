"""Adds the handlers to the scheduler, and tells them of a worker that has gone."""

from typing import Any

import distributed

from bridge.integrations.dask.on_scheduler.spreading import Spreading, spare_replicas
from bridge.integrations.dask.on_scheduler.turns import Turns
from bridge.integrations.dask.on_scheduler.versions import Versions


class Coordinator(distributed.SchedulerPlugin):
    name = "bridge-coordinator"

    async def start(self, scheduler: Any) -> None:
        self._spreading = Spreading(scheduler)
        self._turns = Turns(scheduler)
        versions = Versions(scheduler, self._spreading)
        spare_replicas(scheduler)
        scheduler.handlers.update(
            bridge_cluster_id=lambda: scheduler.id,
            bridge_join=self._spreading.join,
            bridge_emptiest_worker=self._spreading.emptiest_worker,
            bridge_spread=self._spreading.spread,
            bridge_take_turn=self._turns.take,
            bridge_end_turn=self._turns.end,
            bridge_versions=versions.descriptions,
            bridge_keep=versions.keep,
            bridge_use=versions.use,
            bridge_close=versions.close,
        )

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._spreading.leave(worker)
        self._turns.end_all_of(worker)
