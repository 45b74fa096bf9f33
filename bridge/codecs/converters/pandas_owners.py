"""Keeps the arrays of pandas's objects in a pickle from sharing memory with any other.

pandas lets two frames use one array, and copies it when either is written to. A reader's frames
would not know of each other, so each has to have its own.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.codecs.interface import Part
from bridge.tensors.overlaps import Span, overlapping
from bridge.tensors.sources import Array, is_a


class PandasArrays:
    """Those of one pickle."""

    def __init__(self) -> None:
        self._arrays: dict[int, Array] = {}  # by their ids

    def is_owner(self, x: Any) -> bool:
        """Whether it is a part of pandas that has arrays directly."""
        if "pandas" not in sys.modules:
            return False
        is_block = str(type(x).__module__).startswith("pandas.core.internals")
        return is_block or _is_extension_array(x) or is_a(x, "pandas", "Index")

    def owns(self, array: Any) -> bool:
        return id(array) in self._arrays

    def renewed(self, part: Any, can_be_leaf: Callable[[Array], bool]) -> Any:
        """What an owner reduces to, with new arrays that the pickle cannot take for others."""
        if type(part) in (tuple, list):
            return type(part)(self.renewed(item, can_be_leaf) for item in part)
        if type(part) is dict:
            return {key: self.renewed(value, can_be_leaf) for key, value in part.items()}
        if type(part) is np.ndarray:
            array = part.view() if can_be_leaf(part) else part.copy("K")
            self._arrays[id(array)] = array
            return array
        return part[:] if _is_extension_array(part) else part

    def kept_apart(self, leaves: list[Any], buffers: list[Part]) -> list[Any]:
        """The leaves, with a copy in place of each of these arrays that overlaps another."""
        if not self._arrays:
            return leaves
        values = [own.value for own in (*leaves, *buffers) if type(own) is Part]
        spans = [_span_of(value) for value in values if type(value) is np.ndarray]
        copied = overlapping(spans).intersection(self._arrays)
        return [
            Part(own.value.copy("K")) if type(own) is Part and id(own.value) in copied else own
            for own in leaves
        ]


def _is_extension_array(x: Any) -> bool:
    return is_a(x, "pandas.api.extensions", "ExtensionArray")


def _span_of(array: Array) -> Span:
    return Span.of(array, array.ctypes.data, array.shape, array.strides, array.itemsize)
