"""Describes the values of a module's attributes in plain terms, with no pickle.

A number, a text or None stands for itself. Anything else is a list that begins with its tag:

- ["module", path] and ["tensor", key] are parts of the module itself.
- ["list", items], ["tuple", items], ["dict", entries] and ["OrderedDict", entries] are containers.
- ["object", class, attributes] is an object that is no more than its attributes.
- ["generator", kind, state] is a generator of random numbers.
- ["value", value, class, fingerprint] is anything else that `put` takes.
- ["compared", class, fingerprint] cannot be sent, so the reader's module must have the same.
- ["own"] is a lock, a logger, a connection or the like, of which each process has its own.
"""

import io
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bridge.codecs.converters import class_names, instances, own_say
from bridge.dependencies import fingerprints
from bridge.dependencies.kinds import PLAIN, is_service
from bridge.errors import UnsupportedType
from bridge.integrations._modules import generators
from bridge.integrations._modules.slots import join

_MOST_DEPTH = 20  # each level takes two of a tree's


def is_bare_object(x: Any) -> bool:
    return instances.base_of(type(x)) is object and own_say.is_raw(type(x))


class _Loop(Exception):
    """Its argument contains itself, which no tree can."""


class Describer:
    def __init__(
        self, paths: dict[int, str], keys: dict[int, str], can_put: Callable[[Any], bool]
    ) -> None:
        """`paths` has the module's submodules, and `keys` its tensors, by their ids."""
        self._paths = paths
        self._keys = keys
        self._can_put = can_put
        self._described: dict[int, tuple[Any, Any]] = {}  # each kept alive, with its description
        self._open: set[int] = set()  # the ids of those that are being described

    def describe(self, x: Any, where: str, depth: int = 0) -> Any:
        if type(x) in PLAIN:
            return x
        if id(x) in self._paths:
            return ["module", self._paths[id(x)]]
        if id(x) in self._keys:
            return ["tensor", self._keys[id(x)]]
        if id(x) in self._open:
            raise _Loop(x)
        if id(x) not in self._described:
            self._described[id(x)] = x, self._describe_open(x, where, depth)
        return self._described[id(x)][1]

    def _describe_open(self, x: Any, where: str, depth: int) -> list[Any]:
        self._open.add(id(x))
        try:
            return self._describe_new(x, where, depth)
        except _Loop as loop:
            if loop.args[0] is not x:
                raise
            return self.compared(x, where)
        finally:
            self._open.remove(id(x))

    def describe_all(self, entries: dict[Any, Any], where: str, depth: int = 0) -> dict[Any, Any]:
        return {
            key: self.describe(value, join(where, str(key)), depth)
            for key, value in entries.items()
        }

    def compared(self, x: Any, where: str) -> list[Any]:
        return ["compared", type(x).__name__, self.digest_of(x, where)]

    def digest_of(self, x: Any, where: str) -> bytes:
        found = fingerprints.of(x, self._paths)
        if held := [self._keys[id(own)] for own in found.tensors if id(own) in self._keys]:
            raise UnsupportedType(
                f"{where!r} has the tensor {held[0]!r} where load_module could not replace it"
            )
        return found.digest

    def _describe_new(self, x: Any, where: str, depth: int) -> list[Any]:
        kind = type(x)
        if is_service(kind) or issubclass(kind, io.IOBase | weakref.ref):
            return ["own"]
        if depth >= _MOST_DEPTH:
            return self.compared(x, where)
        if kind in (list, tuple):
            return [kind.__name__, [self.describe(item, where, depth + 1) for item in x]]
        if kind in (dict, OrderedDict) and PLAIN.issuperset(map(type, x)):
            return [kind.__name__, self.describe_all(x, where, depth + 1)]
        if generator := generators.describe(x):
            return ["generator", *generator]
        if is_bare_object(x):
            state = self.describe_all(instances.state_of(x), where, depth + 1)
            return ["object", class_names.name_of(kind), state]
        if not self._can_put(x):
            return self.compared(x, where)
        is_array = isinstance(x, np.ndarray | torch.Tensor)  # which a reader is to share
        return ["value", x, kind.__name__, None if is_array else self.digest_of(x, where)]
