"""The code of a class or a function that no reader could import, such as a notebook's.

A definition travels beside the name. A reader that has something of that name uses its own, as
with pickle, and any other loads the definition, as with cloudpickle.
"""

import io
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from bridge.codecs.converters import class_names
from bridge.codecs.converters.chunks import Chunked
from bridge.common.pickles import LimitedFile
from bridge.dependencies.bytecode import summarize
from bridge.dependencies.kinds import is_frozen
from bridge.dependencies.walk import contents_of
from bridge.ref import Ref
from bridge.tensors.sources import bytes_held_by

# With the globals that it uses. A script's dataset must not come along with each of its objects.
_MOST_BYTES = 1 << 20
_MOST_REMEMBERED = 256


class _Definition(NamedTuple):
    """Making one takes as long as fifty small exports, so it is used while its code is the same."""

    data: bytes | None
    code: list[Any]  # the classes and functions in it
    used_ids: list[int]  # of what those refer to
    used: list[Any]  # which keeps those ids from being reused


_remembered: dict[Any, _Definition] = {}


def of(thing: Any) -> bytes | None:
    """None if it uses a global that is large, or that cannot be pickled."""
    known = _remembered.get(thing)
    if known and known.used_ids == [id(value) for value, _ in _uses(known.code)]:
        return known.data

    pickler = _Pickler()
    data = pickler.define(thing)
    uses = list(_uses(pickler.code))
    used_ids = [id(value) for value, _ in uses]
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    if data is None:
        if class_names.is_in_main(thing):  # and so keeps nothing alive that would otherwise go
            _remembered[thing] = _Definition(None, pickler.code, used_ids, [])
    elif all(is_internal or _is_constant(value) for value, is_internal in uses):
        _remembered[thing] = _Definition(data, pickler.code, used_ids, uses)
    return data


def _uses(code: list[Any]) -> Iterator[tuple[Any, bool]]:
    """What it refers to, and whether each is bookkeeping such as a dataclass's or an enum's."""
    for thing in code:
        if type(thing) is not FunctionType:
            yield from ((value, name.startswith("_")) for name, value in vars(thing).items())
            continue
        yield thing.__code__, True
        is_special = thing.__name__.startswith("__")
        yield thing.__defaults__, is_special
        for cell in thing.__closure__ or ():
            yield contents_of(cell), is_special
        for name in summarize(thing.__code__).names:
            yield thing.__globals__.get(name), False


def _is_constant(value: Any) -> bool:
    return is_frozen(value) or hasattr(type(value), "__get__")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._file = LimitedFile(_check_size)
        super().__init__(self._file, 5)
        self.code: list[Any] = []

    def define(self, thing: Any) -> bytes | None:
        """The version of Python comes first, since no other can run the code."""
        self._file.write(f"{sys.implementation.cache_tag}\n".encode())
        try:
            self.dump(thing)
        except Exception:
            return None
        return self._file.getvalue()

    def reducer_override(self, x: Any) -> Any:
        # Pickling these would copy much, read a whole file, or keep a handle from being freed.
        if isinstance(x, Chunked | io.IOBase | Ref) or _is_large_array(x):
            raise pickle.PicklingError("it is more than code")
        reduced = super().reducer_override(x)
        if reduced is not NotImplemented:
            self.code.append(x)
        return reduced


def _is_large_array(x: Any) -> bool:
    return hasattr(type(x), "__dlpack__") and (bytes_held_by(x) or 0) > _MOST_BYTES


def _check_size(size_bytes: int) -> None:
    if size_bytes > _MOST_BYTES:
        raise pickle.PicklingError("it is too large")
