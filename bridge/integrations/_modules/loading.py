"""Makes a module use a handle's tensors in place, and gives it the original's other state."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from bridge.client.client import Client
from bridge.client.lowlevel import LowLevel
from bridge.codecs import registry
from bridge.codecs.stored import Data, Stored
from bridge.errors import BadRequest
from bridge.frameworks.known import Choice
from bridge.integrations._modules import flags, matching, tensors
from bridge.integrations._modules.attributes import reset_caches
from bridge.integrations._modules.flags import Flags
from bridge.integrations._modules.matching import Descriptions
from bridge.integrations._modules.merging import Merger
from bridge.integrations._modules.pausing import paused
from bridge.integrations._modules.slots import EXTRA_STATE, Slot, join, owners_of, slots_of
from bridge.ref import RefLike
from bridge.wire.descriptor import decode_details

M = TypeVar("M", bound=torch.nn.Module)


class _Handle(NamedTuple):
    state: Mapping[str, Any]
    descriptions: Descriptions  # a `state_dict` has none, and nor have the earliest modules
    is_evaluating: bool
    is_mutable: bool


def load_module(client: Client, module: M, ref: RefLike, *, timeout_s: float | None = 60) -> M:
    """Make a module behave as the one that `put_module` was given, or use a `state_dict`.

    The module may be on the `meta` device, or be running on an earlier version, which it lets go
    of. Other threads' calls of it end first, and new ones wait. Copies only buffers that may grow.

    Raises `BadRequest` if the two modules do not match, and `TimeoutError` if a call does not end
    within `timeout_s`. The module is then as it was.
    """
    owners = owners_of(module)
    handle = LowLevel.live(client).load(ref, _open)
    with paused(owners.values(), timeout_s):
        _Loading(module, owners, handle).apply()
    return module


def _open(data: Data) -> _Handle:
    if isinstance(data, Stored):  # so that the module may write to its NumPy arrays too
        data.buffers = [data.context.private(region) for region in data.buffers]
    training = decode_details(data.details).metadata.get("training")
    # What `put_module` stores is opened as it was put. Any other dict may have NumPy's arrays.
    choice = Choice("torch") if training is None else Choice()
    state = registry.decode(data, choice)
    if not isinstance(state, Mapping):
        raise BadRequest(f"ref: expected a module's tensors, got a {type(state).__name__}")
    right_choice = Choice() if _descriptions_in(state) else Choice("torch")
    if choice != right_choice:
        state = registry.decode(data, right_choice)
    return _Handle(state, _descriptions_in(state), training is False, data.layout.mutable)


def _descriptions_in(state: Mapping[str, Any]) -> Descriptions:
    entries = getattr(state, "_metadata", None) or {}
    return {path: entry["bridge"] for path, entry in entries.items() if "bridge" in entry}


class _Loading:
    """Works out every change, and so raises for any mismatch, before it makes one."""

    def __init__(self, module: Any, owners: dict[str, Any], handle: _Handle) -> None:
        self._module = module
        self._handle = handle
        self._owners = owners
        self._slots = slots_of(self._owners)
        self._was_empty = any(_is_meta(slot.tensor) for slot in self._slots.values())
        self._flags = Flags.of_module(self._owners, self._slots)
        self._stale: dict[str, Slot] = {}
        if descriptions := handle.descriptions:
            matching.check_structure(self._owners, descriptions)
            original = Flags.of_original(descriptions)
            self._flags, self._baseline = flags.choose(module, self._flags, original)
            self._stale = matching.stale_slots(self._owners, descriptions)
            kept = {key: slot for key, slot in self._slots.items() if key not in self._stale}
            self._slots = matching.slots_as_described(self._owners, kept, descriptions)
        self._extra_owners = {join(path, EXTRA_STATE): own for path, own in self._owners.items()}
        self._tensors = self._make_tensors()
        self._attributes = list(self._merge_attributes())

    def _make_tensors(self) -> dict[str, Any]:
        handle = self._handle
        stored = {key: x for key, x in handle.state.items() if key not in self._extra_owners}
        found = matching.match(self._slots, stored, bool(handle.descriptions))
        if not handle.descriptions:
            found = tensors.tied_by_elements(found)
        if not handle.is_mutable:
            found = tensors.with_room_to_grow(found, self._slots)
        return tensors.for_slots(found, self._slots, self._flags.learns)

    def _merge_attributes(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each submodule and each tensor, with the attributes that it is to have."""
        merger = Merger(self._owners, self._tensors)
        for path, about in self._handle.descriptions.items():
            owner = self._owners[path]
            matching.check_unsent(owner, path, about, merger)
            yield owner, merger.merge_all(about["carried"], vars(owner), path)
            for field, (_, _, described) in about["slots"].items():
                key = join(path, field)
                if described and key in self._tensors:
                    tensor = self._tensors[key]
                    yield tensor, merger.merge_all(described, vars(tensor), key)

    def apply(self) -> None:
        if self._handle.descriptions:
            self._drop_stale()
            self._set_modes()
        elif self._was_empty and self._handle.is_evaluating:
            self._module.eval()  # while it has no weights for its own `train` to change
        for key, tensor in self._tensors.items():
            _assign(self._slots[key], tensor)
        for holder, attributes in self._attributes:
            vars(holder).update(attributes)
        for path, about in self._handle.descriptions.items():
            reset_caches(self._owners[path], about["withheld"])
        for key, owner in self._extra_owners.items():
            if key in self._handle.state:
                owner.set_extra_state(self._handle.state[key])
        if left := list(_on_meta(self._owners)):
            raise matching.left_on_meta(left)

    def _drop_stale(self) -> None:
        """What the module has worked out from its earlier weights."""
        descriptions = self._handle.descriptions.items()
        withheld = {join(path, name) for path, about in descriptions for name in about["withheld"]}
        for key, slot in self._stale.items():
            if key in self._slots or key in withheld:  # the original has it too, but empty
                setattr(slot.owner, slot.field, None)
            elif slot.field in vars(slot.owner) or slot.field in slot.owner._buffers:
                delattr(slot.owner, slot.field)
        for owner in self._owners.values():
            for name in list(vars(owner)):
                if isinstance(getattr(type(owner), name, None), cached_property):
                    del vars(owner)[name]

    def _set_modes(self) -> None:
        """Not through `train`, which may fold an adapter into weights that already have it."""
        for path, training in self._flags.training.items():
            self._owners[path].training = training
        flags.record(self._module, self._baseline)


def _assign(slot: Slot, tensor: Any) -> None:
    if slot.kind in ("buffer", "derived buffer") and slot.field not in slot.owner._buffers:
        vars(slot.owner).pop(slot.field, None)
        slot.owner.register_buffer(slot.field, tensor, persistent=slot.is_state)
    else:
        setattr(slot.owner, slot.field, tensor)


def _is_meta(x: Any) -> bool:
    return bool(torch.is_tensor(x) and x.is_meta)


def _has_meta(x: Any, seen: set[int]) -> bool:
    if not isinstance(x, dict | list | tuple):
        return _is_meta(x)
    if id(x) in seen:
        return False
    seen.add(id(x))
    return any(_has_meta(item, seen) for item in (x.values() if isinstance(x, dict) else x))


def _on_meta(owners: dict[str, Any]) -> Iterator[str]:
    """Also those in the lists and dicts that a module has."""
    for path, owner in owners.items():
        for field, value in vars(owner).items():
            if _has_meta(value, set()):
                yield join(path, field)
