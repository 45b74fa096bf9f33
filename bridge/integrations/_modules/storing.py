"""Stores a module as a `state_dict` that has all of its tensors.

The rest is in that dict's `_metadata`, which has an entry for each submodule's path. Each entry's
key "bridge" has what `_describe` gives. Stored modules have that form, so it may only gain keys.
"""

from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs import tree_writer
from bridge.errors import BadRequest, UnsupportedType
from bridge.integrations._modules.attributes import attributes_of, hooks_of
from bridge.integrations._modules.describing import Describer
from bridge.integrations._modules.slots import (
    EXTRA_STATE,
    Slot,
    join,
    owners_of,
    paths_of,
    slots_in,
    slots_of,
    some,
)
from bridge.ref import Ref

_REMEDY = (
    "connect with pickle=True and put the module itself, or put its state_dict() if the weights "
    "are all that you need"
)


def put_module(client: Client, module: Any, name: str | None = None, **options: Any) -> Ref:
    """Export a module's tensors as one flat dict, with its modes and its other attributes.

    Copies the tensors once, and pickles nothing but extra state. The options are those of
    `Client.put`. Raises `UnsupportedType` for a module whose state `load_module` would lose.
    """
    owners = owners_of(module)
    slots = {key: slot for key, slot in slots_of(owners).items() if slot.tensor is not None}
    if empty := [key for key, slot in slots.items() if is_lazy(slot.tensor) or slot.tensor.is_meta]:
        raise BadRequest(f"module: these tensors have no data: {some(empty)}")
    keys = {id(slot.tensor): key for key, slot in slots.items()}
    describer = Describer(paths_of(owners), keys, partial(_can_put, LowLevel.live(client)))
    try:
        state: Any = _tensors_of(module, slots)
        state._metadata = {
            path: {"version": owner._version, "bridge": _describe(owner, path, describer)}
            for path, owner in owners.items()
        }
    except UnsupportedType as error:
        error.args = (f"module: {error}; {_REMEDY}",)
        raise
    metadata = {"training": module.training, **(options.pop("metadata", None) or {})}
    return client.put(state, name=name, metadata=metadata, **options)


def _tensors_of(module: Any, slots: dict[str, Slot]) -> OrderedDict[str, Any]:
    """Tied ones are one object."""
    plain_types = torch.Tensor, Parameter
    if odd := [key for key, slot in slots.items() if type(slot.tensor) not in plain_types]:
        raise UnsupportedType(f"{some(odd)}: a subclass would be lost")
    held = {id(slot.tensor): slot.tensor.detach() for slot in slots.values()}
    state = OrderedDict((key, held[id(slot.tensor)]) for key, slot in slots.items())
    for key, value in module.state_dict(keep_vars=True).items():
        if key.rpartition(".")[2] == EXTRA_STATE:
            state[key] = value
        elif id(value) not in held and key not in state:
            raise UnsupportedType(f"{key!r} is neither a parameter nor a buffer")
    return state


def _describe(owner: Any, path: str, describer: Describer) -> dict[str, Any]:
    attributes = attributes_of(owner)
    return {
        "class": type(owner).__name__,
        "training": bool(owner.training),
        "slots": {slot.field: _describe_slot(slot, path, describer) for slot in slots_in(owner)},
        "carried": describer.describe_all(attributes.carried, path),
        "compared": {
            name: describer.compared(value, join(path, name))
            for name, value in attributes.compared.items()
        },
        "withheld": attributes.withheld,
        "hooks": [describer.digest_of(hook, join(path, hook[0])) for hook in hooks_of(owner)],
    }


def _describe_slot(slot: Slot, path: str, describer: Describer) -> tuple[str, bool, Any]:
    """Its kind, whether its tensor learns, and that tensor's attributes, or None if it is empty."""
    if slot.tensor is None:
        return slot.kind, False, None
    learns = slot.tensor.requires_grad and slot.tensor.is_leaf
    return slot.kind, learns, describer.describe_all(vars(slot.tensor), join(path, slot.field))


def _can_put(client: LowLevel, value: Any) -> bool:
    """Without pickling it."""
    try:
        client.encode(value, tree_writer.encode)
    except tree_writer.REFUSALS:
        return False
    return True
