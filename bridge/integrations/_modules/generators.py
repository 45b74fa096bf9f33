"""The generators of random numbers that a module may have, as plain state."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class _Kind(NamedTuple):
    cls: type
    get: Callable[[Any], Any]
    make: Callable[[Any], Any]


def _python(state: Any) -> Any:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _bits(state: Any) -> Any:
    kind = getattr(np.random, state["bit_generator"])
    if not issubclass(kind, np.random.BitGenerator):
        raise TypeError(f"{kind.__name__} is no generator")
    bits = kind()
    bits.state = state
    return bits


def _legacy(state: Any) -> Any:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


def _torch(state: Any) -> Any:
    device, data = state
    return torch.Generator(device).set_state(data.clone())


# By the names that stored modules have
_KINDS = {
    "random.Random": _Kind(random.Random, random.Random.getstate, _python),
    "numpy.Generator": _Kind(
        np.random.Generator,
        lambda x: x.bit_generator.state,
        lambda state: np.random.Generator(_bits(state)),
    ),
    "numpy.RandomState": _Kind(np.random.RandomState, lambda x: x.get_state(legacy=False), _legacy),
    "torch.Generator": _Kind(torch.Generator, lambda x: (str(x.device), x.get_state()), _torch),
}


def describe(x: Any) -> tuple[str, Any] | None:
    """Its kind's name and its state, if it is one."""
    for name, kind in _KINDS.items():
        if type(x) is kind.cls:
            return name, kind.get(x)
    return None


def make(name: str, state: Any) -> Any:
    return _KINDS[name].make(state)
