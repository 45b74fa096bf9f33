"""Arrow data to and from the bytes of a block, which hold one IPC stream."""

import weakref
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from bridge import _native
from bridge._native import Region, Strided
from bridge.codecs import arrow_batches, arrow_checks, arrow_trim
from bridge.codecs.arrow_scattered import ScatteredStream
from bridge.codecs.shared_columns import note_reading
from bridge.codecs.trailer import Stream
from bridge.errors import BadRequest, BridgeError, UnsupportedType
from bridge.tensors.payload import Admit, BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import is_a
from bridge.wire.descriptor import Form, Layout

WRITE = pa.ipc.IpcWriteOptions(allow_64bit=True)  # and no options from the environment
_READ = pa.ipc.IpcReadOptions(use_threads=False)
_COPY_THREADS = 4
_THREADED_COPY_BYTES = 4 << 20

# Imports by id(), so that passing one on costs nothing. Arrow data is immutable.
_imported: dict[int, tuple[Region, Layout, weakref.ref[Any]]] = {}


class ArrowPayload(BasePayload):
    def __init__(self, x: Any, admit: Admit, origin: str | None) -> None:
        self._region: Region | None = None
        if known := _imported.get(id(x)):
            self._region, self.layout = known[0], replace(known[1], framework=origin)
            return
        admit(0)
        try:
            form, self._schema, self._batches = _take(x, admit)
            self.write(counter := pa.MockOutputStream())  # only measures
        except BridgeError:
            raise
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise UnsupportedType(f"{type(x).__name__} gave no Arrow data: {error}") from error
        rows = sum(batch.num_rows for batch in self._batches)
        self.layout = replace(_layout(form, self._schema, rows, counter.size()), framework=origin)

    def require_readable(self) -> None:
        """pyarrow writes some types that it cannot read, such as a dictionary of an extension."""
        if self._region is None and "dictionary<values=extension" in str(self._schema.types):
            raise UnsupportedType(
                "pyarrow could not read back a dictionary of an extension type: cast that column"
            )

    def in_place(self) -> Region | None:
        return self._region

    def stage(self, blocks: Sequence[Region]) -> None:
        (block,) = blocks
        if self._region is not None:
            return _bytes_of(self._region).copy_to(block, 0, block.is_cold)
        if block.is_cold:
            block.populate()
        sink = pa.FixedSizeBufferWriter(pa.py_buffer(block))
        sink.set_memcopy_threads(min(pa.cpu_count(), _COPY_THREADS))
        sink.set_memcopy_threshold(_THREADED_COPY_BYTES)
        self.write(sink)
        return None

    def write_to(self, pieces: Pieces) -> None:
        if self._region is None:
            self.write(pa.PythonFile(pieces, "w"))
        else:
            pieces.add(_bytes_of(self._region))

    def parts(self) -> tuple[list[Any], Any]:
        self.write(pa.PythonFile(stream := Stream(), "w"))
        return stream.buffers[:-2], b"".join(stream.buffers[-2:])  # the marker of its end

    def write(self, sink: Any) -> None:
        with pa.ipc.new_stream(sink, self._schema, options=WRITE) as writer:
            for batch in self._batches:
                writer.write_batch(batch)


def _layout(form: Form, schema: Any, rows: int, size_bytes: int) -> Layout:
    shape = (rows, len(schema)) if form == "table" else (rows,)
    dtype = None if form == "table" else str(schema.types[0])[:128]
    return Layout("arrow", dtype, shape, size_bytes, form=form)


def _bytes_of(region: Region) -> Strided:
    return Strided.of_region(region, (region.size,), (1,), 1)


class _Exported:
    """Offers capsules that were already taken from their producer."""

    def __init__(self, method: str, capsules: object) -> None:
        setattr(self, method, lambda *_, **__: capsules)


def _take(x: Any, admit: Admit) -> tuple[Form, Any, list[Any]]:
    if is_a(x, "pandas", "Series") and not hasattr(type(x), "__arrow_c_stream__"):  # before 3.0
        x = pa.array(x)
        x = x if isinstance(x, pa.ChunkedArray) else pa.chunked_array([x])
    if is_a(x, "polars", "DataFrame") and x.width and x.n_chunks() > 1:  # it would join them first
        admit(arrow_batches.least_bytes_of(pa.table(x.clear()).schema, x.height), exact=False)
    if not isinstance(
        x, pa.Table | pa.RecordBatch | pa.RecordBatchReader | pa.Array | pa.ChunkedArray
    ):
        x = _from_capsules(x)
    if isinstance(x, pa.Array):
        batch = _one_column(arrow_trim.trim(x))
        return "array", batch.schema, [batch]
    if isinstance(x, pa.ChunkedArray):
        schema = pa.schema([("", x.type)])
        chunks = pa.Table.from_arrays([x], schema=schema).to_batches()
        return "chunked_array", schema, arrow_batches.prepare(schema, chunks, False, admit)
    streaming = isinstance(x, pa.RecordBatchReader)
    batches = x if streaming else x.to_batches() if isinstance(x, pa.Table) else [x]
    return "table", x.schema, arrow_batches.prepare(x.schema, batches, streaming, admit)


def _one_column(array: Any) -> Any:
    return pa.RecordBatch.from_arrays([array], names=[""])


def _from_capsules(x: Any) -> Any:
    """The interface sends a table as a struct array, so the two must be told apart."""
    if hasattr(x, "__arrow_c_stream__"):
        capsule = x.__arrow_c_stream__()
        exported = _Exported("__arrow_c_stream__", capsule)
        is_struct, _ = _native.peek_arrow(capsule)
        # By the type alone: on a frame or a relation, a column may have either name.
        is_series = hasattr(type(x), "dtype") and not hasattr(type(x), "columns")
        if is_struct and not is_series:
            return pa.RecordBatchReader.from_stream(exported)
        return pa.chunked_array(exported)
    if hasattr(x, "__arrow_c_array__"):
        capsules = x.__arrow_c_array__()
        exported = _Exported("__arrow_c_array__", capsules)
        is_struct, nullable = _native.peek_arrow(capsules[0])
        return pa.record_batch(exported) if is_struct and not nullable else pa.array(exported)
    advice = "use to_dlpack" if hasattr(x, "__dlpack__") else "convert it with pyarrow.table"
    raise UnsupportedType(f"{type(x).__name__} has no Arrow PyCapsule interface; {advice}")


def read(regions: Sequence[Region], layout: Layout) -> Any:
    """The table or array, over the regions' memory, which it keeps alive."""
    region, *others = regions
    try:
        stream = pa.PythonFile(ScatteredStream(regions), "r") if others else pa.py_buffer(region)
        data = pa.ipc.open_stream(stream, options=_READ).read_all()
        if layout.is_unchecked:
            arrow_checks.check_names(data.schema)
            arrow_checks.check_values(data)
        own = _layout(layout.form, data.schema, data.num_rows, region.size)
        if layout.form != "table":
            data = data.column(0)
        if layout.form == "array":
            data = data.chunk(0)
    except (pa.ArrowException, OSError, IndexError, TypeError, ValueError) as error:
        raise BadRequest(f"the handle does not hold valid Arrow data: {error}") from None
    for buffer in regions:
        note_reading(buffer, buffer)
    if region.in_arena and not others:
        key, forget = id(data), _imported.pop
        _imported[key] = region, own, weakref.ref(data, lambda _: forget(key, None))
    return data
