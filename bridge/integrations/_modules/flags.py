"""Chooses a loaded module's modes, and which of its tensors learn.

They are the original's, unless the reader has made a choice of its own. Otherwise a trainer that
publishes its weights would turn dropout on in every server.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from bridge.integrations._modules.matching import Descriptions
from bridge.integrations._modules.slots import Slot, join


@dataclass
class Flags:
    training: dict[str, bool]  # by path
    learns: dict[str, bool]  # by key

    @classmethod
    def of_module(cls, owners: dict[str, Any], slots: dict[str, Slot]) -> "Flags":
        training = {path: bool(owner.training) for path, owner in owners.items()}
        learns = {
            key: slot.tensor.requires_grad
            for key, slot in slots.items()
            if slot.kind == "parameter" and slot.tensor is not None
        }
        return cls(training, learns)

    @classmethod
    def of_original(cls, descriptions: Descriptions) -> "Flags":
        training = {path: about["training"] for path, about in descriptions.items()}
        learns = {
            join(path, field): learns
            for path, about in descriptions.items()
            for field, (_, learns, attributes) in about["slots"].items()
            if attributes is not None
        }
        return cls(training, learns)


_given: "weakref.WeakKeyDictionary[Any, Flags]" = weakref.WeakKeyDictionary()  # by the last load


def choose(module: Any, own: Flags, original: Flags) -> Flags:
    last = _given.get(module, own)
    is_evaluating = not module.training and original.training[""]
    keeps_modes = is_evaluating or _has_changed(own.training, last.training)
    keeps_learning = _has_changed(own.learns, last.learns)
    return Flags(
        own.training if keeps_modes else original.training,
        original.learns | own.learns if keeps_learning else original.learns,
    )


def record(module: Any, own: Flags, chosen: Flags) -> None:
    """What the reader has changed goes on counting as changed."""
    last = _given.get(module, own)
    _given[module] = Flags(
        last.training if _has_changed(own.training, last.training) else chosen.training,
        last.learns if _has_changed(own.learns, last.learns) else chosen.learns,
    )


def _has_changed(own: dict[str, bool], last: dict[str, bool]) -> bool:
    return any(flag != last.get(key, flag) for key, flag in own.items())
