"""Pickles a batch of joblib's tasks so that each has arguments of its own to write to."""

import io
import mmap
import pickle
from collections.abc import Iterator
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bridge.client.references import reduce_records
from bridge.codecs.converters.own import COLLECTIONS
from bridge.common.pickles import Unpickler, leaf
from bridge.dependencies.kinds import PLAIN
from bridge.integrations._pickling import Pickler, overriding
from bridge.integrations._repeats import repeats

REDUCTION = "joblib.externals.loky.backend.reduction"

_LEAST_BYTES = 256 << 10  # anything smaller is quicker through the pipe
_UNWRITABLE = PLAIN | {range}


class Route(NamedTuple):
    endpoint: str
    session: int  # with which the handles end


class Packed(NamedTuple):
    data: bytes
    mapped: list[Any]  # the arrays that joblib is to pass itself

    def open(self) -> Any:
        return Unpickler(self.data, self.mapped).load()


Call = tuple[Any, Any, dict[str, Any]]  # a function, its arguments and its keyword arguments
# A call's values in that order, its keywords, and the writable values by their places, for which
# the first list has None. A function that the whole batch may use is in that list, packed.
Task = tuple[list[Any], tuple[str, ...], Packed | None]


class LokyPickler(Pickler):
    """It leaves all but large data to the pickler that loky would use."""

    def __init__(self, route: Route, is_task: bool) -> None:
        super().__init__(route.endpoint, _LEAST_BYTES, route.session, pickle.HIGHEST_PROTOCOL)
        self.is_task = is_task
        self._mapped: list[Any] = []
        self._has_descriptors = False

    @property
    def can_be_opened_again(self) -> bool:
        """A handle or a file descriptor is taken by whoever opens it first."""
        return not (self.sent or self._has_descriptors)

    def make_pickler(self, file: io.BytesIO, protocol: int | None) -> Any:
        chosen = import_module(REDUCTION).get_loky_pickler()
        return overriding(chosen)(file, protocol=protocol)

    def reduce(self, x: Any) -> Any:
        """joblib passes a mapped file by its name, and tasks rely on their writes reaching it."""
        self._has_descriptors |= type(x).__name__ == "DupFd"
        if isinstance(x, np.ndarray) and _is_mapped_file(x):
            self._mapped.append(x)
            return leaf, (len(self._mapped) - 1,)
        return reduce_records(x) if type(x) in COLLECTIONS else super().reduce(x)

    def packed(self, value: Any) -> Packed:
        return Packed(bytes(self.pack(value)), self._mapped)


def _is_mapped_file(x: Any) -> bool:
    while isinstance(x, np.ndarray) and not isinstance(x.base, mmap.mmap):
        x = x.base
    return isinstance(x, np.memmap)


class Batch:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._functions: dict[int, Packed | None] = {}  # by their ids
        self._reusable: dict[object, Packed] = {}  # by the places and ids of their values

    def pack(self, calls: list[Call]) -> list[Task]:
        try:
            return [self._task(*call) for call in calls]
        finally:
            repeats.end_task()

    def _task(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Task:
        if id(function) not in self._functions:
            self._functions[id(function)] = self._for_all_tasks(function)
        common = self._functions[id(function)]
        values = [common, *args, *kwargs.values()]
        writable = {} if common else {0: function}
        for place in range(1, len(values)):
            if type(values[place]) not in _UNWRITABLE:
                writable[place] = values[place]
                values[place] = None
        return values, tuple(kwargs), self._pack(writable) if writable else None

    def _for_all_tasks(self, function: Any) -> Packed | None:
        """Opening a lambda takes longer than many a task. None if it has data to write to."""
        is_builtin = type(function) is BuiltinFunctionType and type(function.__self__) is ModuleType
        if not is_builtin and type(function) not in (FunctionType, np.ufunc):
            return None
        pickler = LokyPickler(self._route, True)
        packed = pickler.packed(function)
        pickler.discard()
        return None if pickler.has_large_data else packed

    def _pack(self, writable: dict[int, Any]) -> Packed:
        key = *writable, *map(id, writable.values())
        if key in self._reusable:
            return self._reusable[key]
        pickler = LokyPickler(self._route, True)
        packed = pickler.packed(writable)
        if pickler.can_be_opened_again:
            self._reusable[key] = packed
        return packed


def calls_in(tasks: list[Task]) -> Iterator[Call]:
    """Opens each as its turn comes."""
    functions: dict[int, Any] = {}
    for plain, keywords, writable in tasks:
        values = dict(enumerate(plain))
        if common := plain[0]:
            if id(common) not in functions:
                functions[id(common)] = common.open()
            values[0] = functions[id(common)]
        if writable:
            values.update(writable.open())
        function, *arguments = values.values()
        count = len(arguments) - len(keywords)
        yield function, arguments[:count], dict(zip(keywords, arguments[count:], strict=True))
