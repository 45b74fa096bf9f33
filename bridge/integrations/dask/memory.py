"""Keeps Dask from counting a shared page more than once against a worker's `memory_limit`.

Dask goes by resident memory, which has a page once for each mapping of it, and also after this
process has let go of its value. Each task that reads a PyTorch tensor or a DataFrame has a mapping
of its own, so that its writes reach no other task.
"""

import pickle
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bridge.integrations.dask.holding import Holding

_FIELD = re.compile(rb"^(VmRSS|RssShmem):\s*(\d+) kB", re.MULTILINE)


class _Resident(NamedTuple):
    own_bytes: int
    shared_bytes: int

    @classmethod
    def of(cls, process: int | str) -> "_Resident":
        """psutil cannot tell shared memory from mapped files."""
        status = Path(f"/proc/{process}/status").read_bytes()
        sizes = {name: int(kib) << 10 for name, kib in _FIELD.findall(status)}
        shared_bytes = sizes.get(b"RssShmem", 0)
        return cls(sizes.get(b"VmRSS", 0) - shared_bytes, shared_bytes)


def count_once(worker: Any) -> None:
    """For the worker's own decisions to spill and to pause."""
    worker.monitor.get_process_memory = _counted_once


def count_as_usual(worker: Any) -> None:
    del worker.monitor.get_process_memory


def _counted_once() -> int:
    resident = _Resident.of("self")
    return resident.own_bytes + min(resident.shared_bytes, Holding.total_bytes)


async def tell_nanny(worker: Any) -> None:
    """A nanny answers only once its worker has started."""
    with suppress(OSError):  # it has gone
        await worker.rpc(worker.nanny).run(function=pickle.dumps(_spare_shared_memory))


def _spare_shared_memory(dask_worker: Any) -> None:
    nanny = dask_worker
    if monitor := nanny.periodic_callbacks.get("memory_monitor"):
        monitor.callback = partial(_monitor, nanny)


def _monitor(nanny: Any) -> None:
    """It kills a worker only for its own pages. The arena has a limit of its own."""
    manager = nanny.memory_manager
    limit_bytes = manager.memory_limit * manager.memory_terminate_fraction
    with suppress(OSError):  # the worker has ended
        if nanny.pid and _Resident.of(nanny.pid).own_bytes > limit_bytes:
            manager.memory_monitor(nanny)
