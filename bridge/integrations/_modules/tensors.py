"""Makes a loaded module's parameters and buffers out of a handle's tensors."""

from typing import Any

import torch
from torch.nn import Parameter

from bridge.frameworks.torch_storages import may_grow
from bridge.integrations._modules.slots import Slot
from bridge.tensors.overlaps import Span, overlapping


def tied_by_elements(tensors: dict[str, Any]) -> dict[str, Any]:
    """One object for all the names that have the same elements, as a `state_dict` means it."""
    first: dict[object, Any] = {}
    return {key: first.setdefault(_elements_of(x), x) for key, x in tensors.items()}


def with_room_to_grow(tensors: dict[str, Any], slots: dict[str, Slot]) -> dict[str, Any]:
    """Copies the buffers that a module may resize, unless they are views of other tensors."""
    distinct = {id(x): x for x in tensors.values() if _is_dense(x)}
    views = overlapping(map(_span_of, distinct.values()))
    weights = {id(x) for key, x in tensors.items() if slots[key].kind == "parameter"}
    copies = {
        id(x): x.clone()
        for key, x in tensors.items()
        if id(x) not in views and id(x) not in weights
        if may_grow(slots[key].owner, slots[key].field, x)
    }
    return {key: copies.get(id(x), x) for key, x in tensors.items()}


def for_slots(
    tensors: dict[str, Any], slots: dict[str, Slot], learns: dict[str, bool]
) -> dict[str, Any]:
    """What to assign. Each has the attributes and the hooks of the tensor that it replaces."""
    made: dict[tuple[int, bool], Any] = {}
    assigned = {}
    for key, tensor in tensors.items():
        slot = slots[key]
        is_parameter = slot.kind == "parameter"
        same = id(tensor), is_parameter
        if same not in made:
            can_learn = tensor.is_floating_point() or tensor.is_complex()
            new = Parameter(tensor, False) if is_parameter else tensor.detach()
            new.requires_grad_(can_learn and learns.get(key, is_parameter))
            _inherit(new, slot.tensor)
            made[same] = new
        assigned[key] = made[same]
    return assigned


def _inherit(new: Any, old: Any) -> None:
    if type(old) not in (torch.Tensor, Parameter):
        return
    vars(new).update(vars(old))
    if new.requires_grad:
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)


def _is_dense(x: Any) -> bool:
    return x.layout is torch.strided and x.numel() > 0


def _elements_of(x: Any) -> object:
    return (x.data_ptr(), x.shape, x.stride(), x.dtype) if _is_dense(x) else id(x)


def _span_of(x: Any) -> Span:
    strides = [step * x.element_size() for step in x.stride()]
    return Span.of(x, x.data_ptr(), x.shape, strides, x.element_size())
