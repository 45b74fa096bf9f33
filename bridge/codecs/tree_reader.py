"""Makes a tree's value again. Each leaf keeps alive only the buffer that it is in.

The native `TreeDecoder` makes the containers and NumPy's arrays, by a plan that it gets from here.
"""

from functools import cache, partial
from typing import Any

import msgspec

from bridge._native import Region, TreeDecoder, TreePlan, plan_tree
from bridge.codecs import table, tensor, tree_index
from bridge.codecs.stored import Stored
from bridge.codecs.tree_index import SCALAR, Index, TensorType, invalid
from bridge.errors import BridgeError
from bridge.frameworks import known
from bridge.frameworks.known import Choice
from bridge.gpu import api as gpu_api
from bridge.tensors import numpy_types
from bridge.tensors.host import HostTensor
from bridge.tensors.sources import Array, array_over
from bridge.tensors.tensor import Tensor
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Details, Layout, encode, extent

# What reading a tree that a peer has made up may raise
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


def decode(stored: Stored, choice: Choice) -> Any:
    def finish(index: Index, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        return _Converter(stored, choice).convert(index, arrays)

    return decoder_for(choice).decode(stored.buffers, finish)


@cache
def decoder_for(choice: Choice) -> TreeDecoder:
    return TreeDecoder(partial(_plan, choice.tensors))


def _plan(chosen: str | None, encoded: bytes) -> tuple[TreePlan, msgspec.Raw]:
    try:
        index = tree_index.unpack(encoded)
        root, index.root = index.root, msgspec.Raw()  # the plan outlives this tree
        types = [
            (numpy_types.resolve(t.dtype, t.fields), t.framework == SCALAR) for t in index.types
        ]
        is_plain = not index.tables and all(_is_numpy(kind, chosen) for kind in index.types)
        rest = None if is_plain else index
        return plan_tree(
            types, index.type_of, index.shapes, index.offsets, index.strides, rest
        ), root
    except BridgeError:
        raise
    except _MALFORMED as error:
        raise invalid(error) from None


def _is_numpy(kind: TensorType, chosen: str | None) -> bool:
    """Whether the leaf that the plan makes is the value itself."""
    framework = tensor.framework_for(Choice(chosen), kind.framework, bool(kind.uuid))
    return kind.framework == SCALAR or framework is known.NUMPY


class _Converter:
    """Opens one tree's tables, and its tensors in frameworks other than NumPy."""

    def __init__(self, stored: Stored, choice: Choice) -> None:
        self._stored, self._choice, self._context = stored, choice, stored.context
        # Empty leaves go in one more buffer, so that keeping one pins nothing.
        nothing, is_own = Region.allocate(0), stored.buffers[0].writable
        self._buffers = Buffers([*stored.buffers, nothing if is_own else nothing.as_read_only()])
        self._private: dict[int, Region] = {}  # by the buffer's number
        self._uploads: dict[object, Tensor | None] = {}

    def convert(self, index: Index, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        end, kinds = self._buffers.size_bytes, index.types
        is_done = [_is_numpy(kind, self._choice.tensors) for kind in kinds]
        leaves = [
            array if is_done[n] else self._leaf(array, offset if array.nbytes else end, kinds[n])
            for array, offset, n in zip(arrays, index.offsets, index.type_of, strict=True)
        ]
        return leaves, [self._table(entry) for entry in index.tables]

    def _writable(self, number: int) -> Region:
        """One mapping for the whole buffer, so that what was tied stays tied."""
        if number not in self._private:
            region = self._buffers.regions[number]
            is_shared = region.in_arena and not region.writable
            try:
                self._private[number] = region.copy_on_write() if is_shared else region
            except OSError:
                self._context.fall_back("mapping")
                self._private[number] = copy = Region.allocate(region.size)
                memoryview(copy)[:] = memoryview(region)
        return self._private[number]

    def _table(self, entry: tree_index.Table) -> Any:
        (number, at), whole = self._buffers.locate(entry.offset), self._stored.layout
        if at + entry.size_bytes > (region := self._buffers.regions[number]).size:
            raise invalid("a table passes its end")
        own = Layout("arrow", None, whole.shape, entry.size_bytes, whole.route, form=entry.form)
        data = table.arrow().read(region.slice(at, entry.size_bytes), own, whole=False)
        return table.in_framework(data, entry.framework, self._choice.tables)

    def _leaf(self, array: Array, offset: int, kind: TensorType) -> Any:
        framework = tensor.framework_for(self._choice, kind.framework, bool(kind.uuid))
        number, at = self._buffers.locate(offset)
        if not (framework.adopters or kind.uuid):
            tensor.load_chosen(framework, self._choice)
        is_simple = not kind.uuid and array.flags.c_contiguous and array.flags.aligned
        adopt = framework.adopters.get(kind.dtype) if is_simple else None
        if adopt and (private := self._writable(number)).writable:
            return adopt(array_over(array.shape, array.dtype, private, at))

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
            details = encode(Details(fields=kind.fields))
            return HostTensor(
                "", layout, details, self._context, False, memory.slice(at, span), True
            )

        uploaded = self._uploads.get(key := (offset, layout))
        if uploaded is None and (kind.uuid or framework.needs_gpu):
            leaf = tensor_in(self._buffers.regions[number])
            uploaded = self._uploads[key] = gpu_api.upload_leaf(
                leaf, kind.uuid, self._stored.progress
            )
        return tensor.decode(uploaded or tensor_in(self._writable(number)), self._choice)
