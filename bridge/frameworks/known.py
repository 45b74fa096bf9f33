"""The frameworks that Bridge knows, and a caller's choice among them."""

from typing import Any, NamedTuple

from bridge.errors import BadRequest
from bridge.frameworks.base import TableFramework, TensorFramework
from bridge.frameworks.cupy import CuPy
from bridge.frameworks.jax import Jax
from bridge.frameworks.numpy import NumPy
from bridge.frameworks.pandas import Pandas
from bridge.frameworks.polars import Polars
from bridge.frameworks.pyarrow import PyArrow
from bridge.frameworks.torch import Torch

NUMPY, JAX, PYARROW = NumPy(), Jax(), PyArrow()
FOR_TENSORS: dict[str, TensorFramework] = {f.name: f for f in (NUMPY, Torch(), JAX, CuPy())}
FOR_TABLES: dict[str, TableFramework] = {f.name: f for f in (PYARROW, Pandas(), Polars())}

_OTHER = TensorFramework()


class Choice(NamedTuple):
    """What `framework=` names. Data for which it names none goes back to where it came from."""

    tensors: str | None = None
    tables: str | None = None
    is_plain: bool = False  # a tree's annotations are left out, as other languages leave them


PLAIN = Choice("numpy", "pyarrow", is_plain=True)


def parse_choice(framework: object) -> Choice:
    if framework is None:
        return Choice()
    names = framework if isinstance(framework, tuple | list) else [framework]
    found: list[list[Any]] = [
        [name for name in names if name in tuple(known)] for known in (FOR_TENSORS, FOR_TABLES)
    ]
    if sum(map(len, found)) != len(names) or max(map(len, found)) > 1:
        raise BadRequest(
            f"framework: expected one of {', '.join(FOR_TENSORS)}, one of {', '.join(FOR_TABLES)}, "
            f"or a pair of them, got {framework!r}"
        )
    tensors, tables = (next(iter(own), None) for own in found)
    return Choice(tensors, tables)


def of_tensor(x: Any) -> TensorFramework:
    for framework in FOR_TENSORS.values():
        if framework.owns(x):
            return framework
    return _OTHER


def origin_of(framework: TensorFramework, x: Any) -> str | None:
    """The framework's name, and any form after a dot. None for a tensor that NumPy is to open."""
    if form := framework.form_of(x):
        return f"{framework.name}.{form}"
    return None if framework in (NUMPY, _OTHER) else framework.name


def split_origin(origin: str | None) -> tuple[str, str]:
    name, _, form = (origin or "").partition(".")
    return name, form


def of_table(x: Any) -> TableFramework | None:
    """pyarrow comes last, since the others' data has its interface too."""
    return next((f for f in reversed(FOR_TABLES.values()) if f.owns(x)), None)
