"""Walks a dataset, and finds what in it is worth sharing. It changes nothing."""

import sys
from argparse import Namespace
from collections import OrderedDict, UserDict, UserList, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bridge._native import PartKind, Survey, survey, weigh
from bridge.codecs.copies.account import MOST_SILENT_BYTES
from bridge.codecs.copies.footprint import CopiedPart
from bridge.common.display import type_name
from bridge.errors import BadRequest
from bridge.integrations._datasets import arrays, frames
from bridge.integrations._datasets.parts import KINDS, Step, parts_of, spelt

_LEAST_ITEMS = 32
_LEAST_BYTES = 1 << 20  # of a container that is worth storing
_MANY_ITEMS = 1000
# An item is decoded whole. So if a container has a few larger than this, each is stored by itself.
_LARGE_ITEM_BYTES = 32 << 10

_CONTAINERS = (list, tuple, dict, defaultdict, OrderedDict)
_HOLDERS = (dict, list, tuple, UserDict, UserList, SimpleNamespace, Namespace)
_NO_DATA = (type, torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DataLoader)
# Their objects are machinery, and may hand their own containers to native code.
_LIBRARIES = {"bridge", "jax", "numpy", "pandas", "polars", "pyarrow", "transformers"}
_LIBRARIES |= sys.stdlib_module_names


@dataclass
class Container:
    """A list, a tuple or a dict that is to be stored."""

    path: str
    original: Any
    survey: Survey

    @property
    def values(self) -> Any:
        return list(self.original.values()) if isinstance(self.original, dict) else self.original


class Findings:
    def __init__(self, dataset: Any, exclude: Collection[str]) -> None:
        self.root = [dataset]
        self.containers: list[Container] = []
        self.arrays: list[Any] = []
        self.frames: list[Any] = []
        self.owners: list[Any] = [self.root]  # whose parts may be replaced
        self.paths: dict[int, str] = {}  # by id, of all that is outside those containers
        self.excluded: list[Any] = []
        self.left_private: list[CopiedPart] = []
        self._exclude = exclude
        if exclude:
            self._find_excluded(dataset)
        self._add(dataset, "dataset")

    def add_common(self, parts: list[Any], path: str) -> None:
        """For those that the items of the container at that path have in common with others."""
        own = [part for part in parts if id(part) not in self.paths]
        self._note_private(own, f"what the items of {path} have in common", "give each its own")
        self._add(parts, path, finds_containers=False)

    def _add(self, x: Any, path: str, finds_containers: bool = True) -> None:
        waiting = [(x, path, _LEAST_BYTES)]
        while waiting:
            x, path, least_bytes = waiting.pop()
            if KINDS[type(x)] is PartKind.CONSTANT or id(x) in self.paths:
                continue
            self.paths[id(x)] = path
            if not _is_entered(x):
                self._add_leaf(x, path)
                continue
            if finds_containers and (found := _survey_if_large(x, least_bytes)):
                if self._add_container(x, path, found):
                    continue
                least_bytes = _LARGE_ITEM_BYTES
            self.owners.append(x)
            inner = [
                (part, path + spelt(step), least_bytes)
                for step, part in parts_of(x)
                if KINDS[type(part)] is not PartKind.CONSTANT
            ]
            waiting += reversed(inner)

    def _add_leaf(self, x: Any, path: str) -> None:
        if arrays.is_array(x):
            self.arrays.append(x)
        elif frames.is_frame(x):
            self.frames.append(x)
        if isinstance(x, torch.Tensor) and x._base is not None:  # which would keep the memory
            self._add(x._base, path)
        if isinstance(x, set | frozenset):
            self._note_private(x, path, "make it a dict with those keys")
        elif type(x) is np.ndarray and x.dtype.hasobject:
            self._note_private(x, path, "make it a list")

    def _add_container(self, x: Any, path: str, found: Survey) -> bool:
        """False if its items are to be looked at one by one."""
        if len(x) < _MANY_ITEMS and found.largest_item_bytes >= _LARGE_ITEM_BYTES:
            return False
        obstacle = _obstacle_in(x, found)
        if obstacle is None:
            self.containers.append(Container(path, x, found))
        elif len(x) >= _MANY_ITEMS and found.size_bytes > MOST_SILENT_BYTES:
            self.left_private.append(CopiedPart(path, found.size_bytes, obstacle))
        return obstacle is None

    def _note_private(self, x: Any, path: str, remedy: str) -> None:
        size_bytes = weigh(x, [], MOST_SILENT_BYTES)[0].get(id(x), 0)
        if size_bytes > MOST_SILENT_BYTES:
            self.left_private.append(CopiedPart(path, size_bytes, remedy))

    def _find_excluded(self, dataset: Any) -> None:
        """It goes first, since what is excluded may be in other places too."""
        unmatched = set(self._exclude)
        seen = set()
        waiting = [(dataset, "")]
        while waiting:
            x, names = waiting.pop()
            if id(x) in seen or not _is_entered(x):
                continue
            seen.add(id(x))
            if _is_records(x):
                continue
            for step, part in parts_of(x):
                own = _with_name(names, step)
                matches = {name for name in self._exclude if own.endswith(f".{name}")}
                unmatched -= matches
                if matches:
                    self.excluded.append(part)
                    self.paths[id(part)] = own
                else:
                    waiting.append((part, own))
        if unmatched:
            raise BadRequest(f"exclude: the dataset has no attribute {min(unmatched)!r}")


def _with_name(names: str, step: Step) -> str:
    _, key = step
    return f"{names}.{key}" if isinstance(key, str) else names


def _is_records(x: Any) -> bool:
    """Whether it has too many items for any of them to be called an attribute of the dataset."""
    if not isinstance(x, dict | list | tuple) or len(x) < _MANY_ITEMS:
        return False
    return not isinstance(next(iter(x)), torch.utils.data.Dataset)


def _is_entered(x: Any) -> bool:
    kind = type(x)
    if issubclass(kind, _HOLDERS):
        return True
    if issubclass(kind, (*_NO_DATA, np.ndarray, torch.Tensor)) or frames.is_frame(x):
        return False
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _survey_if_large(x: Any, least_bytes: int) -> Survey | None:
    if not issubclass(type(x), dict | list | tuple) or len(x) < _LEAST_ITEMS:
        return None
    found = survey(x, KINDS)
    size_bytes = found.size_bytes
    for array in found.arrays:
        if size_bytes >= least_bytes:
            break
        span = arrays.span_of(array)
        size_bytes += span.end - span.start if span else 0
    return found if size_bytes >= least_bytes else None


def _obstacle_in(x: Any, found: Survey) -> str | None:
    """What the user would have to change for it to be stored."""
    if type(x) not in _CONTAINERS:
        return f"make this {type_name(type(x))} a plain list or dict"
    if found.opaque_type:
        return f"keep plain values in it, in place of each {type_name(found.opaque_type)}"
    if found.is_tangled:
        return "keep its items from referring to one another, or to their owner"
    if isinstance(x, dict) and not _are_keys(x):
        return "give it keys that are strings, Python's integers, bytes or tuples of these"
    return None


def _are_keys(keys: Collection[Any]) -> bool:
    kinds = set(map(type, keys))
    if not kinds <= {str, int, bytes, tuple}:
        return False
    return tuple not in kinds or all(_are_keys(key) for key in keys if type(key) is tuple)
