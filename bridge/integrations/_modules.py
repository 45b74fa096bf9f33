"""Shares the tensors of a PyTorch module, and makes another module use them in place."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs import registry
from bridge.codecs.stored import Data
from bridge.errors import BadRequest, UnsupportedType
from bridge.frameworks.known import Choice
from bridge.ref import Ref, RefLike
from bridge.wire.descriptor import decode_details

M = TypeVar("M", bound=torch.nn.Module)

_EXTRA = "_extra_state"
_NAMED = 5  # in an error
_USE_PICKLE = "connect with pickle=True, and put the module itself"
_LEFT_ON_META = (
    "module: these tensors are not in the handle, and would be left on the meta device: {}. Use "
    "put_module, which has all parameters and buffers, or make them on a real device"
)


class _Slot(NamedTuple):
    """Where a module keeps a tensor."""

    owner: Any
    field: str
    tensor: Any  # or None

    @property
    def is_parameter(self) -> bool:
        return self.field in self.owner._parameters

    @property
    def is_state(self) -> bool:
        """Whether a `state_dict` has it."""
        is_derived = self.field in self.owner._non_persistent_buffers_set
        return self.is_parameter or (self.field in self.owner._buffers and not is_derived)


def put_module(client: Client, module: Any, name: str | None = None, **options: Any) -> Ref:
    """Export all of a module's parameters and buffers, as one flat dict. Copies them once.

    The options are those of `Client.put`.
    """
    slots = {key: slot for key, slot in _slots(module).items() if slot.tensor is not None}
    if empty := [key for key, slot in slots.items() if is_lazy(slot.tensor) or slot.tensor.is_meta]:
        raise BadRequest(f"module: these tensors have no data: {_some(empty)}")
    held = {id(slot.tensor): slot.tensor.detach() for slot in slots.values()}
    if odd := [
        k for k, slot in slots.items() if type(slot.tensor) not in (torch.Tensor, Parameter)
    ]:
        raise UnsupportedType(f"{_some(odd)}: a subclass would be lost; {_USE_PICKLE}")
    state = {key: held[id(slot.tensor)] for key, slot in slots.items()}
    for key, value in module.state_dict(keep_vars=True).items():
        if key.rpartition(".")[2] == _EXTRA:
            state[key] = value
        elif id(value) not in held and key not in state:
            raise UnsupportedType(f"{key!r} is neither a parameter nor a buffer; {_USE_PICKLE}")
    metadata = {"training": module.training, **(options.pop("metadata", None) or {})}
    return client.put(state, name=name, metadata=metadata, **options)


def load_module(client: Client, module: M, ref: RefLike) -> M:
    """Make a module use the tensors of `put_module`, or of a `state_dict`. Copies none.

    The module may be on the `meta` device, or be running on an earlier version, which it lets go
    of. If the two do not match, it is left as it was.
    """

    def convert(data: Data) -> tuple[Any, dict[str, Any]]:
        return registry.decode(data, Choice("torch")), decode_details(data.details).metadata

    slots = _slots(module)
    state, metadata = LowLevel.live(client).load(ref, convert)
    if not isinstance(state, Mapping):
        raise BadRequest(f"ref: expected a module's tensors, got a {type(state).__name__}")
    owners = {
        _join(path, _EXTRA): own for path, own in module.named_modules(remove_duplicate=False)
    }
    extras = {key: value for key, value in state.items() if key in owners}
    tensors = _match(slots, {key: value for key, value in state.items() if key not in extras})
    was_empty = any(slot.tensor is not None and slot.tensor.is_meta for slot in slots.values())
    for key, tensor in _tied(slots, tensors).items():
        setattr(slots[key].owner, slots[key].field, tensor)
    for key, value in extras.items():
        owners[key].set_extra_state(value)
    if left := [*_on_meta(module)]:
        raise BadRequest(_LEFT_ON_META.format(_some(left)))
    # A new module starts out training, with dropout. One that is in use keeps its mode.
    if was_empty and metadata.get("training") is False:
        module.eval()
    return module


def _slots(module: Any) -> dict[str, _Slot]:
    if not isinstance(module, torch.nn.Module):
        raise BadRequest(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    return {
        _join(path, field): _Slot(owner, field, tensor)
        for path, owner in module.named_modules(remove_duplicate=False)
        for field, tensor in (
            *owner._parameters.items(),
            *owner._buffers.items(),
            *(item for item in vars(owner).items() if isinstance(item[1], torch.Tensor)),
        )
    }


def _match(slots: dict[str, _Slot], tensors: dict[str, Any]) -> dict[str, Any]:
    """Checks them, and adds the second names of tied ones, which a file leaves out."""
    if extra := [
        key for key, value in tensors.items() if key not in slots or not torch.is_tensor(value)
    ]:
        raise BadRequest(f"module: it has no tensors for these of the handle's: {_some(extra)}")
    present = {key: slot for key, slot in slots.items() if slot.tensor is not None}
    by_old = {id(present[key].tensor): value for key, value in tensors.items() if key in present}
    tied = {
        key: by_old[id(slot.tensor)] for key, slot in present.items() if id(slot.tensor) in by_old
    }
    tensors = tied | tensors
    absent = {key: slot for key, slot in present.items() if key not in tensors}
    if left := [key for key, slot in absent.items() if slot.tensor.is_meta]:
        raise BadRequest(_LEFT_ON_META.format(_some(left)))
    if missing := [key for key, slot in absent.items() if slot.is_state]:
        raise BadRequest(f"module: the handle lacks these of its tensors: {_some(missing)}")
    for key in tensors.keys() & present.keys():
        old, new = present[key].tensor, tensors[key]
        if present[key].is_state and not is_lazy(old) and old.shape != new.shape:
            raise BadRequest(
                f"module: {key!r} has the shape {[*old.shape]}, and the handle's {[*new.shape]}"
            )
        if not old.is_meta and old.device != new.device:
            raise BadRequest(
                f"module: {key!r} is on {old.device}, and the handle's on {new.device}"
            )
    return tensors


def _tied(slots: dict[str, _Slot], tensors: dict[str, Any]) -> dict[str, Any]:
    """What to assign: one object for all the names that have the same elements."""
    made: dict[tuple[Any, ...], Any] = {}
    assigned = {}
    for key, tensor in tensors.items():
        slot, is_dense = slots[key], tensor.layout is torch.strided and tensor.numel()
        elements = (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_dense else id(tensor)
        if (same := (elements, tensor.dtype, slot.is_parameter)) not in made:
            can_learn = tensor.is_floating_point() or tensor.is_complex()
            learns = can_learn and getattr(slot.tensor, "requires_grad", True)
            made[same] = Parameter(tensor, learns) if slot.is_parameter else tensor.detach()
        assigned[key] = made[same]
    return assigned


def _on_meta(module: Any) -> Iterator[str]:
    """Also those in the lists and dicts that a module has."""
    for path, owner in module.named_modules():
        for field, value in vars(owner).items():
            if any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves(value)):
                yield _join(path, field)


def _join(path: str, field: str) -> str:
    return f"{path}.{field}" if path else field


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _NAMED} more" * (len(keys) > _NAMED)
    return ", ".join(map(repr, keys[:_NAMED])) + more
