"""The generators of random numbers that a module may have, as plain state."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class _Kind(NamedTuple):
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


_KINDS: dict[type, _Kind] = {
    random.Random: _Kind(random.Random.getstate, _python),
    np.random.Generator: _Kind(
        lambda x: x.bit_generator.state, lambda state: np.random.Generator(_bits(state))
    ),
    np.random.RandomState: _Kind(lambda x: x.get_state(legacy=False), _legacy),
    torch.Generator: _Kind(lambda x: (str(x.device), x.get_state()), _torch),
}
_BY_NAME = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}": kind for kind in _KINDS}


def describe(x: Any) -> tuple[str, Any] | None:
    """Its kind's name and its state, if it is one."""
    for name, kind in _BY_NAME.items():
        if type(x) is kind:
            return name, _KINDS[kind].get(x)
    return None


def make(name: str, state: Any) -> Any:
    return _KINDS[_BY_NAME[name]].make(state)
