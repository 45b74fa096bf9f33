"""`put`'s way out of a GPU, and `get`'s way into each framework."""

from typing import Any

from bridge._native import Region
from bridge.client.connection import Connection
from bridge.client.imports import arrow
from bridge.client.view import OwnView, View
from bridge.descriptor import Details, Layout, extent
from bridge.errors import BadRequest, BridgeError
from bridge.formats import frameworks, numpy_types, tree_index
from bridge.formats.sources import Array, array_over
from bridge.formats.tree_index import SCALAR, Index, TensorType
from bridge.trace import Trace

# What reading a tree that a peer has made up may raise
_MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)
_FROM_NUMPY = {"float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"}


class Downloads:
    """Copies a tree's GPU tensors to the host, and tied ones only once."""

    def __init__(self, connection: Connection, trace: Trace) -> None:
        self._connection, self._trace = connection, trace
        self.done: dict[object, tuple[Array, object]] = {}

    def __call__(self, x: Any) -> tuple[Array, str, str]:
        from bridge.client.device.source import DeviceSource

        connection = self._connection
        connection.policy.check_fallback("tree")
        source = DeviceSource(x, None, None, None, False, self._trace, connection.copy_timeout_s)
        layout, key, owner = source.layout, source.identity, source.owner
        if key not in self.done:
            connection.policy.check_size(layout.size_bytes, exact=False)
            strides = source.stage(region := Region.allocate(layout.size_bytes), False)
            dtype = numpy_types.resolve(layout.dtype)
            self.done[key] = array_over(layout.shape, dtype, region, 0, strides), owner
        return self.done[key][0], layout.dtype or "", source.gpu.uuid


class Getter:
    """One call of `get`, as the `Convert` of its import."""

    def __init__(self, connection: Connection, framework: object) -> None:
        self._connection = connection
        self._for_tensors, self._for_tables = frameworks.parse(framework)
        self._writable: Region | None = None
        self._uploads: dict[object, View | None] = {}

    def __call__(self, data: Any, layout: Layout, details: Details, trace: Trace) -> Any:
        if layout.kind == "dlpack":
            return self._open(data, details.framework)
        if layout.kind == "arrow":
            return frameworks.table_in(data, details.framework, self._for_tables)
        try:
            index = tree_index.unpack(data)
            arrays = _arrays(data, index)
        except BridgeError:
            raise
        except _MALFORMED as error:
            raise _invalid(error) from None
        if self._for_tensors not in (None, "numpy") or any(
            k.framework or k.uuid for k in index.types
        ):
            arrays = [
                self._leaf(data, array, offset, index.types[number], trace)
                for array, offset, number in zip(arrays, index.offsets, index.type_of, strict=True)
            ]
        tables = [self._table(data, layout, table) for table in index.tables]
        try:
            return tree_index.Assembler(arrays, tables).each([index.root])[0]
        except _MALFORMED as error:
            raise _invalid(error) from None

    def _open(self, view: View, origin: str | None) -> Any:
        own = origin if origin in frameworks.FOR_TENSORS else None
        name = self._for_tensors or own or ("numpy" if view.device == "cpu" else "cupy")
        self._load(name)
        return getattr(view, name)()

    def _load(self, name: str) -> Any:
        as_put = "getting this tensor as it was put, rather than with framework='numpy',"
        return frameworks.load(name, f"framework={name!r}" if self._for_tensors else as_put)

    def _private(self, region: Region) -> Region:
        """One mapping for the whole tree, so that what was tied stays tied."""
        if self._writable is None:
            is_shared = region.in_arena and not region.writable
            try:
                self._writable = region.copy_on_write() if is_shared else region
            except OSError:
                self._connection.fall_back("mapping")
                self._writable = Region.allocate(region.size)
                memoryview(self._writable)[:] = memoryview(region)
        return self._writable

    def _table(self, region: Region, layout: Layout, table: tree_index.Table) -> Any:
        if table.offset + table.size_bytes > region.size:
            raise _invalid("a table passes its end")
        own = Layout("arrow", None, layout.shape, table.size_bytes, layout.route, form=table.form)
        data = arrow().read(region.slice(table.offset, table.size_bytes), own, whole=False)
        return frameworks.table_in(data, table.framework, self._for_tables)

    def _leaf(
        self, region: Region, array: Array, start: int, kind: TensorType, trace: Trace
    ) -> Any:
        if kind.framework == SCALAR:
            return array[()]
        name = self._for_tensors or kind.framework or ("cupy" if kind.uuid else "numpy")
        if name == "numpy":
            return array
        strides = None if array.flags.c_contiguous else array.strides
        is_plain = strides is None and array.flags.aligned and kind.dtype in _FROM_NUMPY
        if name == "torch" and is_plain and not kind.uuid and self._private(region).writable:
            private = array_over(array.shape, array.dtype, self._private(region), start)
            return self._load(name).from_numpy(private)  # far quicker than by a capsule
        layout = Layout("dlpack", kind.dtype, array.shape, array.nbytes, strides=strides)
        span = extent(array.shape, array.strides, array.itemsize)[1]

        def view_in(memory: Region) -> View:
            details = Details(fields=kind.fields)
            return OwnView("", memory.slice(start, span), layout, details, self._connection, None)

        view = self._uploads.get(key := (start, layout))
        if view is None and (kind.uuid or name == "cupy"):
            view = self._uploads[key] = self._to_gpu(view_in(region), kind.uuid, trace)
        return self._open(view or view_in(self._private(region)), kind.framework)

    def _to_gpu(self, view: View, uuid: str | None, trace: Trace) -> View | None:
        from bridge.client.device.imports import nearest_gpu
        from bridge.client.device.view import upload

        if (gpu := nearest_gpu(uuid)[0]) is None:
            return None
        self._connection.fall_back("via_host" if uuid else "to_device")
        return upload(view, gpu, trace)


def _arrays(region: Region, index: Index) -> list[Array]:
    """NumPy checks that each lies inside the region."""
    dtypes = [numpy_types.resolve(kind.dtype, kind.fields) for kind in index.types]
    leaves = zip(index.shapes, index.type_of, index.offsets, strict=True)
    arrays = [array_over(shape, dtypes[number], region, at) for shape, number, at in leaves]
    for position, strides in index.strides.items():
        array = arrays[position]
        if index.offsets[position] + extent(array.shape, strides, array.itemsize)[1] > region.size:
            raise ValueError("a tensor passes its end")
        arrays[position] = array_over(
            array.shape, array.dtype, region, index.offsets[position], strides
        )
    return arrays


def _invalid(cause: object) -> BadRequest:
    return BadRequest(f"the handle does not hold a valid tree: {cause}")
