"""Lists the items of a mapping class, for readers that lack the class.

Only the class's own methods know them, and those may change the object, as a cache's do. So they
run on a twin, whose containers are copies and whose arrays are read-only views.
"""

import operator
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np

from bridge.codecs.converters import instances, own_say
from bridge.errors import UnsupportedType


def items_of(x: Any, state: dict[str, Any]) -> dict[Any, Any]:
    """One of its attributes, if that has just those items, so that they are stored once."""
    twins = _Twins()
    try:
        listed = twins.of(x).items()
        items = {twins.original(key): twins.original(value) for key, value in listed}
    except Exception as error:
        raise UnsupportedType(
            f"listing the items of this {type(x).__name__} raised {error!r:.200}: register it "
            "with bridge.register, or connect with pickle=True"
        ) from error
    return next((own for own in state.values() if _has_just(own, items)), items)


def _has_just(candidate: Any, items: dict[Any, Any]) -> bool:
    if type(candidate) is not dict or len(candidate) != len(items):
        return False
    has_keys = all(map(operator.is_, candidate, items))
    return has_keys and all(map(operator.is_, candidate.values(), items.values()))


class _Twins:
    def __init__(self) -> None:
        self._twins: dict[int, Any] = {}  # by the id of each one's original
        self._originals: dict[int, Any] = {}  # by the id of each one's twin

    def original(self, twin: Any) -> Any:
        return self._originals.get(id(twin), twin)

    def of(self, x: Any) -> Any:
        kind = type(x)
        if id(x) in self._twins:
            return self._twins[id(x)]
        if kind is np.ndarray:
            view = x.view()
            view.flags.writeable = False
            return self._pair(x, view)
        if kind is tuple:
            return self._pair(x, tuple(map(self.of, x)))
        if not _can_have_twin(kind):
            return x
        base = instances.base_of(kind)
        twin = self._pair(x, kind() if kind is SimpleNamespace else base.__new__(kind))
        if base is not object:
            contents = instances.BASES[base]
            assert contents.fill
            contents.fill(twin, self._with_twins(contents.plain(x)))
        return instances.set_state(twin, self._with_twins(instances.state_of(x)))

    def _pair(self, x: Any, twin: Any) -> Any:
        self._twins[id(x)] = twin
        self._originals[id(twin)] = x
        return twin

    def _with_twins(self, fresh: Any) -> Any:
        """Keys and the members of sets stay, since they may be hashed by identity."""
        if isinstance(fresh, dict):
            fresh.update({key: self.of(value) for key, value in fresh.items()})
        elif isinstance(fresh, list | deque):
            twins = [self.of(item) for item in fresh]
            fresh.clear()
            fresh.extend(twins)
        return fresh


def _can_have_twin(kind: type) -> bool:
    if kind is SimpleNamespace:
        return True
    base = instances.base_of(kind)
    is_mutable = base is object or instances.BASES[base].fill is not None
    return is_mutable and own_say.is_raw(kind)
