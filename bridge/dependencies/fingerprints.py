"""Tells whether two processes have the same value, where it cannot be sent from one to the other.

Stored modules have such fingerprints, so a value's must stay the same from release to release.
"""

import json
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from bridge.dependencies.hashing import text_digest
from bridge.dependencies.values import Digester, Undigestible
from bridge.dependencies.walk import contents_of
from bridge.tensors.sources import is_a


class Fingerprint(NamedTuple):
    digest: bytes
    tensors: list[Any]  # PyTorch's, that the value has


def of(value: Any, names: Mapping[int, str]) -> Fingerprint:
    """An object whose id is in `names` counts by that name, and one with no content by its type."""
    digester = _Digester(names)
    try:
        return Fingerprint(digester.run(value).digest, digester.tensors)
    except RecursionError:
        return Fingerprint(_by_type(value), digester.tensors)


def _by_type(value: Any) -> bytes:
    return text_digest(f"some {type(value).__qualname__}")


class _Digester(Digester):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__(is_argument=True)
        self._names = names

    def _object(self, value: Any) -> bytes:
        if id(value) in self._names:
            return text_digest(f"named {self._names[id(value)]}")
        if is_a(value, "tokenizers", "Tokenizer"):
            # Transformers sets the truncation and the padding anew for each call.
            settings = json.loads(value.to_str()) | {"truncation": None, "padding": None}
            return text_digest(json.dumps(settings, sort_keys=True))
        try:
            return super()._object(value)
        except Undigestible:
            return _by_type(value)

    def _named(self, thing: Any) -> bytes:
        """Without its module's name, since one process may run as a script what another imports."""
        if isinstance(thing, ModuleType):
            return text_digest(f"module {thing.__name__}")
        if type(thing) is not FunctionType or "<" not in thing.__qualname__:
            return text_digest(f"code {thing.__name__}")
        captured = [contents_of(cell) for cell in thing.__closure__ or ()]
        used = sorted(thing.__code__.co_names)
        return self._tagged(f"local {thing.__name__}", used, captured, thing.__defaults__)

    def _follow(self, module_name: Any, thing: Any = None) -> None:
        """Each process has its own code."""
