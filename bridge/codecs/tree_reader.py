"""Makes a tree's value again. Each leaf keeps alive only the buffer that it is in.

The native `TreeDecoder` makes the containers and NumPy's arrays, by a plan that it gets from here.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from bridge._native import (
    LEAST_WEIGHED_BYTES,
    Progress,
    Region,
    TreeDecoder,
    TreePlan,
    index_bytes,
    plan_tree,
)
from bridge.codecs import table, tensor, tree_index
from bridge.codecs.converters import chunks, lookup
from bridge.codecs.copies.account import Account
from bridge.codecs.copies.footprint import CopiedPart
from bridge.codecs.interface import CHUNK, PART
from bridge.codecs.stored import Stored
from bridge.codecs.tree_index import SCALAR, Index, TensorType, invalid
from bridge.errors import BridgeError, UnsupportedType
from bridge.frameworks import known
from bridge.frameworks.known import Choice
from bridge.gpu import api as gpu_api
from bridge.tensors import numpy_types
from bridge.tensors.context import Context
from bridge.tensors.host import HostTensor
from bridge.tensors.sources import Array, array_over
from bridge.tensors.tensor import Tensor
from bridge.wire import dtypes
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Details, Layout, encode, extent

# What reading a tree that a peer has made up may raise
_MALFORMED = (
    msgspec.DecodeError,  # a ValueError only from msgspec 0.21
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
)
_AS_PUT = Choice()


@dataclass(slots=True)
class Reading:
    """How one handle is being read. It holds none of the handle's memory."""

    context: Context
    progress: Progress
    choice: Choice
    is_unchecked: bool
    is_trusted: bool
    account: Account | None = None

    @classmethod
    def of(cls, stored: Stored, choice: Choice, account: Account) -> "Reading":
        flags = stored.layout.is_unchecked, stored.layout.trusted
        return cls(stored.context, stored.progress, choice, *flags, account)

    def inner(self, choice: Choice, is_unchecked: bool, is_trusted: bool) -> "Reading":
        flags = is_unchecked or self.is_unchecked, is_trusted and self.is_trusted
        return Reading(self.context, self.progress, choice, *flags, self.account)

    def for_records(self, is_unchecked: bool, is_trusted: bool) -> "Reading":
        reading = self.inner(self.choice, is_unchecked, is_trusted)
        reading.account = None
        return reading

    def convert(self, what: str, advice: str) -> None:
        if not (self.account and self.account.is_inquiry):
            self.context.policy.check_conversion(what, advice)

    def count_copy(self, stored_bytes: int, unseen: CopiedPart | None = None) -> None:
        if self.account:
            self.account.spend(stored_bytes)
            if unseen:
                self.account.add(unseen)

    def tree_decoder(self) -> TreeDecoder:
        return decoder_for(self.choice)

    def unpack(self, region: Region) -> Any:
        return self.decode([region])

    def decode(
        self,
        buffers: Sequence[Region],
        is_mutable: bool = False,
        on_gpus: Sequence[gpu_api.DeviceTensor] = (),
    ) -> Any:
        def finish(index: Index, arrays: list[Any]) -> tuple[list[Any], list[Any], Any]:
            if not (arrays or index.tables):
                return arrays, arrays, self._rebuild
            leaves = _Leaves(self, buffers, is_mutable, on_gpus)
            return *leaves.convert(index, arrays), self._rebuild

        self.count_copy(index_bytes(buffers))
        start = sum(buffer.memory.size for buffer in on_gpus) if on_gpus else 0
        return decoder_for(self.choice).decode(buffers, finish, start)

    def _rebuild(self, name: str, plain: Any, detail: Any) -> Any:
        if self.choice.is_plain:
            if name in ("pickle", "bridge.records", "bridge.record_map"):
                raise UnsupportedType("only Python's get can open a pickle, Records or a RecordMap")
            return plain
        try:
            return lookup.rebuilder(name)(plain, detail, self)
        except (BridgeError, MemoryError):
            raise
        except Exception as error:  # each library has its own for parts that do not fit
            raise invalid(f"{name[:80]!r} cannot be made from its parts: {error!r:.300}") from None


