"""The kinds of value that are digested in a way of their own."""

import datetime
import decimal
import re
import weakref
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bridge.dependencies.libraries import library_of

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})

_CODE = (FunctionType, type, ModuleType)
_IMMUTABLE = (
    *_CODE,
    PurePath,
    Enum,
    range,
    re.Pattern,
    datetime.date,
    datetime.timedelta,
    decimal.Decimal,
    np.dtype,
    np.number,
    np.ufunc,
)
_SERVICE_NAMES = ("Client", "Connection", "Cursor", "Channel", "Executor", "Lock", "Logger", "Loop")
_SERVICE_MODULES = re.compile(
    r"""(
        _?(thread|socket|queue|ssl)|threading|logging|subprocess|selectors|asyncio\.(locks|queues)
        |multiprocessing\.(connection|context|managers|pool|queues|sharedctypes|synchronize)
        |bridge\.(aio|client\.cache|supervisor|telemetry)
        |celery\.app|django\.db\.(models\.options|backends)|(fastapi|starlette)\.applications
        |flask\.app|gevent|grpc|loguru|opentelemetry|prometheus_client|redis|rich|structlog|tqdm
        |sqlalchemy\.(engine\.base|orm\.(decl_api|instrumentation|session)|pool)|zmq
    )($|\.)""",
    re.VERBOSE,
)


class Absent:
    """Stands for a variable or an attribute that has no value."""


class Bound(NamedTuple):
    """A method of the user's, and its object. Only the attributes that it names count."""

    function: Any
    owner: Callable[[], Any]

    @classmethod
    def of(cls, function: Any, owner: Any) -> "Bound":
        try:
            return cls(function, weakref.ref(owner))
        except TypeError:
            return cls(function, lambda: owner)


class Digested(NamedTuple):
    digest: bytes
    code: tuple[Any, ...] = ()  # the functions, classes, modules and libraries' names in the value
    strings: tuple[Any, ...] = ()  # and what may be paths


def _is_service(kind: type) -> bool:
    """Whether its objects are loggers, locks or clients, whose state says nothing of a result."""
    if issubclass(kind, Enum) or kind.__name__ == "_local":
        return False
    for base in kind.__mro__:
        module = str(base.__module__)
        if library_of(module) is None:
            return False
        if _SERVICE_MODULES.match(module) or base.__name__.endswith(_SERVICE_NAMES):
            return True
    return False


is_service: Callable[[type], bool] = lru_cache(maxsize=4096)(_is_service)


def is_code(value: Any) -> bool:
    return issubclass(type(value), _CODE)


def is_frozen(value: Any) -> bool:
    """Whether it cannot change as long as it is the same object. Code is checked on its own."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, _IMMUTABLE):
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_frozen, value))
    if kind is BuiltinFunctionType:
        return is_frozen(value.__self__)
    return is_service(kind) and not is_shared_number(value)


def is_shared_number(value: Any) -> bool:
    """A `multiprocessing.Value`, which other processes may change."""
    return type(value).__name__ == "Synchronized" and is_service(type(value))


def users_function(wrapper: Any) -> FunctionType | None:
    """The user's function that it is, or that it is a decorated form of."""
    for _ in range(32):
        if type(wrapper) is FunctionType and is_users(wrapper):
            return wrapper
        if not callable(wrapper) or (wrapper := wrapped_by(wrapper)) is None:
            return None
    return None


def wrapped_by(wrapper: Any) -> Any:
    """What `functools.wraps` has noted, found without running any `__getattr__`."""
    if issubclass(type(wrapper), type):
        return None
    try:
        return object.__getattribute__(wrapper, "__wrapped__")
    except AttributeError:
        return None


def is_users(function: FunctionType) -> bool:
    return library_of(function.__globals__.get("__name__"), function.__globals__) is None
