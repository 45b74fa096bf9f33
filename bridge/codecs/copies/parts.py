"""Finds the private memory in a value that has been opened: where it is, and what to do."""

from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any

import numpy as np

from bridge._native import weigh
from bridge.codecs.copies.footprint import LEAST_NAMED_BYTES, CopiedPart
from bridge.codecs.copies.libraries import SERVE_IT, loaded_copiers
from bridge.common.display import type_name
from bridge.tensors.sources import is_a

_MOST_LISTED = 1000  # items of a container that is looked into
_MOST_SIBLINGS = 8  # a container with more large items than this is itself the part
_MOST_SEARCHED = 20_000
_MOST_PATH_CHARACTERS = 200

KEEP_ARRAYS = f"have its class keep the arrays that it is rebuilt from, or {SERVE_IT}"


def private_parts(value: Any) -> list[CopiedPart]:
    """They add up to all of the private memory that can be seen in it."""
    copiers = loaded_copiers()
    sizes, models = weigh(value, list(copiers), LEAST_NAMED_BYTES)
    parts = list(_plain_parts(value, "value", sizes.pop(id(value), 0), sizes))
    for kind, copier in copiers.items():
        if own := [model for model in models if isinstance(model, kind)]:
            name = _name(own[0], _path_to({*map(id, own)}, value))
            if len(own) > 1:
                name += f" with {len(own) - 1:,} more like it"
            parts.append(CopiedPart(name, sum(map(copier.size_of, own)), copier.remedy))
    return parts


def _plain_parts(x: Any, path: str, size_bytes: int, sizes: dict[int, int]) -> Iterator[CopiedPart]:
    """`sizes` has the large objects that are yet to be named, by id."""
    large = [(step, item) for step, item in _items(x) if id(item) in sizes]
    if len(large) > _MOST_SIBLINGS:
        large = []
    for step, item in large:
        # It may be in two places, and have been weighed in the other.
        if 0 < sizes.get(id(item), 0) <= size_bytes:
            item_bytes = sizes.pop(id(item))
            size_bytes -= item_bytes
            yield from _plain_parts(item, path + step, item_bytes, sizes)
    yield CopiedPart(_name(x, path), size_bytes, _remedy_for(x))


def _path_to(ids: set[int], value: Any) -> str:
    """To the nearest of those objects."""
    waiting = deque([("value", value)])
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            break
        path, x = waiting.popleft()
        if id(x) in ids:
            return path
        if len(waiting) < _MOST_SEARCHED:
            waiting.extend((path + step, item) for step, item in _items(x))
    return "a part of value"


def _items(x: Any) -> list[tuple[str, Any]]:
    """What a user would see in it, each after the code that leads there."""
    if _is_frame(x) or _is_sparse(x) or isinstance(x, type):
        return []
    if isinstance(x, dict | list | tuple) and len(x) > _MOST_LISTED:
        return []
    if isinstance(x, dict):
        return [(f"[{key!r:.60}]", item) for key, item in dict.items(x)]
    if isinstance(x, list | tuple):
        return [(f"[{position}]", item) for position, item in enumerate(x)]
    return [(f".{name}", item) for name, item in _attributes(x).items()]


def _attributes(x: Any) -> dict[str, Any]:
    """It runs none of the class's code."""
    try:
        found = dict(object.__getattribute__(x, "__dict__"))
    except AttributeError:
        found = {}
    for kind in type(x).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                try:
                    found[name] = slot.__get__(x)
                except AttributeError:
                    continue
    return found


def _name(x: Any, path: str) -> str:
    return f"{path[:_MOST_PATH_CHARACTERS]} ({type_name(type(x))})"


def _is_frame(x: Any) -> bool:
    return any(is_a(x, "pandas", name) for name in ("DataFrame", "Series", "Index"))


def _is_sparse(x: Any) -> bool:
    return str(type(x).__module__).startswith("scipy.sparse")


def _remedy_for(x: Any) -> str:
    if _is_frame(x):
        return "give its Python objects a dtype such as 'string[pyarrow]' or 'category'"
    if _is_sparse(x):
        return "put it in the CSR format"
    if isinstance(x, np.ndarray):
        return "give it a plain dtype" if x.dtype.hasobject else KEEP_ARRAYS
    if isinstance(x, dict):
        return "put a bridge.RecordMap in its place"
    if isinstance(x, set | frozenset):
        return "put a bridge.RecordMap with those keys in its place"
    if isinstance(x, list | tuple | deque):
        return "put bridge.Records or a NumPy array in its place"
    if isinstance(x, str):
        return "put memoryview(text.encode()) in its place"
    if isinstance(x, bytes | bytearray):
        return "put a memoryview of it, or use bridge.load_file"
    return "keep its data in arrays, bridge.Records or a bridge.RecordMap"