def decode(stored: Stored, reading: Reading) -> Any:
    value = reading.decode(stored.buffers, stored.layout.mutable, stored.on_gpus)
    chunks.record_handle(value, stored.ref_id)
    return value


@cache
def decoder_for(choice: Choice) -> TreeDecoder:
    return TreeDecoder(partial(_plan, choice))


def _plan(choice: Choice, encoded: bytes) -> tuple[TreePlan, msgspec.Raw]:
    try:
        index = tree_index.unpack(encoded)
        root, annotations = index.root, bytes(index.annotations or b"")
        index.root = msgspec.Raw()  # the plan outlives this tree
        index.annotations = msgspec.Raw() if annotations else msgspec.UNSET
        types = [
            (numpy_types.resolve(t.dtype, t.fields), t.framework == SCALAR) for t in index.types
        ]
        is_plain = not index.tables and all(
            _is_numpy(kind, choice) and not kind.uuid for kind in index.types
        )
        rest = None if is_plain and not annotations else index
        tensors = index.type_of, index.shapes, index.offsets, index.strides
        return plan_tree(types, *tensors, annotations, index.has_repeats, rest), root
    except BridgeError:
        raise
    except _MALFORMED as error:
        raise invalid(error) from None


def _choice_for(origin: str | None, choice: Choice) -> Choice:
    is_part = known.split_origin(origin)[1] in (PART, CHUNK)
    return _AS_PUT if is_part and not choice.is_plain else choice


def _is_numpy(kind: TensorType, choice: Choice) -> bool:
    """Whether the leaf that the plan makes is the value itself."""
    choice, form = _choice_for(kind.framework, choice), known.split_origin(kind.framework)[1]
    framework = tensor.framework_for(choice, kind.framework, bool(kind.uuid))
    return kind.framework == SCALAR or (
        framework is known.NUMPY and bool(choice.tensors or not form)
    )


