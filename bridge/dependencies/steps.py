"""Follows `x.a["b"]` from a variable to the part of its value that the code uses."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cached_property
from pathlib import PurePath
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

from bridge.dependencies.bytecode import ADDERS, Step, Steps
from bridge.dependencies.kinds import (
    PLAIN,
    Absent,
    is_code,
    is_service,
    is_shared_number,
    users_function,
)
from bridge.dependencies.libraries import library_of

_CONTAINERS = {list, set, dict, deque, Counter, OrderedDict, defaultdict}


class Unread:
    """Stands for a container that the code only adds to."""


class _Whole:
    """Says that a step cannot be taken, so all of the value counts."""


def follow(value: Any, steps: Steps) -> tuple[Any, Steps]:
    """The part, and the steps that led to it. It runs none of the user's methods."""
    for count, step in enumerate(steps):
        part = _take(value, step)
        if part is _Whole:
            return value, steps[:count]
        value = part
        if value is Unread or type(value) is MethodType:
            return value, steps[: count + 1]
    return value, steps


def spell(name: str, steps: Steps) -> str:
    for kind, key in steps:
        name += {"attribute": f".{key}", "item": f"[{key!r}]", "join": f" / {key!r}"}[kind]
    return name


def in_module(module: ModuleType, name: str) -> Any:
    """The attribute, if it counts for more than its library's version does. Else the module."""
    found = vars(module).get(name, Absent)
    if library_of(module.__name__) is None:
        return module if found is Absent and "__getattr__" in vars(module) else found
    is_arguments = module is sys and name == "argv"
    return found if is_arguments or users_function(found) else module


def _take(value: Any, step: Step) -> Any:
    kind = type(value)
    if step.kind == "join":
        return value / step.key if issubclass(kind, PurePath) and type(step.key) is str else _Whole
    if step.kind == "item":
        if kind is dict:
            return value.get(step.key, Absent)
        is_index = kind in (list, tuple) and type(step.key) is int
        return value[step.key] if is_index and -len(value) <= step.key < len(value) else _Whole
    if kind in _CONTAINERS:
        return Unread if step.key in ADDERS else _Whole
    if issubclass(kind, ModuleType):
        found = in_module(value, step.key)
        return _Whole if found is value else found
    if step.key == "value" and is_shared_number(value):
        return value.value
    if kind in PLAIN or is_code(value) or is_service(kind):
        return _Whole
    return _attribute(value, step.key)


def _attribute(value: Any, name: str) -> Any:
    kind = type(value)
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), Absent)
    if type(member) is MemberDescriptorType:
        return getattr(value, name, Absent)
    if type(member) is property:
        return _as_method(member.fget, value)
    if hasattr(type(member), "__set__"):
        return _Whole
    if name in (own := _attributes_of(value)):
        return own[name]
    if member is Absent:
        return _computed(value, name) if hasattr(kind, "__getattr__") else Absent
    if type(member) is staticmethod:
        return member.__func__
    if type(member) is classmethod:
        return kind
    if type(member) is cached_property:
        return _as_method(member.func, value)
    return _as_method(member, value) if hasattr(type(member), "__get__") else member


def _attributes_of(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def _as_method(function: Any, value: Any) -> Any:
    return MethodType(function, value) if users_function(function) else _Whole


def _computed(value: Any, name: str) -> Any:
    """What a library's `__getattr__` gives, as for a module's layer or a setting."""
    if users_function(type(value).__getattr__):
        return _Whole
    try:
        first, second = getattr(value, name), getattr(value, name)
    except Exception:  # each library has its own for an attribute that is missing
        return _Whole
    return first if first is second or type(first) in PLAIN else _Whole
