"""Reads and replaces the items and attributes of an object, with no call of its own methods."""

import copy
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from types import NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from bridge._native import PartKind
from bridge.codecs.converters import class_names, instances, own_say, standard

Step = tuple[bool, Any]  # whether it is an attribute, and its name, key or position

_CONSTANTS = {NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device}
_CONSTANTS |= standard.IMMUTABLE
_COMPOSITES = {dict, list, tuple, set, torch.Size, SimpleNamespace, Namespace}
_COMPOSITE_BASES = {object, dict, list, tuple, defaultdict, OrderedDict}


class _Kinds(dict[type, PartKind]):
    def __missing__(self, kind: type) -> PartKind:
        self[kind] = _kind_of(kind)
        return self[kind]


KINDS = _Kinds()


def _kind_of(kind: type) -> PartKind:
    is_scalar = issubclass(kind, np.generic) and not issubclass(kind, np.void)
    if kind in _CONSTANTS or is_scalar or issubclass(kind, np.dtype):
        return PartKind.CONSTANT
    if kind in (np.ndarray, torch.Tensor):
        return PartKind.ARRAY
    if kind in _COMPOSITES:
        return PartKind.COMPOSITE
    if class_names.find(class_names.name_of(kind)) is not kind:  # so no decoder could find it
        return PartKind.OPAQUE
    if issubclass(kind, Enum):
        return PartKind.CONSTANT
    if issubclass(kind, torch.Tensor):
        return PartKind.SUBCLASSED_ARRAY
    if issubclass(kind, torch.utils.data.Dataset | torch.nn.Module):
        return PartKind.OPAQUE
    is_composite = instances.base_of(kind) in _COMPOSITE_BASES and own_say.is_raw(kind)
    return PartKind.COMPOSITE if is_composite else PartKind.OPAQUE


def form_of(x: Any) -> tuple[Any, ...]:
    """All that can be changed in place about an array or a tensor, apart from its elements."""
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype, x.flags.writeable
    with torch._C.DisableTorchFunctionSubclass():
        if x.layout != torch.strided or x.is_nested:
            return (x._version,)
        return x.shape, x.stride(), x.dtype, x.data_ptr(), x.requires_grad


def parts_of(x: Any) -> Iterator[tuple[Step, Any]]:
    if isinstance(x, dict):
        yield from (((False, key), item) for key, item in list(dict.items(x)))
    elif isinstance(x, list | tuple):
        items = list.__iter__(x) if isinstance(x, list) else tuple.__iter__(x)
        yield from (((False, position), item) for position, item in enumerate(items))
    if type(x) not in (dict, list, tuple):
        state = instances.state_of(x)
        if isinstance(state, dict):
            yield from (((True, name), value) for name, value in state.items())


def set_part(x: Any, step: Step, part: Any) -> None:
    is_attribute, key = step
    if is_attribute:
        instances.set_state(x, {key: part})
    elif isinstance(x, dict):
        dict.__setitem__(x, key, part)
    else:
        list.__setitem__(x, key, part)


def with_part(x: Any, path: Sequence[Step], part: Any) -> Any:
    """A copy of each object along the path, with that part at its end."""
    if not path:
        return part
    step, *rest = path
    is_attribute, key = step
    if rest:
        inner = instances.state_of(x)[key] if is_attribute else x[key]
        part = with_part(inner, rest, part)
    if isinstance(x, tuple) and not is_attribute:
        return tuple_like(x, [*x[:key], part, *x[key + 1 :]])
    duplicate = copy.copy(x)
    set_part(duplicate, step, part)
    return duplicate


def tuple_like(x: tuple[Any, ...], items: list[Any]) -> Any:
    return instances.set_state(tuple.__new__(type(x), items), instances.state_of(x))


def spelt(step: Step) -> str:
    is_attribute, key = step
    return f".{key}" if is_attribute else f"[{key!r:.60}]"
