"""Has Dask count a shared page once against a worker's `memory_limit`.

Dask goes by resident memory, which has a page once for each mapping of it. Each task that reads a
PyTorch tensor or a DataFrame has a mapping of its own, so that its writes reach no other task.
"""

import pickle
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bridge.integrations.dask.holding import Holding

_SHARED_KIB = re.compile(r"RssShmem:\s*(\d+)")


def count_once(worker: Any) -> None:
    """For the worker's own decisions to spill and to pause."""
    worker.monitor.get_process_memory = partial(_counted_once, worker.monitor.proc)


def count_as_usual(worker: Any) -> None:
    del worker.monitor.get_process_memory


def _counted_once(process: psutil.Process) -> int:
    """It is called ten times a second, which is too often to walk the page tables."""
    resident_bytes: int = process.memory_info().rss
    status = Path("/proc/self/status").read_text(errors="replace")
    shared_bytes = sum(int(kib) << 10 for kib in _SHARED_KIB.findall(status))
    return resident_bytes - max(shared_bytes - Holding.total_bytes, 0)


async def tell_nanny(worker: Any) -> None:
    """A nanny answers only once its worker has started."""
    with suppress(OSError):  # it has gone
        await worker.rpc(worker.nanny).run(function=pickle.dumps(_check_before_killing))


def _check_before_killing(dask_worker: Any) -> None:
    nanny = dask_worker
    if monitor := nanny.periodic_callbacks.get("memory_monitor"):
        monitor.callback = partial(_monitor, nanny)


def _monitor(nanny: Any) -> None:
    """The proportional size has each page once among all of the mappings that share it."""
    manager = nanny.memory_manager
    limit_bytes = manager.memory_limit * manager.memory_terminate_fraction
    if nanny.pid is None:
        return
    with suppress(psutil.Error):
        process = psutil.Process(nanny.pid)
        if process.memory_info().rss > limit_bytes and process.memory_full_info().pss > limit_bytes:
            manager.memory_monitor(nanny)