class _Leaves:
    """Opens one tree's tables, and its tensors other than plain NumPy arrays."""

    def __init__(
        self,
        reading: Reading,
        buffers: Sequence[Region],
        is_mutable: bool,
        on_gpus: Sequence[gpu_api.DeviceTensor],
    ) -> None:
        self._on_gpus = on_gpus
        self._gpu_starts = [0, *accumulate(buffer.memory.size for buffer in on_gpus)]
        self._reading, self._choice, self._is_mutable = reading, reading.choice, is_mutable
        # Empty leaves go in one more buffer, so that keeping one pins nothing.
        nothing, is_own = Region.allocate(0), buffers[0].writable
        self._buffers = Buffers(
            [*buffers, nothing if is_own else nothing.as_read_only()], self._gpu_starts[-1]
        )
        self._private: dict[int, Region] = {}  # by the buffer's number
        self._uploads: dict[object, Tensor | None] = {}
        self._adopted: list[Array] = []  # by other frameworks

    def convert(self, index: Index, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        end, kinds = self._buffers.size_bytes, index.types
        openers = [self._opener(kind) for kind in kinds]
        leaves = [
            opener(array, offset if array.nbytes else end)
            if (opener := openers[n]) and array is not None
            else array
            for array, offset, n in zip(arrays, index.offsets, index.type_of, strict=True)
        ]
        if self._on_gpus:
            leaves = [self._on_gpu(index, n) if x is None else x for n, x in enumerate(leaves)]
        if index.annotations is not msgspec.UNSET:
            self._watch(leaves)
        return leaves, [self._table(entry) for entry in index.tables]

    def _watch(self, leaves: list[Any]) -> None:
        """What an annotation makes of a leaf may be a copy."""
        account = self._reading.account
        if account and (account.is_inquiry or self._buffers.size_bytes >= LEAST_WEIGHED_BYTES):
            account.watch(leaf for leaf in leaves if isinstance(leaf, np.ndarray))
            account.watch(self._adopted)

    def _on_gpu(self, index: Index, number: int) -> Any:
        """Such a leaf is always dense."""
        kind, offset = index.types[index.type_of[number]], index.offsets[number]
        shape, place = index.shapes[number], bisect_right(self._gpu_starts, offset) - 1
        size_bytes, buffer = math.prod(shape) * dtypes.item_bytes(kind.dtype), self._on_gpus[place]
        layout = Layout(
            "dlpack",
            kind.dtype,
            shape,
            size_bytes,
            strides=index.strides.get(number),
            mutable=self._is_mutable,
            framework=kind.framework,
        )
        memory = buffer.memory.slice(offset - self._gpu_starts[place], size_bytes)
        leaf = msgspec.structs.replace(buffer, layout=layout, memory=memory)
        return tensor.decode(leaf, _choice_for(kind.framework, self._choice))

    def _opener(self, kind: TensorType) -> Any:
        if kind.framework == f"numpy.{PART}" and not self._choice.is_plain:
            return self._array_part
        if _is_numpy(kind, self._choice):
            return None
        if kind.framework == f"numpy.{CHUNK}":
            return self._chunk
        return partial(self._tensor, kind, _choice_for(kind.framework, self._choice))

    def _writable(self, number: int) -> Region:
        """One mapping for the whole buffer, so that what was tied stays tied."""
        if number not in self._private:
            self._private[number] = self._reading.context.private(self._buffers.regions[number])
        return self._private[number]

    def _region(self, offset: int, size_bytes: int) -> Region:
        number, at = self._buffers.locate(offset)
        if at + size_bytes > (region := self._buffers.regions[number]).size:
            raise invalid("a leaf passes its end")
        return region.slice(at, size_bytes)

    def _table(self, entry: tree_index.Table) -> Any:
        region = self._region(entry.offset, entry.size_bytes)
        route: Any = "inline" if self._reading.is_unchecked else "staged"
        layout = Layout(
            "arrow", None, (0,), region.size, route, form=entry.form, framework=entry.framework
        )
        choice = _choice_for(entry.framework, self._choice)
        return table.read(
            [region.as_read_only() if self._is_mutable else region],
            layout,
            self._reading.inner(choice, False, True),
        )

    def _chunk(self, array: Array, offset: int) -> Region:
        region = self._region(offset, array.nbytes)
        return region.as_stored() if region.in_arena else region.as_read_only()

    def _array_part(self, array: Array, offset: int) -> Array:
        number, at = self._buffers.locate(offset)
        strides = array.strides if array.size else None
        return array_over(array.shape, array.dtype, self._writable(number), at, strides)

    def _tensor(self, kind: TensorType, choice: Choice, array: Array, offset: int) -> Any:
        framework = tensor.framework_for(choice, kind.framework, bool(kind.uuid))
        if framework is known.NUMPY:
            return tensor.restore(array, kind.framework, choice)
        number, at = self._buffers.locate(offset)
        if not (framework.adopters or kind.uuid):
            tensor.load_chosen(framework, choice)
        is_simple = not kind.uuid and array.flags.c_contiguous and array.flags.aligned
        if is_simple and (adopt := framework.adopters.get(kind.dtype)):
            writable = array_over(array.shape, array.dtype, self._writable(number), at)
            self._adopted.append(writable)
            return tensor.restore(adopt(writable), kind.framework, choice)

        strides = None if array.flags.c_contiguous else array.strides
        layout = Layout(
            "dlpack",
            kind.dtype,
            array.shape,
            array.nbytes,
            strides=strides,
            framework=kind.framework,
        )
        span = extent(array.shape, array.strides, array.itemsize)[1]

        def tensor_in(memory: Region) -> HostTensor:
            details, context = encode(Details(fields=kind.fields)), self._reading.context
            return HostTensor("", layout, details, context, False, memory.slice(at, span), True)

        uploaded = self._uploads.get(key := (offset, layout))
        if uploaded is None and (kind.uuid or framework.needs_gpu):
            leaf = tensor_in(self._buffers.regions[number])
            uploaded = self._uploads[key] = gpu_api.upload_leaf(
                leaf, kind.uuid, self._reading.progress
            )
        return tensor.decode(uploaded or tensor_in(self._writable(number)), choice)
