"""Any value, as a tree of plain containers, plain values, tensors and tables.

The native `TreeEncoder` walks the tree. This file tells it what the less plain values stand for.
"""

from collections import OrderedDict
from collections.abc import Sequence
from enum import Enum
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from bridge._native import Description, Progress, Region, Session, Strided, TreeEncoder, TreePayload
from bridge.codecs import table, tensor, tree_index, tree_reader
from bridge.codecs.converters import class_names, classes, lookup, standard
from bridge.codecs.interface import CHUNK, PART, Annotated, Chunk, Part, Reading
from bridge.codecs.tree_index import SCALAR, Table, TensorType
from bridge.common.display import type_name
from bridge.errors import BadRequest, BridgeError, CapacityExceeded, TooLarge, UnsupportedType
from bridge.frameworks import known
from bridge.frameworks.known import Choice
from bridge.gpu import api as gpu_api
from bridge.ref import Route
from bridge.tensors import numpy_types
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import OnDevice, array_over
from bridge.wire import descriptor
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Layout

REFUSALS = (UnsupportedType, BadRequest)  # of a value that may still be stored in another way

_load = cache(import_module)  # so that only a program that pickles imports cloudpickle
_IMMUTABLE_BASES = (tuple, Enum, np.dtype)
_NO_ARRAY = np.empty(0, np.uint8)
_CHUNK_TYPE = descriptor.encode(TensorType("uint8", framework=f"numpy.{CHUNK}"))


