"""Chooses a loaded module's modes, and which of its tensors learn.

They are the original's, unless the reader has made a choice of its own. Otherwise a trainer that
publishes its weights would turn dropout on in every server.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Chosen(NamedTuple):
    flags: Flags
    baseline: Flags  # for the next load, so what the reader has changed goes on counting as changed


_baselines: "weakref.WeakKeyDictionary[Any, Flags]" = weakref.WeakKeyDictionary()  # by module


def choose(module: Any, own: Flags, original: Flags) -> Chosen:
    last = _baselines.get(module, own)
    has_own_modes = _has_changed(own.training, last.training)
    has_own_learning = _has_changed(own.learns, last.learns)
    is_evaluating = not module.training and original.training[""]
    flags = Flags(
        own.training if has_own_modes or is_evaluating else original.training,
        original.learns | own.learns if has_own_learning else original.learns,
    )
    baseline = Flags(
        last.training if has_own_modes else flags.training,
        last.learns if has_own_learning else flags.learns,
    )
    return Chosen(flags, baseline)


def record(module: Any, baseline: Flags) -> None:
    _baselines[module] = baseline


def _has_changed(own: dict[str, bool], last: dict[str, bool]) -> bool:
    return any(flag != last.get(key, flag) for key, flag in own.items())
