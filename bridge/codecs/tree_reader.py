"""Makes a tree's value again. Each leaf keeps alive only the buffer that it is in."""

from bisect import bisect_right
from typing import Any

from bridge._native import Region
from bridge.codecs import table, tensor, tree_index
from bridge.codecs.stored import Stored
from bridge.codecs.tree_index import SCALAR, Index, TensorType
from bridge.errors import BadRequest, BridgeError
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
    return _TreeReader(stored, choice).read()


class _TreeReader:
    def __init__(self, stored: Stored, choice: Choice) -> None:
        self._stored, self._choice, self._context = stored, choice, stored.context
        # Empty leaves go in one more buffer, so that keeping one pins nothing.
        nothing, is_own = Region.allocate(0), stored.buffers[0].writable
        self._buffers = Buffers([*stored.buffers, nothing if is_own else nothing.as_read_only()])
        self._private: dict[int, Region] = {}  # by the buffer's number
        self._uploads: dict[object, Tensor | None] = {}

    def read(self) -> Any:
        try:
            index, end = tree_index.unpack(self._stored.buffers[-1]), self._buffers.size_bytes
            placed = zip(index.offsets, index.shapes, strict=True)
            index.offsets = [end if 0 in shape else offset for offset, shape in placed]
            leaves = self._arrays(index)
        except BridgeError:
            raise
        except _MALFORMED as error:
            raise _invalid(error) from None
        is_numpy = self._choice.tensors in (None, "numpy")
        if not is_numpy or any(kind.framework or kind.uuid for kind in index.types):
            leaves = [
                self._leaf(array, offset, index.types[number])
                for array, offset, number in zip(leaves, index.offsets, index.type_of, strict=True)
            ]
        tables = [self._table(entry) for entry in index.tables]
        try:
            return tree_index.Assembler(leaves, tables).each([index.root])[0]
        except _MALFORMED as error:
            raise _invalid(error) from None

    def _arrays(self, index: Index) -> list[Array]:
        """NumPy checks that each lies inside its buffer."""
        dtypes = [numpy_types.resolve(kind.dtype, kind.fields) for kind in index.types]
        regions, starts = self._buffers.regions, self._buffers.starts
        numbers = [bisect_right(starts, offset) - 1 for offset in index.offsets]
        leaves = zip(index.shapes, index.type_of, numbers, index.offsets, strict=True)
        arrays = [
            array_over(shape, dtypes[kind], regions[number], offset - starts[number])
            for shape, kind, number, offset in leaves
        ]
        for position, strides in index.strides.items():
            array, (number, at) = arrays[position], self._buffers.locate(index.offsets[position])
            if at + extent(array.shape, strides, array.itemsize)[1] > regions[number].size:
                raise ValueError("a tensor passes its end")
            arrays[position] = array_over(array.shape, array.dtype, regions[number], at, strides)
        return arrays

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
            raise _invalid("a table passes its end")
        own = Layout("arrow", None, whole.shape, entry.size_bytes, whole.route, form=entry.form)
        data = table.arrow().read(region.slice(at, entry.size_bytes), own, whole=False)
        return table.in_framework(data, entry.framework, self._choice.tables)

    def _leaf(self, array: Array, offset: int, kind: TensorType) -> Any:
        if kind.framework == SCALAR:
            return array[()]
        framework = tensor.framework_for(self._choice, kind.framework, bool(kind.uuid))
        if framework is known.NUMPY:
            return array
        number, at = self._buffers.locate(offset)
        can_adopt = not kind.uuid and framework.can_adopt(array, kind.dtype)
        if can_adopt and (private := self._writable(number)).writable:
            module = tensor.load_chosen(framework, self._choice)
            return framework.adopt(module, array_over(array.shape, array.dtype, private, at))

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


def _invalid(cause: object) -> BadRequest:
    return BadRequest(f"the handle does not hold a valid tree: {cause}")
