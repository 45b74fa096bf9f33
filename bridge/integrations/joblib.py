"""A joblib backend whose tasks' large arguments and results go through the arena.

joblib's own processes run the tasks, and loky's pickler takes all but the large arrays, so
everything else is as with its default backend.
"""

import gc
import io
import mmap
import pickle
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import psutil
from joblib import register_parallel_backend
from joblib.parallel import LokyBackend

from bridge.client.lowlevel import LowLevel
from bridge.client.references import reduce_records
from bridge.codecs.converters.records import Records
from bridge.common.pickles import Unpickler, leaf
from bridge.common.warning import never_raising
from bridge.integrations import _private_parts
from bridge.integrations._pickling import Pickler, client_at, overriding
from bridge.integrations._repeats import repeats

__all__ = ["register"]

_LEAST_BYTES = 256 << 10  # anything smaller is quicker through the pipe
_UNWRITABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_REDUCTION = "joblib.externals.loky.backend.reduction"
_EXECUTOR = "joblib.externals.loky.process_executor"
_PRIVATE_PARTS = (
    f"{_REDUCTION}:get_loky_pickler",
    f"{_EXECUTOR}:_get_memory_usage(pid, force_gc)",
    "joblib.parallel:LokyBackend.submit(self, func, callback)",
)


def register(endpoint: str | None = None) -> None:
    """Adds joblib's backend "bridge", which uses the worker at `bridge.connect(endpoint)`."""
    register_parallel_backend("bridge", partial(_Backend, endpoint=endpoint))


class _Route(NamedTuple):
    endpoint: str
    session: int  # of the caller, with which the handles end


class _Packed(NamedTuple):
    data: bytes
    mapped: list[Any]  # the arrays that joblib is to pass itself

    def open(self) -> Any:
        return Unpickler(self.data, self.mapped).load()


class _Pickler(Pickler):
    def __init__(self, route: _Route, is_task: bool) -> None:
        super().__init__(route.endpoint, _LEAST_BYTES, route.session, pickle.HIGHEST_PROTOCOL)
        self.is_task = is_task
        self._mapped: list[Any] = []

    def make_pickler(self, file: io.BytesIO, protocol: int | None) -> Any:
        chosen = import_module(_REDUCTION).get_loky_pickler()
        return overriding(chosen)(file, protocol=protocol)

    def reduce(self, x: Any) -> Any:
        """joblib passes a mapped file by its name, and tasks rely on their writes reaching it."""
        if isinstance(x, np.ndarray) and _is_mapped_file(x):
            self._mapped.append(x)
            return leaf, (len(self._mapped) - 1,)
        return reduce_records(x) if type(x) is Records else super().reduce(x)

    def packed(self, value: Any) -> _Packed:
        return _Packed(bytes(self.pack(value)), self._mapped)


def _is_mapped_file(x: Any) -> bool:
    while isinstance(x, np.ndarray) and not isinstance(x.base, mmap.mmap):
        x = x.base
    return isinstance(x, np.memmap)


class _Batch:
    """Pickles the tasks of a batch one by one, so that each has arguments of its own to write to.

    A task is its function and its arguments, each of which may be packed. A function that is None
    is packed with the arguments.
    """

    def __init__(self, route: _Route) -> None:
        self._route = route
        self._picklers: list[_Pickler] = []  # those that have made handles
        self._functions: dict[int, _Packed | None] = {}  # by their ids

    def pack(self, calls: list[tuple[Any, Any, Any]]) -> list[tuple[Any, Any]]:
        try:
            return [self._task(*call) for call in calls]
        finally:
            repeats.end_task()

    def discard(self) -> None:
        for pickler in self._picklers:
            pickler.discard()

    def _task(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if id(function) not in self._functions:
            self._functions[id(function)] = self._for_all_tasks(function)
        common = self._functions[id(function)]
        if common is None:
            return None, self._pack((function, args, kwargs))
        if _UNWRITABLE.issuperset(map(type, (*args, *kwargs.values()))):
            return common, (args, kwargs)
        return common, self._pack((args, kwargs))

    def _for_all_tasks(self, function: Any) -> _Packed | None:
        """Pickling a lambda takes longer than many a task. None if it has data to write to."""
        is_builtin = type(function) is BuiltinFunctionType and type(function.__self__) is ModuleType
        if not is_builtin and type(function) not in (FunctionType, np.ufunc):
            return None
        pickler = _Pickler(self._route, True)
        packed = pickler.packed(function)
        pickler.discard()
        return None if pickler.has_large_data else packed

    def _pack(self, value: Any) -> _Packed:
        pickler = _Pickler(self._route, True)
        packed = pickler.packed(value)
        if pickler.sent:
            self._picklers.append(pickler)
        return packed


def _calls_in(tasks: list[tuple[Any, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    """Opens each as its turn comes."""
    functions: dict[int, Any] = {}
    for common, own in tasks:
        opened = own.open() if type(own) is _Packed else own
        if common is None:
            yield opened
            continue
        if id(common) not in functions:
            functions[id(common)] = common.open()
        yield functions[id(common)], *opened


def _private_bytes(pid: int, force_gc: bool = False) -> int:
    if force_gc:
        gc.collect()
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - memory.shared)


def _run(route: _Route, batched_calls: Any, tasks: list[tuple[Any, Any]]) -> _Packed:
    """In joblib's process. The result lasts for as long as the caller does."""
    # Or loky would take the arena's pages for a leak, and replace this process again and again.
    vars(import_module(_EXECUTOR)).update(_get_memory_usage=_private_bytes)
    batched_calls.items = _calls_in(tasks)
    results = batched_calls()
    return _Pickler(route, False).packed(results)


class _Backend(LokyBackend):  # type: ignore[misc]
    def __init__(self, *arguments: Any, endpoint: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._endpoint = endpoint
        self._route: _Route | None = None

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
        else:
            self._route = _Route(own.endpoint, client.session_id)
        return processes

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
        batch = _Batch(self._route)
        try:
            tasks = batch.pack(func.items)
        except Exception as error:  # one of joblib's threads would lose it
            batch.discard()
            failure = pickle.PicklingError("Could not pickle the task to send it to the workers.")
            failure.__cause__ = error
            result.set_exception(failure)
            return result
        func.items = []
        super().submit(partial(_run, self._route, func, tasks), partial(_finish, batch, result))
        return result


def _lists_its_calls(batched_calls: Any) -> bool:
    items = getattr(batched_calls, "items", None)
    return type(items) is list and all(type(call) is tuple and len(call) == 3 for call in items)


def _finish(batch: _Batch, result: Future[Any], sent: Future[_Packed]) -> None:
    """It takes the result even if nobody wants it any more, since that frees it."""
    try:
        value = sent.result().open()
    except BaseException as error:
        batch.discard()
        result.set_exception(error)
    else:
        result.set_result(value)
