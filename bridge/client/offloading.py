"""Tells a value that can be exported on an event loop from one that needs a thread."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

from numpy import ndarray

from bridge.tensors.sources import bytes_held_by

_MOST_BYTES = 1 << 20  # copying this takes about as long as waking a thread
_MOST_NODES = 512
_SMALL_MODULES = {"datetime", "decimal", "pathlib", "uuid"}


def is_small(value: Any) -> bool:
    """False also where that cannot be told quickly, and for what is on a GPU."""
    if type(value) is ndarray:
        return value.nbytes <= _MOST_BYTES and not (
            value.dtype.hasobject and value.size > _MOST_NODES
        )
    nodes, size_bytes = [value], 0
    for node in nodes:
        if node is None or isinstance(node, int | float | complex | Enum):
            continue
        if isinstance(node, str | bytes | bytearray):
            size_bytes += len(node)
        elif isinstance(node, list | tuple | set | frozenset | Mapping):
            if len(nodes) + len(node) > _MOST_NODES:
                return False
            nodes += node.values() if isinstance(node, Mapping) else node
        elif dataclasses.is_dataclass(node):
            nodes.append([getattr(node, field.name, None) for field in dataclasses.fields(node)])
        elif (own := _bytes_of(node)) is None:
            return False
        else:
            size_bytes += own
    return size_bytes <= _MOST_BYTES


def _bytes_of(leaf: Any) -> int | None:
    match type(leaf).__module__.partition(".")[0]:
        case "numpy" | "pyarrow":
            return bytes_held_by(leaf)
        case "torch" if getattr(leaf, "is_cpu", False):
            return int(leaf.numel() * leaf.element_size())
        case "pandas" if isinstance(cells := getattr(leaf, "size", None), int):
            return 64 * cells
        case module:
            return 0 if module in _SMALL_MODULES else None
