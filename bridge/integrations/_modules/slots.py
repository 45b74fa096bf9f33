"""The places where a module keeps its tensors and its submodules."""

from typing import Any, Literal, NamedTuple

import torch

from bridge.errors import BadRequest

Kind = Literal["parameter", "buffer", "derived buffer", "attribute"]

EXTRA_STATE = "_extra_state"
_NAMED = 5  # in an error


class Slot(NamedTuple):
    owner: Any
    field: str
    kind: Kind
    tensor: Any  # or None

    @property
    def is_state(self) -> bool:
        """Whether a `state_dict` has it."""
        return self.kind in ("parameter", "buffer")


def owners_of(module: Any) -> dict[str, Any]:
    """The module and its submodules, by each of their paths."""
    if not isinstance(module, torch.nn.Module):
        raise BadRequest(f"module: expected a torch.nn.Module, got {type(module).__name__}")
    return dict(module.named_modules(remove_duplicate=False))


def paths_of(owners: dict[str, Any]) -> dict[int, str]:
    """One path for each, by its id."""
    return {id(owner): path for path, owner in owners.items()}


def slots_of(owners: dict[str, Any]) -> dict[str, Slot]:
    return {
        join(path, slot.field): slot for path, owner in owners.items() for slot in slots_in(owner)
    }


def slots_in(owner: Any) -> list[Slot]:
    found = [Slot(owner, field, "parameter", x) for field, x in owner._parameters.items()]
    for field, x in owner._buffers.items():
        is_derived = field in owner._non_persistent_buffers_set
        found.append(Slot(owner, field, "derived buffer" if is_derived else "buffer", x))
    for field, x in vars(owner).items():
        if isinstance(x, torch.Tensor):
            found.append(Slot(owner, field, "attribute", x))
    return found


def join(path: str, field: str) -> str:
    return f"{path}.{field}" if path else field


def some(keys: list[str]) -> str:
    more = f" and {len(keys) - _NAMED} more" * (len(keys) > _NAMED)
    return ", ".join(map(repr, keys[:_NAMED])) + more
