"""Which of a module's attributes and hooks are its state, going by what its class says."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils import parametrize

from bridge.errors import UnsupportedType

# Transformers adds these hooks, and sets the flag, when it is first asked for hidden states.
_PASSING_HOOKS = "transformers.utils.output_capturing"
_NOT_STATE = {*vars(torch.nn.Module()), "_output_capturing_hooks_installed"}
_DATA = (dict, list, set, tuple, deque, float, np.ndarray)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Attributes(NamedTuple):
    carried: dict[str, Any]  # they can be set on another module as they are
    compared: dict[str, Any]  # only unpickling could set them, so the other must have the same
    withheld: tuple[str, ...] = ()  # the names of those that its class leaves out or replaces


def attributes_of(module: Any) -> Attributes:
    """Those that are no tensors, and that its `__getstate__` does not leave out."""
    kind = parametrize.type_before_parametrizations(module)
    if kind.__module__.startswith("torch._dynamo"):  # its state is in the module that it compiles
        return Attributes({}, {})
    if isinstance(module, torch.fx.GraphModule):
        return Attributes({}, {"code": module.code})
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedType("a TorchScript module hides its attributes")
    try:
        state = kind.__getstate__(module)
    except Exception as error:
        raise UnsupportedType(f"{kind.__name__}.__getstate__ raised {error!r}") from error
    if not isinstance(state, dict):
        return Attributes({}, {"__getstate__()": state})

    is_reduced_as_usual = all(
        getattr(kind, hook) is getattr(object, hook) for hook in ("__reduce__", "__reduce_ex__")
    )
    raw = {name for name, value in vars(module).items() if name in state and state[name] is value}
    found = Attributes({}, {}, tuple(sorted(vars(module).keys() - raw - _NOT_STATE)))
    for name, value in state.items():
        is_raw = name in raw
        if name in _NOT_STATE or (is_raw and isinstance(value, torch.Tensor)):
            continue
        if is_raw and is_reduced_as_usual:
            found.carried[name] = value
        else:
            found.compared[name] = value
    return found


def reset_caches(module: Any, names: tuple[str, ...]) -> None:
    """Does what pickling would to the data that the class withholds, which may be of old weights.

    Anything else that it withholds, such as a descriptor or a trainer, stays as it is.
    """
    caches = {name for name in names if isinstance(vars(module).get(name), _DATA)}
    kind = parametrize.type_before_parametrizations(module)
    if caches and not kind.__getstate__.__module__.startswith("torch."):
        kept = {name: value for name, value in vars(module).items() if name not in caches}
        module.__setstate__(kind.__getstate__(module) | kept)


def hooks_of(module: Any) -> list[tuple[str, Any]]:
    """Those that can change its outputs or its gradients, each after its kind."""
    return [
        (kind, hook)
        for kind in _HOOKS
        for hook in getattr(module, kind).values()
        if getattr(hook, "__module__", None) != _PASSING_HOOKS
    ]
