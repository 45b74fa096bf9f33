"""Makes the values that `describing` has described, out of those that the reader's module has.

It changes none of them. Each that is already as described stays the same object.
"""

import dataclasses
from collections import OrderedDict
from typing import Any

from bridge.codecs.converters import class_names, instances
from bridge.dependencies import fingerprints
from bridge.dependencies.kinds import Absent
from bridge.errors import BadRequest
from bridge.integrations._modules import generators
from bridge.integrations._modules.describing import is_bare_object
from bridge.integrations._modules.slots import join, paths_of

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "OrderedDict": OrderedDict}


def differs(where: str, original: str) -> BadRequest:
    return BadRequest(
        f"module: {where!r} is not as the original's {original} was, and that cannot be sent "
        "without pickling. Make the module as the original was made, or connect with pickle=True "
        "and put the module itself"
    )


class Merger:
    def __init__(self, owners: dict[str, Any], tensors: dict[str, Any]) -> None:
        """`tensors` are the module's new ones."""
        self._owners = owners
        self._tensors = tensors
        self._paths = paths_of(owners)
        self._merged: dict[int, Any] = {}  # by the id of each one's description

    def merge(self, described: Any, own: Any, where: str) -> Any:
        """`own` may be `Absent`, and then so may the result."""
        if type(described) is not list:
            is_equal = type(own) is type(described) and own == described
            return own if is_equal else described
        if described[0] == "own":
            return own
        if id(described) not in self._merged:
            self._merged[id(described)] = self._merge_new(described, own, where)
        return self._merged[id(described)]

    def merge_all(self, entries: dict[Any, Any], own: Any, where: str) -> dict[Any, Any]:
        merged = {
            key: self.merge(described, own.get(key, Absent), join(where, str(key)))
            for key, described in entries.items()
        }
        return {key: value for key, value in merged.items() if value is not Absent}

    def digest_of(self, own: Any) -> bytes:
        return fingerprints.of(own, self._paths).digest

    def _merge_new(self, described: list[Any], own: Any, where: str) -> Any:
        match described:
            case ["module", path]:
                return self._owners[path]
            case ["tensor", key]:
                return self._tensors[key]
            case ["list" | "tuple" as tag, items]:
                return self._sequence(_CONTAINERS[tag], items, own, where)
            case ["dict" | "OrderedDict" as tag, entries]:
                return self._mapping(_CONTAINERS[tag], entries, own, where)
            case ["object", name, state]:
                return self._object(name, state, own, where)
            case ["generator", name, state]:
                return generators.make(name, state)
            case ["value", value, name, digest]:
                if digest and digest == self.digest_of(own):
                    return own
                if type(value).__name__ != name:  # this process lacks its class
                    raise differs(where, name)
                return value
            case ["compared", name, digest]:
                if digest != self.digest_of(own):
                    raise differs(where, name)
                return own
        raise BadRequest(f"ref: this version of Bridge cannot read the attribute {where!r}")

    def _sequence(self, kind: Any, items: list[Any], own: Any, where: str) -> Any:
        own_items = dict(enumerate(own)) if type(own) is kind else {}
        merged = self.merge_all(dict(enumerate(items)), own_items, where)
        if len(merged) < len(items):
            raise differs(where, kind.__name__)
        return own if type(own) is kind and _are_same(merged, own_items) else kind(merged.values())

    def _mapping(self, kind: Any, entries: dict[Any, Any], own: Any, where: str) -> Any:
        merged = self.merge_all(entries, own if type(own) is kind else {}, where)
        return own if type(own) is kind and _are_same(merged, own) else kind(merged)

    def _object(self, name: str, state: dict[str, Any], own: Any, where: str) -> Any:
        """Data makes an object only of a class that the module has there, or of a dataclass."""
        qualified_name = name.partition(":")[2]
        has_one = type(own).__qualname__ == qualified_name and is_bare_object(own)
        kind: Any = type(own) if has_one else class_names.find(name)
        if not (has_one or _is_plain_dataclass(kind)):
            raise differs(where, qualified_name)
        own_state = instances.state_of(own) if has_one else {}
        merged = own_state | self.merge_all(state, own_state, where)
        if has_one and _are_same(merged, own_state):
            return own
        return instances.set_state(object.__new__(kind), merged)


def _is_plain_dataclass(kind: type | None) -> bool:
    return kind is not None and dataclasses.is_dataclass(kind) and instances.can_be_made(kind)


def _are_same(merged: dict[Any, Any], own: dict[Any, Any]) -> bool:
    return list(merged) == list(own) and all(merged[key] is own[key] for key in merged)