class Others:
    """What one tree has besides plain containers, plain values and NumPy's arrays."""

    splits_classes = True  # whether it takes objects such as dataclasses apart, or refuses them

    def __init__(
        self,
        context: Context,
        progress: Progress,
        shares: bool = False,
        mutable: bool = False,
        is_inner: bool = False,
    ) -> None:
        """An inner tree is part of another's data, and so cannot refer to other blocks."""
        self.context, self.progress, self.shares = context, progress, shares
        self.mutable = mutable
        self._is_inner = is_inner
        self._is_trusted = False
        self._rebuilt_bytes = 0
        self._pickled_type: type | None = None
        self._definitions: dict[Any, bytes | None] = {}
        self._admit = partial(context.admit_copy, "tree")
        self._tables: dict[object, tuple[int, Any, BasePayload, str | None]] = {}
        self.placed_tables: list[tuple[int, BasePayload]] = []  # with their offsets
        self.on_gpus: gpu_api.DeviceLeaves | None = None

    # For the converters

    def pack(self, value: Any, may_pickle: bool = False) -> TreePayload:
        try:
            return _inner_encoder.encode(value, self.context, self.progress)
        except REFUSALS:
            if not (may_pickle and self.context.may_pickle):
                raise
        return _inner_others(self.context, self.progress).encode_pickled(value)

    def allocate(self, size_bytes: int, earlier_bytes: int = 0) -> Region:
        try:
            self._admit(earlier_bytes + size_bytes, exact=False)
            if session := self._session():
                return session.allocate("tree", [size_bytes], False, self.progress)[0]
        except (CapacityExceeded, TooLarge):
            if not self.progress.may_overflow:
                raise
        return Region.allocate(size_bytes)

    def count_rebuilt(self, size_bytes: int) -> None:
        self._rebuilt_bytes += size_bytes

    def definition_of(self, thing: Any) -> bytes | None:
        # Each of a million records must not have one, and a memoized function's callers need none.
        context = self.context
        if not context.may_pickle or self._is_inner or context.is_memoizing:
            return None
        if thing not in self._definitions and context.can_pass_pickles:
            self._definitions[thing] = _definition_of(thing)
            self.vouch()
        return self._definitions.get(thing)

    def vouch(self) -> None:
        self._is_trusted = True

    def reading(self) -> Reading:
        return tree_reader.Reading(self.context, self.progress, Choice(), False, True)

    # For the registry

    def encode(self, value: Any) -> TreePayload:
        return _encoder.encode_with(value, self)

    def encode_pickled(self, value: Any) -> TreePayload:
        self._pickled_type = type(value)
        return self.encode(_load("bridge.codecs.converters.pickler").annotate(value, self))

    # For the native encoder

    def simplify(self, x: Any) -> tuple[Any, ...]:
        """One of these:

        - "annotated", the fields of an `Annotated`, and whether it is to stay one object
        - "node" and its encoded node
        - "tensor", an array, its encoded type, whether it is a scalar, and whether it may be shared
        - "on_gpu", and the same with an empty array in place of the tensor
        - "ordered", its keys, its values, and its `_metadata`, which has PyTorch modules' versions
        """
        kind = type(x)
        if kind is Part:
            return self._part(x.value)
        if kind is Chunk:
            array = array_over(x.region.size, np.uint8, x.region)
            return "tensor", array, _CHUNK_TYPE, False, True
        if kind is OrderedDict and vars(x).keys() <= {"_metadata"}:
            return "ordered", list(x), list(x.values()), getattr(x, "_metadata", None)
        if kind is int or kind is complex:
            node = tree_index.integer_node(x) if kind is int else ["complex", x.real, x.imag]
            return "node", descriptor.encode(node)
        if annotated := x if kind is Annotated else lookup.split(x, self):
            return "annotated", *annotated, _has_identity(x)
        if isinstance(x, np.generic) or tensor.accepts(x):
            return self._tensor(x)
        if table.accepts(x):
            return self._table(x)
        if self.splits_classes and (annotated := classes.split(x, self)):
            return "annotated", *annotated, _has_identity(x)
        raise UnsupportedType(
            f"{kind.__name__} is no tensor, table or other type that Bridge knows: convert it, "
            "register it with bridge.register, or connect with pickle=True"
        )

    def check(self, size_bytes: int) -> None:
        """Called now and then in a long walk, which also lets signal handlers and threads run."""
        self.context.policy.check_size(size_bytes, False)

    def share(self, address: int, size_bytes: int) -> Region | None:
        session = None if self._is_inner else self._session()
        return session.share(address, size_bytes, self.mutable) if session else None

    def place_on_gpus(self) -> tuple[int, int, list[gpu_api.Placed]]:
        """The bytes and the buffers that its tensors on GPUs take, and where each one goes."""
        assert self.on_gpus
        session = self.context.sharing("tree") if self.shares else None
        placed = self.on_gpus.place(session.attachment if session else None, self.mutable)
        return self.on_gpus.size_bytes, self.on_gpus.buffer_count, placed

    @property
    def _gpu_bytes(self) -> int:
        return self.on_gpus.size_bytes if self.on_gpus else 0

    def tables(self) -> list[tuple[int, Region | None]]:
        """Each one's size, and where it is if it is to be shared."""
        found = []
        for _, _, payload, _ in self._tables.values():
            own = payload.in_place() if self.shares else None
            found.append((payload.layout.size_bytes, own and self.share(own.address, own.size)))
        return found

    def place_tables(self, offsets: list[int], are_shared: list[bool]) -> bytes:
        """Gives their entries in the index."""
        entries = []
        for (_, _, payload, origin), offset, is_shared in zip(
            self._tables.values(), offsets, are_shared, strict=True
        ):
            layout = payload.layout
            entries.append(Table(self._gpu_bytes + offset, layout.size_bytes, layout.form, origin))
            if not is_shared:
                self.placed_tables.append((offset, payload))
        return descriptor.encode(entries)

    def describe(
        self, kind: type, leaves: int, size_bytes: int, index_bytes: int, is_shared: bool
    ) -> Description:
        described = _description(
            type_name(self._pickled_type or kind),
            leaves,
            size_bytes,
            index_bytes + self._rebuilt_bytes,
            is_shared,
            self.mutable,
            self._is_trusted and self.context.can_pass_pickles,
        )
        self.context.policy.check_size(size_bytes - self._gpu_bytes)
        if self._is_inner and self._gpu_bytes and not self.context.fallback_reason("tree"):
            self.context.fall_back_for_export(described.layout, self.progress, "tree")
        return described

    def stage_tables(self, blocks: Sequence[Region]) -> None:
        buffers = Buffers(blocks)
        for offset, payload in self.placed_tables:
            payload.stage(list(buffers.slices(offset, payload.layout.size_bytes)))

    def _session(self) -> Session | None:
        return self.context.sharing("tree") if self.context.uses_arena else None

    def _part(self, x: Any) -> tuple[Any, ...]:
        if type(x) is np.ndarray and not numpy_types.is_plain(x.dtype):
            return self.simplify(x)
        return self._table(x, PART) if table.accepts(x) else self._tensor(x, PART)

    def _table(self, x: Any, form: str = "") -> tuple[Any, ...]:
        if (key := (id(x), form)) not in self._tables:
            payload = table.encode(x, self, "tree")
            origin = f"pyarrow.{form}" if form else payload.layout.framework
            self.count_rebuilt(payload.layout.rebuilt_bytes or 0)
            self._tables[key] = len(self._tables), x, payload, origin
        return "node", descriptor.encode(["table", self._tables[key][0]])

    def _tensor(self, x: Any, form: str = "") -> tuple[Any, ...]:
        uuid, framework, is_scalar = None, known.of_tensor(x), isinstance(x, np.generic)
        try:
            array, name = framework.as_array(x, self._admit)
        except OnDevice as found:
            self.on_gpus = self.on_gpus or gpu_api.DeviceLeaves(self.context, self.progress)
            source = self.on_gpus.add(found.tensor)
            array, name, uuid = _NO_ARRAY, source.layout.dtype, source.gpu.uuid
        name, fields = (name, None) if name else numpy_types.describe(array.dtype)
        origin = f"{framework.name}.{form}" if form else known.origin_of(framework, x)
        kind = TensorType(name, fields, SCALAR if is_scalar else origin, uuid)
        return (
            "on_gpu" if uuid else "tensor",
            array,
            descriptor.encode(kind),
            is_scalar,
            self.shares,
        )


