"""The types that the program has told Bridge how to store."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.codecs.converters.class_names import name_of
from bridge.codecs.interface import Annotated
from bridge.errors import BadRequest, UnsupportedType

splitters: dict[type, Callable[[Any], Annotated]] = {}
_unflatteners: dict[str, Callable[[Any], Any]] = {}

# What all other values are made of
_BUILT_IN = {type(None), bool, int, float, complex, str, bytes, list, tuple, dict, OrderedDict}


def add(cls: type, flatten: Callable[[Any], Any], unflatten: Callable[[Any], Any]) -> None:
    if not isinstance(cls, type):
        raise BadRequest(f"cls: expected a class, got {cls!r}")
    if cls in _BUILT_IN or cls is np.ndarray or issubclass(cls, np.number | np.bool_):
        raise BadRequest(f"cls: Bridge stores {cls.__name__} itself, and that cannot be changed")
    for label, function in (("flatten", flatten), ("unflatten", unflatten)):
        if not callable(function):
            raise BadRequest(f"{label}: expected a function, got {function!r}")
    name = name_of(cls)
    for namesake in [known for known in splitters if name_of(known) == name]:
        del splitters[namesake]  # or its objects would come back as the new class's
    _unflatteners[name] = unflatten
    splitters[cls] = lambda x: Annotated("registered", flatten(x), name)


def rebuild(plain: Any, name: str, *_: object) -> Any:
    if (unflatten := _unflatteners.get(name)) is None:
        raise UnsupportedType(
            f"the value has an object of the class {name[:200]!r}: "
            "call bridge.register for that class in this process too"
        )
    try:
        return unflatten(plain)
    except Exception as error:
        raise UnsupportedType(f"the unflatten function of {name!r} raised {error!r}") from error


REBUILDERS = {"registered": rebuild}
