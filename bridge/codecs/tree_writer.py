"""Nested dicts, lists and tuples of tensors, tables and plain values, as a list of buffers.

The native `TreeEncoder` walks the tree. This file tells it what the less plain values stand for.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bridge._native import Description, Progress, Region, Strided, TreeEncoder
from bridge.codecs import table, tensor, tree_index
from bridge.codecs.tree_index import SCALAR, Table, TensorType
from bridge.errors import BridgeError, UnsupportedType
from bridge.frameworks import known
from bridge.gpu import api as gpu_api
from bridge.tensors import numpy_types
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import OnDevice
from bridge.wire import descriptor
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Layout


class Others:
    """What one tree has besides plain containers, plain values and NumPy's arrays."""

    def __init__(self, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self._admit = partial(context.admit_copy, "tree")
        self._download = gpu_api.Downloads(context, progress)
        self._tables: dict[int, tuple[int, Any, BasePayload]] = {}  # by id()
        self.placed_tables: list[tuple[int, BasePayload]] = []  # with their offsets
        self._admit(0)

    def simplify(self, x: Any) -> tuple[Any, ...]:
        """One of these:

        - "plain" and a value that the encoder knows
        - "node" and its encoded node
        - "tensor", an array, its encoded type, and whether it is a NumPy scalar
        - "dict", its keys and its values
        - "ordered", the same, and its `_metadata`, where PyTorch keeps its modules' versions
        """
        if isinstance(x, OrderedDict):
            return "ordered", list(x), list(x.values()), getattr(x, "_metadata", None)
        if isinstance(x, Mapping):
            return "dict", list(x), list(x.values())
        if isinstance(x, list | tuple):
            return "plain", list(x) if isinstance(x, list) else tuple(x)
        if isinstance(x, np.generic) or tensor.accepts(x):
            return self._tensor(x)
        if isinstance(x, str):
            return "plain", str.__str__(x)
        if isinstance(x, float | bytes | bytearray):
            return "plain", float.__float__(x) if isinstance(x, float) else bytes(memoryview(x))
        return "node", descriptor.encode(self._node(x))

    def _node(self, x: Any) -> list[Any]:
        if isinstance(x, int):
            return tree_index.integer_node(x)
        if isinstance(x, complex):
            return ["complex", x.real, x.imag]
        if table.accepts(x):
            if id(x) not in self._tables:
                payload = table.encode(x, self._context, self._progress, "tree")
                self._tables[id(x)] = len(self._tables), x, payload
            return ["table", self._tables[id(x)][0]]
        raise UnsupportedType(
            f"{type(x).__name__} is no tensor, table, dict, list, tuple or plain value, and "
            "nothing is pickled; convert it to those"
        )

    def _tensor(self, x: Any) -> tuple[Any, ...]:
        uuid, framework, is_scalar = None, known.of_tensor(x), isinstance(x, np.generic)
        try:
            array, name = framework.as_array(x, self._admit)
        except OnDevice as found:
            array, name, uuid = self._download(found.tensor)
        name, fields = (name, None) if name else numpy_types.describe(array.dtype)
        origin = SCALAR if is_scalar else known.origin_of(framework)
        return "tensor", array, descriptor.encode(TensorType(name, fields, origin, uuid)), is_scalar

    def check(self, size_bytes: int) -> None:
        """Called now and then in a long walk, which also lets signal handlers and threads run."""
        self._context.policy.check_size(size_bytes, False)

    def table_sizes(self) -> list[int]:
        return [payload.layout.size_bytes for _, _, payload in self._tables.values()]

    def place_tables(self, offsets: list[int]) -> bytes:
        """Gives their entries in the index."""
        payloads = [payload for _, _, payload in self._tables.values()]
        self.placed_tables = list(zip(offsets, payloads, strict=True))
        return descriptor.encode(
            [
                Table(offset, p.layout.size_bytes, p.layout.form, p.layout.framework)
                for offset, p in self.placed_tables
            ]
        )

    def admit(self, layout: Layout) -> None:
        if self._download.done and not self._context.fallback_reason("tree"):
            self._context.fall_back_for_export(layout, self._progress, "tree")

    def stage_tables(self, blocks: Sequence[Region]) -> None:
        buffers = Buffers(blocks)
        for offset, payload in self.placed_tables:
            payload.stage(list(buffers.slices(offset, payload.layout.size_bytes)))


def add_path(error: BridgeError, keys: list[Any]) -> None:
    path = "".join(f"[{repr(key)[:60]}]" for key in keys)
    error.args = (f"value{path[:300]}: {error}",)


def write_pieces(
    pieces: Pieces, arrays: list[Any], others: Others | None, sizes: list[int], index: bytes
) -> None:
    """The flat bytes. `arrays` has each run of the arrays' bytes, after its offset."""
    parts = arrays + (others.placed_tables if others else [])
    for offset, part in sorted(parts, key=lambda placed: placed[0]):
        pieces.pad_to(offset)
        pieces.add(part) if isinstance(part, Strided) else part.write_to(pieces)
    pieces.pad_to(sum(sizes))
    pieces.write(index)


def _encode_type(dtype: np.dtype[Any], is_scalar: bool) -> bytes:
    return descriptor.encode(
        TensorType(*numpy_types.describe(dtype), SCALAR if is_scalar else None)
    )


def _describe(leaves: int, size_bytes: int) -> Description:
    return descriptor.describe(Layout("tree", None, (leaves,), size_bytes))


encode = TreeEncoder(_encode_type, _describe, Others).encode
