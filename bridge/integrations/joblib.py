"""A joblib backend whose tasks' large arguments and results go through the arena.

joblib's own processes run the tasks, and loky's pickler takes all but the large arrays, so
everything else is as with its default backend.
"""

import gc
import pickle
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from joblib import register_parallel_backend
from joblib.parallel import LokyBackend

from bridge import api
from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.common.warning import never_raising
from bridge.integrations import _private_parts
from bridge.integrations._joblib_batches import (
    REDUCTION,
    Batch,
    LokyPickler,
    Packed,
    Route,
    Task,
    calls_in,
)
from bridge.integrations._pickling import client_at

__all__ = ["register"]

_EXECUTOR = "joblib.externals.loky.process_executor"
_PRIVATE_PARTS = (
    f"{REDUCTION}:get_loky_pickler",
    f"{_EXECUTOR}:_get_memory_usage(pid, force_gc)",
    "joblib.parallel:LokyBackend.submit(self, func, callback)",
)

# For each of loky's executors, a client at each endpoint. The tasks and results on their way end
# with its session, since nobody can say which they are once the executor's processes are killed.
_owners: WeakKeyDictionary[Any, dict[str, Client]] = WeakKeyDictionary()


def register(endpoint: str | None = None) -> None:
    """Adds joblib's backend "bridge", which uses the worker at `bridge.connect(endpoint)`."""
    register_parallel_backend("bridge", partial(_Backend, endpoint=endpoint))


def _private_bytes(pid: int, force_gc: bool = False) -> int:
    if force_gc:
        gc.collect()
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - memory.shared)


def _run(route: Route, batched_calls: Any, tasks: list[Task]) -> Packed:
    """In joblib's process."""
    # Or loky would take the arena's pages for a leak, and replace this process again and again.
    vars(import_module(_EXECUTOR)).update(_get_memory_usage=_private_bytes)
    batched_calls.items = calls_in(tasks)
    results = batched_calls()
    return LokyPickler(route, False).packed(results)


class _Backend(LokyBackend):  # type: ignore[misc]
    def __init__(self, *arguments: Any, endpoint: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._endpoint = endpoint
        self._route: Route | None = None
        self._owners: dict[str, Client] = {}  # those of its executor

    def configure(self, *arguments: Any, **options: Any) -> Any:
        processes = super().configure(*arguments, **options)
        self._route = None
        shares_writes = options.get("mmap_mode") in ("r+", "w+")
        if shares_writes or not _private_parts.are_there(*_PRIVATE_PARTS):
            return processes
        own = client_at(self._endpoint)
        client = LowLevel(own)
        if reason := client.fallback_reason():
            client.fall_back(reason)
        elif not hasattr(self, "_workers"):
            _private_parts.warn_of_change("joblib.parallel.LokyBackend._workers")
        else:
            self._route = self._route_to(own.endpoint)
        return processes

    def _route_to(self, endpoint: str) -> Route:
        self._owners = _owners.setdefault(self._workers, {})
        owner = self._owners.get(endpoint)
        if owner is None:
            owner = self._owners.setdefault(endpoint, api.connect(endpoint))
        return Route(endpoint, LowLevel.live(owner).session_id)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """joblib calls it after any failure. It kills the processes, and may start others."""
        owners = self._owners
        super().abort_everything(ensure_ready)
        while owners:
            _, owner = owners.popitem()
            owner.disconnect()

    def submit(self, func: Any, callback: Any = None) -> Any:
        if self._route and not _lists_its_calls(func):
            with never_raising():  # this may be one of joblib's threads
                _private_parts.warn_of_change("joblib.parallel.BatchedCalls")
            self._route = None
        if self._route is None:
            return super().submit(func, callback)
        result: Future[Any] = Future()
        if callback:
            result.add_done_callback(callback)
        try:
            tasks = Batch(self._route).pack(func.items)
        except Exception as error:  # one of joblib's threads would lose it
            failure = pickle.PicklingError("Could not pickle the task to send it to the workers.")
            failure.__cause__ = error
            result.set_exception(failure)
            return result
        func.items = []
        super().submit(partial(_run, self._route, func, tasks), partial(_finish, result))
        return result


def _lists_its_calls(batched_calls: Any) -> bool:
    items = getattr(batched_calls, "items", None)
    return type(items) is list and all(type(call) is tuple and len(call) == 3 for call in items)


def _finish(result: Future[Any], sent: Future[Packed]) -> None:
    """It takes the result even if nobody wants it any more, since that frees it."""
    try:
        value = sent.result().open()
    except BaseException as error:
        result.set_exception(error)
    else:
        result.set_result(value)
