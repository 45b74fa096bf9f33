"""Remembers the digests of large values, so that a hit in a loop need not read them through."""

import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge.dependencies.allowance import Allowance
from bridge.dependencies.kinds import Digested

_MOST_RECORDS = 4096
_SAMPLES = 16


class Record:
    """It keeps its value alive only if that has no weak references, and until `sweep` runs."""

    def __init__(self, value: Any, found: Digested, tensors: Sequence[Any] = ()) -> None:
        key = id(value)
        self.kept: Any = None
        try:
            self._alive = weakref.ref(value, lambda _: _records.pop(key, None))
        except TypeError:
            self.kept = value
        self.allowance = Allowance()
        self.is_volatile = False  # it has been seen to change in place, so it is always read
        self.update(value, found, tensors)

    def update(self, value: Any, found: Digested, tensors: Sequence[Any]) -> None:
        self.found = found
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._sample = self._sample_of(value)

    def is_orphaned(self) -> bool:
        """Whether nothing else refers to its value."""
        return self._alive() is None if self.kept is None else sys.getrefcount(self.kept) <= 2

    def may_stand_for(self, value: Any) -> bool:
        if self.is_volatile or self.allowance.take():
            return False
        return bool(self._sample_of(value) == self._sample)

    def _sample_of(self, value: Any) -> Any:
        """A little of it, which shows most changes."""
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return value.shape, value.flat[:: value.size // _SAMPLES + 1].tobytes()
        if kind is list:
            return len(value), [*map(id, value[:: len(value) // _SAMPLES + 1])]
        if kind is dict or kind is set:
            return len(value)
        return [_version_of(tensor()) for tensor in self._tensors]


def _version_of(tensor: Any) -> int:
    """PyTorch counts the changes to a tensor, except in inference mode."""
    return 0 if tensor is None or tensor.is_inference() else int(tensor._version)


_records: dict[int, Record] = {}  # by the id of the value
find: Callable[[int], Record | None] = _records.get


def remember(value: Any, found: Digested, tensors: Sequence[Any] = ()) -> Record:
    if len(_records) >= _MOST_RECORDS:
        _records.clear()
    record = Record(value, found, tensors)
    if record.kept is not None:
        sweep()
        if _sweep_after_collection not in gc.callbacks:
            gc.callbacks.append(_sweep_after_collection)
    _records[id(value)] = record
    return record


def forget(value: Any) -> None:
    _records.pop(id(value), None)


def sweep() -> None:
    """Lets go of the values that nothing else refers to."""
    for key, record in _records.copy().items():
        if record.is_orphaned():
            _records.pop(key, None)


def _sweep_after_collection(phase: str, about: dict[str, int]) -> None:
    if phase == "stop" and about["generation"] == 2:
        sweep()
