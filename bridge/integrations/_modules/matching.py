"""Checks that a module can take what a handle has. It changes nothing."""

from collections import Counter
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bridge.errors import BadRequest
from bridge.integrations._modules.attributes import attributes_of, hooks_of
from bridge.integrations._modules.merging import Merger, differs
from bridge.integrations._modules.slots import Slot, join, slots_in, some

Descriptions = dict[str, dict[str, Any]]  # by path. Only `put_module` makes them.


def left_on_meta(keys: list[str]) -> BadRequest:
    return BadRequest(
        "module: these tensors are not in the handle, and would be left on the meta device: "
        f"{some(keys)}. Use put_module, which has all parameters and buffers, or make them on a "
        "real device"
    )


def check_structure(owners: dict[str, Any], descriptions: Descriptions) -> None:
    """The outermost class may differ, as when a server's has none of a trainer's methods."""
    if missing := [path for path in descriptions if path not in owners]:
        raise BadRequest(f"module: it lacks these submodules of the original: {some(missing)}")
    if extra := [path for path in owners if path not in descriptions]:
        raise BadRequest(f"module: the original lacked these of its submodules: {some(extra)}")
    for path, about in descriptions.items():
        kind = type(owners[path])
        if path and about["class"] not in (own.__name__ for own in kind.__mro__):
            raise BadRequest(
                f"module: {path!r} is a {kind.__name__}, and the original's was a {about['class']}"
            )


def check_unsent(owner: Any, path: str, about: dict[str, Any], merger: Merger) -> None:
    """For what the original had that could not be sent. The module may have more hooks."""
    if about["compared"]:
        own = attributes_of(owner)
        merger.merge_all(about["compared"], own.carried | own.compared, path)
    if about["hooks"]:
        own_hooks = Counter(map(merger.digest_of, hooks_of(owner)))
        if Counter(about["hooks"]) - own_hooks:
            raise differs(path or "the module", "set of hooks")


def stale_slots(owners: dict[str, Any], descriptions: Descriptions) -> dict[str, Slot]:
    """Those that the module has filled as it ran, and that the original had not."""
    return {
        join(path, slot.field): slot
        for path, about in descriptions.items()
        for slot in slots_in(owners[path])
        if _is_stale(slot, about)
    }


def _is_stale(slot: Slot, about: dict[str, Any]) -> bool:
    if slot.kind == "parameter" or slot.tensor is None:
        return False
    if slot.field in about["slots"]:
        _, _, attributes = about["slots"][slot.field]
        return attributes is None
    return slot.field in about["carried"] or not (slot.is_state or slot.tensor.is_meta)


def slots_as_described(
    owners: dict[str, Any], slots: dict[str, Slot], descriptions: Descriptions
) -> dict[str, Slot]:
    """With empty ones for the buffers and attributes that the original gained as it ran."""
    gained = {
        join(path, field): Slot(owners[path], field, kind, None)
        for path, about in descriptions.items()
        for field, (kind, *_) in about["slots"].items()
        if kind != "parameter"
    }
    return gained | slots


def match(slots: dict[str, Slot], tensors: dict[str, Any], is_described: bool) -> dict[str, Any]:
    """Checks them, and adds the second names of tied ones, which a file leaves out."""
    if extra := [
        key for key, value in tensors.items() if key not in slots or not torch.is_tensor(value)
    ]:
        raise BadRequest(f"module: it has no tensors for these of the handle's: {some(extra)}")
    present = {key: slot for key, slot in slots.items() if slot.tensor is not None}
    by_old = {id(present[key].tensor): value for key, value in tensors.items() if key in present}
    tied = {
        key: by_old[id(slot.tensor)] for key, slot in present.items() if id(slot.tensor) in by_old
    }
    tensors = tied | tensors
    absent = {key: slot for key, slot in present.items() if key not in tensors}
    if left := [key for key, slot in absent.items() if slot.tensor.is_meta]:
        raise left_on_meta(left)
    if missing := [key for key, slot in absent.items() if slot.is_state]:
        raise BadRequest(f"module: the handle lacks these of its tensors: {some(missing)}")
    for key, slot in present.items():
        if key in tensors:
            _check_fit(key, slot, tensors[key], is_described)
    return tensors


def _check_fit(key: str, slot: Slot, new: Any, is_described: bool) -> None:
    old = slot.tensor
    if not is_lazy(old) and old.shape != new.shape and not _may_have_grown(slot, is_described):
        raise BadRequest(
            f"module: {key!r} has the shape {[*old.shape]}, and the handle's {[*new.shape]}"
        )
    if not old.is_meta and old.device != new.device:
        raise BadRequest(f"module: {key!r} is on {old.device}, and the handle's on {new.device}")


def _may_have_grown(slot: Slot, is_described: bool) -> bool:
    """A description brings the attributes that go with a buffer's new size."""
    if slot.kind == "buffer":
        return is_described or slot.tensor.numel() <= 1
    return slot.kind != "parameter"
