"""A tensor as Arrow data: one column, with a row for each index of its first axis.

The schema's metadata has its shape and dtype. Everything here may copy a batch of tensor data.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from bridge.errors import BadRequest
from bridge.integrations._flight.tables import BATCH_BYTES
from bridge.tensors import numpy_types
from bridge.tensors.sources import Array
from bridge.wire import dtypes
from bridge.wire.descriptor import tensor_bytes
from bridge.wire.dtypes import Field

_SHAPE, _DTYPE, _FIELDS = b"bridge.shape", b"bridge.dtype", b"bridge.fields"
_MOST_ROW_BYTES = 64 << 20  # beyond which the rows run over further axes too
_ARROW_NAMES = ["bool", "float16", "float32", "float64"]
_ARROW_NAMES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ARROW_TYPES = {name: pa.from_numpy_dtype(np.dtype(name)) for name in _ARROW_NAMES}


class TensorForm(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    fields: tuple[Field, ...] | None = None

    @property
    def size_bytes(self) -> int:
        return tensor_bytes(self.shape, dtypes.item_bytes(self.dtype))

    @property
    def element_type(self) -> Any:
        """A dtype that Arrow lacks goes as its bytes."""
        return _ARROW_TYPES.get(self.dtype) or pa.binary(dtypes.item_bytes(self.dtype))

    @property
    def row_shape(self) -> tuple[int, ...]:
        shape, item_bytes = self.shape[1:] if self.size_bytes else (), dtypes.item_bytes(self.dtype)
        while shape and tensor_bytes(shape, item_bytes) > _MOST_ROW_BYTES:
            shape = shape[1:]
        return shape

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // math.prod(self.row_shape) if self.size_bytes else 0

    @property
    def schema(self) -> Any:
        kind, encode = self.element_type, msgspec.json.encode
        metadata = {_SHAPE: encode(self.shape), _DTYPE: self.dtype.encode()}
        metadata |= {_FIELDS: encode(self.fields)} if self.fields is not None else {}
        kind = pa.fixed_shape_tensor(kind, self.row_shape) if self.row_shape else kind
        return pa.schema([("values", kind)], metadata)


def readers(array: Array, form: TensorForm) -> Iterator[Any]:
    yield pa.RecordBatchReader.from_batches(form.schema, _batches(array, form))


def _batches(array: Array, form: TensorForm) -> Iterator[Any]:
    schema, per_row = form.schema, math.prod(form.row_shape)
    step = per_row * max(BATCH_BYTES // (per_row * array.itemsize or 1), 1)
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, form.rows * per_row, step):
        part = np.ascontiguousarray(flat[start : start + step])
        if form.dtype == "bool":
            column = pa.array(part)
        else:
            buffers = [None, pa.py_buffer(part.view(np.uint8))]
            column = pa.Array.from_buffers(form.element_type, len(part), buffers)
        if form.row_shape:
            lists = pa.FixedSizeListArray.from_arrays(column, per_row)
            column = pa.ExtensionArray.from_storage(schema.types[0], lists)
        yield pa.RecordBatch.from_arrays([column], schema=schema)


def form_of(schema: Any) -> TensorForm | None:
    """That of an upload. None if it is a table."""
    metadata = schema.metadata or {}
    if _SHAPE not in metadata:
        return None
    if len(schema) != 1:
        raise BadRequest(f"a tensor has one column, and this has bridge.shape and {len(schema)}")
    kind = schema.types[0]
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation not in (None, [*range(len(kind.shape))]):
            raise BadRequest("a tensor's elements must be in row-major order, with no permutation")
        kind = kind.storage_type
    while pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    own = next((name for name, known in _ARROW_TYPES.items() if known == kind), str(kind))
    try:
        form = TensorForm(
            msgspec.json.decode(metadata[_SHAPE], type=tuple[int, ...]),
            metadata[_DTYPE].decode() if _DTYPE in metadata else own,
            msgspec.json.decode(metadata.get(_FIELDS, b"null"), type=tuple[Field, ...] | None),
        )
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the tensor's metadata is not valid: {error}") from None
    if form.element_type != kind:
        raise BadRequest(
            f"a tensor of {form.dtype} has elements of {form.element_type}, not {kind}"
        )
    if form.fields is not None:
        dtypes.check_fields(form.dtype, form.fields)
        numpy_types.resolve(form.dtype, form.fields)
    return form


def data_of(batches: Iterable[Any], form: TensorForm) -> Iterator[Any]:
    """The tensor's packed bytes, in parts. Raises unless they add up to its shape."""
    left, item_bytes = form.size_bytes, dtypes.item_bytes(form.dtype)
    for batch in batches:
        column = batch.column(0)
        column = column.storage if isinstance(column, pa.ExtensionArray) else column
        while not column.null_count and pa.types.is_fixed_size_list(column.type):
            column = column.flatten()
        if column.null_count:
            raise BadRequest("a tensor cannot have nulls")
        if (left := left - len(column) * item_bytes) < 0:
            raise BadRequest(f"the upload has more elements than its shape, {form.shape}")
        if form.dtype == "bool":
            yield column.to_numpy(zero_copy_only=False)
        elif len(column):
            yield column.buffers()[1].slice(column.offset * item_bytes, len(column) * item_bytes)
    if left:
        raise BadRequest(f"the upload ended {left // item_bytes} elements short of {form.shape}")
