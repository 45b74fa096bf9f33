"""The attributes that a program has set on a library's tensor, sparse matrix or `TensorDict`."""

from typing import Any

from bridge.codecs.interface import Annotated, Reading
from bridge.tensors.sources import is_a

_HOLDERS = (
    ("torch", "Tensor"),
    ("scipy.sparse", "sparray"),
    ("scipy.sparse", "spmatrix"),
    ("tensordict", "TensorDict"),
)


def annotate(bare: Any, attributes: dict[str, Any]) -> Annotated:
    return Annotated("attributes", bare, attributes)


def _with_attributes(bare: Any, attributes: Any, reading: Reading) -> Any:
    """The tensors of a framework that the caller has named are plain ones."""
    if reading.choice.tensors and is_a(bare, "torch", "Tensor"):
        return bare
    if any(is_a(bare, *holder) for holder in _HOLDERS):
        for name, value in attributes.items():
            vars(bare).setdefault(name, value)  # the library's own have been checked
    return bare


REBUILDERS = {"attributes": _with_attributes}
