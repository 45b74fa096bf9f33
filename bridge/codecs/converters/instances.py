"""Reads and sets what an object holds, with no call of its class's constructor or other methods."""

import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any, NamedTuple

ITSELF = "itself"  # the state of a dict that is its own `__dict__`


class Base(NamedTuple):
    plain: Callable[[Any], Any]  # an object's contents, as the base type itself
    fill: Callable[[Any, Any], object] | None = None  # None if `__new__` takes the contents


def _fill_ordered(x: Any, plain: Any) -> None:
    for key, value in plain.items():
        OrderedDict.__setitem__(x, key, value)


BASES: dict[type, Base] = {
    OrderedDict: Base(lambda x: OrderedDict(OrderedDict.items(x)), _fill_ordered),
    defaultdict: Base(
        lambda x: defaultdict(x.default_factory, dict.items(x)),
        lambda x, plain: defaultdict.__init__(x, plain.default_factory, plain),
    ),
    dict: Base(lambda x: dict(dict.items(x)), dict.update),
    list: Base(list.copy, list.extend),
    set: Base(lambda x: set(set.__iter__(x)), set.update),
    deque: Base(
        lambda x: deque(deque.__iter__(x), x.maxlen),
        lambda x, plain: deque.__init__(x, plain, plain.maxlen),
    ),
    bytearray: Base(lambda x: bytearray(memoryview(x)), bytearray.extend),
    tuple: Base(lambda x: tuple(tuple.__iter__(x))),
    frozenset: Base(lambda x: frozenset(frozenset.__iter__(x))),
    str: Base(str.__str__),
    bytes: Base(lambda x: bytes(memoryview(x))),
    int: Base(int.__int__),
    float: Base(float.__float__),
    complex: Base(complex.__complex__),
}


def base_of(kind: type) -> Any:
    """One of `BASES`, or else `object`."""
    return next((own for own in kind.__mro__ if own in BASES), object)


def _can_be_made(kind: type) -> bool:
    """Whether its objects are no more than their base type's contents and their attributes."""
    if inspect.getattr_static(kind, "__del__", None):
        return False
    try:
        base_of(kind).__new__(kind)
    except TypeError:  # it has state in native code
        return False
    return True


can_be_made: Callable[[type], bool] = lru_cache(maxsize=1024)(_can_be_made)


def _find_slots(kind: type) -> dict[str, Any]:
    return {
        name: slot
        for owner in reversed(kind.__mro__)
        if "__slots__" in vars(owner)
        for name, slot in vars(owner).items()
        if type(slot) is MemberDescriptorType
    }


_slots_of: Callable[[type], dict[str, Any]] = lru_cache(maxsize=1024)(_find_slots)


def state_of(x: Any) -> Any:
    """A new dict of its attributes, or `ITSELF`. It goes past any `__getattr__`."""
    try:
        attributes = object.__getattribute__(x, "__dict__")
    except AttributeError:
        attributes = {}
    if attributes is x:
        return ITSELF
    state = dict(attributes)
    for name, slot in _slots_of(type(x)).items():
        with suppress(AttributeError):  # it has not been set
            state[name] = slot.__get__(x)
    state.pop("__orig_class__", None)  # `typing` leaves it on the object of a generic class
    return state


def set_state(x: Any, state: Any) -> Any:
    if state == ITSELF:
        object.__setattr__(x, "__dict__", x)
        return x
    slots = _slots_of(type(x))
    for name, value in state.items():
        if name in slots:
            slots[name].__set__(x, value)
        else:
            object.__getattribute__(x, "__dict__")[name] = value
    return x