def _definition_of(thing: Any) -> bytes | None:
    name = class_names.name_of(thing)
    if not name.startswith("__main__:") and class_names.find(name) is thing:
        return b""
    definition: bytes | None = _load("bridge.codecs.converters.definitions").of(thing)
    return definition


def _has_identity(x: Any) -> bool:
    """Whether a reader could tell it from an equal object, by changing it."""
    kind = type(x)
    return kind not in standard.IMMUTABLE and not issubclass(kind, _IMMUTABLE_BASES)


def add_path(error: BridgeError, keys: list[Any]) -> None:
    path = "".join(f"[{repr(key)[:60]}]" for key in keys)
    error.args = (f"value{path[:300]}: {error}",)


def write_pieces(
    pieces: Pieces, arrays: list[Any], others: Others | None, sizes: list[int], index: bytes
) -> None:
    """The flat bytes. `arrays` has each run of the arrays' bytes, after its offset."""
    if others and others.on_gpus:
        others.on_gpus.write_to(pieces)
    start = pieces.written
    parts = arrays + (others.placed_tables if others else [])
    for offset, part in sorted(parts, key=lambda placed: placed[0]):
        pieces.pad_to(start + offset)
        pieces.add(part) if isinstance(part, Strided) else part.write_to(pieces)
    pieces.pad_to(start + sum(sizes))
    pieces.write(index)


def _encode_type(dtype: np.dtype[Any], is_scalar: bool) -> bytes:
    if not numpy_types.is_plain(dtype):
        return b""
    return descriptor.encode(
        TensorType(*numpy_types.describe(dtype), SCALAR if is_scalar else None)
    )


def _describe_plain(kind: type, leaves: int, size_bytes: int, index_bytes: int) -> Description:
    return _description(type_name(kind), leaves, size_bytes, index_bytes)


@lru_cache(maxsize=4096)
def _description(
    python_type: str,
    leaves: int,
    size_bytes: int,
    rebuilt_bytes: int,
    is_shared: bool = False,
    mutable: bool = False,
    trusted: bool = False,
) -> Description:
    route: Route = "shared" if is_shared else "staged"
    layout = Layout(
        "tree",
        None,
        (leaves,),
        size_bytes,
        route,
        mutable=mutable,
        trusted=trusted,
        python_type=python_type,
        rebuilt_bytes=rebuilt_bytes,
    )
    return descriptor.describe(layout)


_inner_others = partial(Others, is_inner=True)
_inner_encoder = TreeEncoder(_encode_type, _describe_plain, _inner_others)
_encoder = TreeEncoder(_encode_type, _describe_plain, Others)
encode = _encoder.encode
