"""Nested dicts, lists and tuples of tensors, tables and plain values, as the bytes of one block."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from bridge._native import Packing, Region
from bridge.descriptor import Layout, Strides
from bridge.errors import BadRequest, BridgeError, UnsupportedType
from bridge.formats import frameworks, numpy_types, sources, tree_index
from bridge.formats.payload import Admit
from bridge.formats.pieces import Pieces
from bridge.formats.sources import Array, OnDevice
from bridge.formats.tree_index import ALIGNMENT, MAX_DEPTH, PLAIN, SCALAR, Index, Table, TensorType
from bridge.sizes import round_up

# Copies a GPU tensor to the host, and gives its dtype's name and its GPU's UUID too.
Download = Callable[[Any], tuple[Array, str, str]]


def is_tensor(x: Any) -> bool:
    if type(x).__name__ == "PyCapsule" or isinstance(x, memoryview):
        return True
    return hasattr(type(x), "__dlpack__") and not frameworks.is_table(x)


class _Refused(Exception):
    """Collects the path to a bad leaf on its way out."""

    def __init__(self, error: BridgeError) -> None:
        self.error = error
        self.path = ""


class TreePayload:
    def __init__(self, value: Any, admit: Admit, download: Download) -> None:
        self._admit, self._download = admit, download
        self._arrays: list[Array] = []
        self._special: dict[int, TensorType] = {}  # for those that are not plain NumPy arrays
        self._tables: dict[int, tuple[int, Any, Any, str | None]] = {}  # by id()
        admit(0)
        try:
            root = self._node(value, 0)
        except _Refused as refused:
            error = refused.error
            error.args = (f"value{refused.path[:300]}: {error}",)
            raise error from None
        index, item_bytes = self._describe(root)
        self._packing = packing = Packing(self._arrays, item_bytes)
        index.offsets = packing.offsets
        index.strides = {
            position: tuple(map(abs, self._arrays[position].strides))  # of a unit axis, if negative
            for position in packing.reordered
        }
        end = packing.size
        for _, _, payload, origin in self._tables.values():
            index.tables.append(Table(end, payload.layout.size_bytes, payload.layout.form, origin))
            end += round_up(payload.layout.size_bytes, ALIGNMENT)
        self._index, self._encoded = index, tree_index.pack(index)
        leaves = len(self._arrays) + len(self._tables)
        self.layout = Layout("tree", None, (leaves,), end + len(self._encoded))

    def _describe(self, root: Any) -> tuple[Index, list[int]]:
        arrays, special = self._arrays, self._special
        keys: list[Any] = [array.dtype for array in arrays]
        item_bytes = [dtype.itemsize for dtype in keys]
        for position, kind in special.items():
            keys[position] = (kind,)  # a dtype would try to convert what it is compared with
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        types = [
            key[0] if type(key) is tuple else TensorType(*numpy_types.describe(key))
            for key in numbers
        ]
        shapes = [array.shape for array in arrays]
        return Index(root, types, [numbers[key] for key in keys], shapes), item_bytes

    def _nodes(self, values: list[Any], keys: Iterable[Any], depth: int) -> list[Any]:
        kinds = set(map(type, values))
        if kinds <= PLAIN:
            return values
        if kinds == {np.ndarray} and not any(d.hasobject for d in {v.dtype for v in values}):
            self._arrays += values
            return list(range(len(self._arrays) - len(values), len(self._arrays)))
        nodes = []
        for key, value in zip(keys, values, strict=True):
            try:
                nodes.append(self._node(value, depth + 1))
            except _Refused as refused:
                refused.path = f"[{repr(key)[:60]}]{refused.path}"
                raise
        return nodes

    def _node(self, x: Any, depth: int) -> Any:
        if type(x) in PLAIN:
            return x
        if isinstance(x, Mapping | list | tuple):
            if depth >= MAX_DEPTH:
                raise _Refused(BadRequest(f"nested over {MAX_DEPTH} levels deep, or in itself"))
            if not isinstance(x, Mapping):
                nodes = self._nodes(list(x), range(len(x)), depth)
                return ["list" if isinstance(x, list) else "tuple", nodes]
            keys = list(x)
            first = len(self._arrays)
            node = ["dict", self._nodes(keys, keys, depth)]
            if any(self._special[at].framework != SCALAR for at in range(first, len(self._arrays))):
                raise _Refused(UnsupportedType("a tensor cannot be a key"))
            node.append(self._nodes(list(x.values()), keys, depth))
            if not isinstance(x, OrderedDict):
                return node
            # PyTorch keeps its modules' versions in this attribute of a `state_dict`.
            return ["ordered", node, self._node(getattr(x, "_metadata", None), depth + 1)]
        try:
            return self._leaf(x)
        except BridgeError as error:
            raise _Refused(error) from None

    def _leaf(self, x: Any) -> Any:
        if isinstance(x, np.generic) or is_tensor(x):
            return self._tensor(x)
        if isinstance(x, int):
            if -(1 << 63) <= x < 1 << 64:
                return ["int", int(x)]
            return ["int", x.to_bytes(x.bit_length() // 8 + 1, "little", signed=True)]
        if isinstance(x, complex):
            return ["complex", x.real, x.imag]
        if isinstance(x, str):
            return str.__str__(x)
        if isinstance(x, float | bytes | bytearray):
            return float(x) if isinstance(x, float) else bytes(x)
        if frameworks.is_table(x):
            if id(x) not in self._tables:
                data, origin = frameworks.of_table(x)
                payload = import_module("bridge.formats.arrow").ArrowPayload(data, self._admit)
                self._tables[id(x)] = len(self._tables), x, payload, origin
            return ["table", self._tables[id(x)][0]]
        raise UnsupportedType(
            f"{type(x).__name__} is no tensor, table, dict, list, tuple or plain value, and "
            "nothing is pickled; convert it to those"
        )

    def _tensor(self, x: Any) -> int:
        uuid = None
        try:
            array, name = sources.as_array(x, self._admit)
        except OnDevice as found:
            array, name, uuid = self._download(found.tensor)
        name, fields = (name, None) if name else numpy_types.describe(array.dtype)
        framework = SCALAR if isinstance(x, np.generic) else frameworks.of_tensor(x)
        self._special[len(self._arrays)] = TensorType(name, fields, framework, uuid)
        self._arrays.append(array)
        return len(self._arrays) - 1

    def in_place(self) -> None:
        return None

    def stage(self, block: Region, cold: bool) -> Strides:
        """Copies each leaf once, straight into the block."""
        self._packing.copy_to(block, cold)
        data = memoryview(block)
        for table, (_, _, payload, _) in zip(
            self._index.tables, self._tables.values(), strict=True
        ):
            payload.stage(block.slice(table.offset, table.size_bytes), cold)
            end = table.offset + table.size_bytes
            data[end : end + -end % ALIGNMENT] = bytes(-end % ALIGNMENT)
        data[-len(self._encoded) :] = self._encoded
        return None

    def write_to(self, pieces: Pieces) -> None:
        for part, offset in self._packing.parts():
            pieces.pad_to(offset)
            pieces.add(part)
        for table, (_, _, payload, _) in zip(
            self._index.tables, self._tables.values(), strict=True
        ):
            pieces.pad_to(table.offset)
            payload.write_to(pieces)
        pieces.pad_to(self.layout.size_bytes - len(self._encoded))
        pieces.write(self._encoded)
