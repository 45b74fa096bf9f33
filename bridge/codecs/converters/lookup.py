"""Finds a value's converter by its type, and an annotation's by its name."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from bridge.codecs.converters import attributes, pickled, registered, standard
from bridge.codecs.interface import Annotated, Rebuild, Writing
from bridge.errors import MissingFramework, UnsupportedType

# Each of these has `split(x, writing)`, which may give None, and `REBUILDERS`. It is loaded when a
# class of one of these packages is met, or an annotation whose name begins with one.
_MODULES = {
    "bridge": "own",
    "class": "classes",
    "dateutil": "zones",
    "faiss": "faiss",
    "numpy": "numpy",
    "pandas": "pandas",
    "pytz": "zones",
    "scipy": "scipy",
    "tensordict": "tensordict",
    "tokenizers": "tokenizers",
    "torch": "torch",
    "usearch": "usearch",
}
_OWN = standard.REBUILDERS | registered.REBUILDERS | pickled.REBUILDERS | attributes.REBUILDERS


@cache
def _module_for(package: str) -> Any:
    return import_module(f"{__package__}.{_MODULES[package]}")


def split(x: Any, writing: Writing) -> Annotated | None:
    """None for a value of a type that no library's converter knows."""
    if own := registered.splitters.get(type(x)) or standard.SPLITTERS.get(type(x)):
        return own(x)
    package = "numpy" if isinstance(x, np.dtype) else str(type(x).__module__).partition(".")[0]
    found: Annotated | None = (
        _module_for(package).split(x, writing) if package in _MODULES else None
    )
    return found


def rebuilder(name: str) -> Rebuild:
    package = name.partition(".")[0]
    try:
        table = _module_for(package).REBUILDERS if package in _MODULES else _OWN
    except ImportError as error:
        raise MissingFramework(
            f"getting this value needs the {package} package, which is not installed "
            f"or does not import: {error}"
        ) from error
    if name not in table:
        raise UnsupportedType(
            f"this version of Bridge does not know values of the kind {name[:80]!r}"
        )
    found: Rebuild = table[name]
    return found
