"""Nested dicts, lists and tuples of tensors, tables and plain values, as a list of buffers."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bridge._native import Packing, Progress, Region, Strided
from bridge.codecs import table, tensor, tree_index
from bridge.codecs.tree_index import PLAIN, SCALAR, Index, Table, TensorType
from bridge.errors import BadRequest, BridgeError, UnsupportedType
from bridge.frameworks import known
from bridge.gpu import api as gpu_api
from bridge.tensors import numpy_types
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import Array, OnDevice
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Layout
from bridge.wire.limits import MAX_TREE_DEPTH


class _Refused(Exception):
    """Collects the path to a bad leaf on its way out."""

    def __init__(self, error: BridgeError) -> None:
        self.error = error
        self.path = ""


class TreePayload(BasePayload):
    def __init__(self, value: Any, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._admit = admit = partial(context.admit_copy, "tree")
        self._download = gpu_api.Downloads(context, progress)
        self._arrays: list[Array] = []
        self._special: dict[int, TensorType] = {}  # for those that are not plain NumPy arrays
        self._tables: dict[int, tuple[int, Any, BasePayload]] = {}  # by id()
        admit(0)
        try:
            root = self._node(value, 0)
        except _Refused as refused:
            error = refused.error
            error.args = (f"value{refused.path[:300]}: {error}",)
            raise error from None
        index = self._index_of(root)
        payloads = [payload for _, _, payload in self._tables.values()]
        self._packing = packing = Packing(self._arrays, [p.layout.size_bytes for p in payloads])
        index.offsets = packing.offsets
        index.strides = {
            position: tuple(map(abs, self._arrays[position].strides))  # of a unit axis, if negative
            for position in packing.reordered
        }
        self._placed_tables = list(zip(packing.other_offsets, payloads, strict=True))
        index.tables = [
            Table(offset, p.layout.size_bytes, p.layout.form, p.layout.framework)
            for offset, p in self._placed_tables
        ]
        self._encoded, self._sizes = tree_index.pack(index), packing.buffer_sizes
        self._sizes[-1] += len(self._encoded)
        self.layout = Layout("tree", None, (len(self._arrays) + len(payloads),), sum(self._sizes))
        if self._download.done and not context.fallback_reason("tree"):
            context.fall_back_for_export(self.layout, progress, "tree")

    def _index_of(self, root: Any) -> Index:
        arrays, special = self._arrays, self._special
        keys: list[Any] = [array.dtype for array in arrays]
        for position, kind in special.items():
            keys[position] = (kind,)  # a dtype would try to convert what it is compared with
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        types = [
            key[0] if type(key) is tuple else TensorType(*numpy_types.describe(key))
            for key in numbers
        ]
        shapes = [array.shape for array in arrays]
        return Index(root, types, [numbers[key] for key in keys], shapes)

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
            if depth >= MAX_TREE_DEPTH:
                raise _Refused(
                    BadRequest(f"nested over {MAX_TREE_DEPTH} levels deep, or in itself")
                )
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
        if isinstance(x, np.generic) or tensor.accepts(x):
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
        if table.accepts(x):
            if id(x) not in self._tables:
                payload = table.encode(x, self._context, self._progress, "tree")
                self._tables[id(x)] = len(self._tables), x, payload
            return ["table", self._tables[id(x)][0]]
        raise UnsupportedType(
            f"{type(x).__name__} is no tensor, table, dict, list, tuple or plain value, and "
            "nothing is pickled; convert it to those"
        )

    def _tensor(self, x: Any) -> int:
        uuid, framework = None, known.of_tensor(x)
        try:
            array, name = framework.as_array(x, self._admit)
        except OnDevice as found:
            array, name, uuid = self._download(found.tensor)
        name, fields = (name, None) if name else numpy_types.describe(array.dtype)
        origin = SCALAR if isinstance(x, np.generic) else known.origin_of(framework)
        self._special[len(self._arrays)] = TensorType(name, fields, origin, uuid)
        self._arrays.append(array)
        return len(self._arrays) - 1

    @property
    def sizes(self) -> list[int]:
        return self._sizes

    def stage(self, blocks: Sequence[Region]) -> None:
        """Copies each leaf once, straight into its block."""
        self._packing.copy_to(blocks)
        buffers = Buffers(blocks)
        for offset, payload in self._placed_tables:
            payload.stage(list(buffers.slices(offset, payload.layout.size_bytes)))
        memoryview(blocks[-1])[-len(self._encoded) :] = self._encoded

    def write_to(self, pieces: Pieces) -> None:
        parts: list[tuple[int, Any]] = [*self._packing.parts(), *self._placed_tables]
        for offset, part in sorted(parts, key=lambda placed: placed[0]):
            pieces.pad_to(offset)
            pieces.add(part) if isinstance(part, Strided) else part.write_to(pieces)
        pieces.pad_to(self.layout.size_bytes - len(self._encoded))
        pieces.write(self._encoded)
