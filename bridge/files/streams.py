"""What the formats share: a payload that is written as it is read, and counting the progress."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from bridge._native import Region, Strided
from bridge.descriptor import Layout, row_major, tensor_bytes
from bridge.errors import BadRequest, UnsupportedType
from bridge.formats import numpy_types, tree_index
from bridge.formats.numpy_types import Fields
from bridge.formats.pieces import Pieces
from bridge.formats.sources import Array
from bridge.formats.tree_index import ALIGNMENT, Index, TensorType
from bridge.sizes import round_up

Advance = Callable[[float], None]  # is told each share of the work, of 1 in all, as it is done
Write = Callable[[Any], object]

CHUNK_BYTES = 4 << 20


@dataclass
class Contents:
    """A payload whose `pour(write)` gives its packed bytes, in order. Copies tensor data."""

    layout: Layout
    pour: Callable[[Write], None]
    fields: Fields = None
    metadata: dict[str, Any] = field(default_factory=dict)
    strides: tuple[int, ...] | None = None  # if those bytes are not row-major

    def in_place(self) -> None:
        return None

    def stage(self, block: Region, cold: bool) -> tuple[int, ...] | None:
        target, filled = memoryview(block), 0

        def write(data: Any) -> None:
            nonlocal filled
            chunk = np.frombuffer(data, np.uint8).data
            if cold and len(chunk) >= CHUNK_BYTES:
                block.slice(filled, len(chunk)).populate()
            target[filled : (filled := filled + len(chunk))] = chunk

        self.pour(write)
        if filled != self.layout.size_bytes:
            raise ValueError("it changed while it was read")
        return self.strides

    def write_to(self, pieces: Pieces) -> None:
        if self.strides is None:
            return self.pour(pieces.write)
        self.stage(whole := Region.allocate(self.layout.size_bytes), False)
        dtype = numpy_types.resolve(self.layout.dtype, self.fields)
        return pieces.add(Strided.of_region(whole, self.layout.shape, self.strides, dtype.itemsize))


class Stored(NamedTuple):
    """A tensor in a file. `open` gives a reader that is at its first byte."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    open: Callable[[], IO[bytes]]

    @property
    def size_bytes(self) -> int:
        return tensor_bytes(self.shape, self.dtype.itemsize)

    @property
    def strides(self) -> tuple[int, ...] | None:
        return row_major(self.shape[::-1], self.dtype.itemsize)[::-1] if self.is_fortran else None

    def pour(self, write: Write, advance: Advance, total_bytes: int) -> None:
        reader, left = self.open(), self.size_bytes
        while left:
            if not (chunk := reader.read(min(left, CHUNK_BYTES))):
                raise ValueError(f"it ends {left} bytes early")
            write(chunk)
            advance(len(chunk) / total_bytes)
            left -= len(chunk)


def one_tensor(tensor: Stored, advance: Advance) -> Contents:
    (name, fields), size_bytes = numpy_types.describe(tensor.dtype), tensor.size_bytes
    layout = Layout("dlpack", name, tensor.shape, size_bytes)
    return Contents(
        layout, lambda write: tensor.pour(write, advance, size_bytes), fields, {}, tensor.strides
    )


def dict_of(
    tensors: Mapping[str, Stored], advance: Advance, others: Mapping[str, Any] | None = None
) -> Contents:
    """`others` has further entries, as nodes of a tree."""
    nodes = {key: position for position, key in enumerate(tensors)} | dict(others or {})
    index, end = Index(["dict", list(nodes), list(nodes.values())]), 0
    numbers: dict[TensorType, int] = {}
    for position, tensor in enumerate(tensors.values()):
        name, fields = numpy_types.describe(tensor.dtype)
        kind = TensorType(numpy_types.bits_of(tensor.dtype) or name, fields)
        index.type_of.append(numbers.setdefault(kind, len(numbers)))
        index.shapes.append(tensor.shape)
        index.offsets.append(end)
        if tensor.strides:
            index.strides[position] = tensor.strides
        end += round_up(tensor.size_bytes, ALIGNMENT)
    index.types = list(numbers)
    encoded = tree_index.pack(index)

    def pour(write: Write) -> None:
        for tensor in tensors.values():
            tensor.pour(write, advance, end)
            write(bytes(-tensor.size_bytes % ALIGNMENT))
        write(encoded)

    return Contents(Layout("tree", None, (len(tensors),), end + len(encoded)), pour)


def flat_tensors(value: Any, suffix: str) -> dict[str, Array]:
    """A tree's tensors by their dotted paths."""
    found: dict[str, Array] = {}

    def visit(node: Any, path: tuple[object, ...]) -> None:
        key = ".".join(map(str, path)) if path else "arr_0"
        if isinstance(node, Mapping | list | tuple):
            for part, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                visit(child, (*path, part))
        elif not isinstance(node, np.ndarray | np.generic | int | float):
            what = f"{key!r} is" if path else "this handle holds"
            raise UnsupportedType(
                f"a {suffix} file holds tensors, but {what} a {type(node).__name__}"
            )
        elif key in found:
            raise BadRequest(f"two of this handle's tensors would both be called {key!r}")
        else:
            found[key] = np.asarray(node)

    visit(value, ())
    return found


class CountingWriter(io.RawIOBase):
    """Writes in chunks, and takes `expected_bytes` for the whole of the work."""

    def __init__(self, file: IO[bytes], expected_bytes: int, advance: Advance) -> None:
        self.written = 0
        self._file, self._share, self._advance = file, 1 / max(expected_bytes, 1), advance

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.written

    def write(self, data: Any) -> int:
        whole = np.frombuffer(data, np.uint8)
        for start in range(0, len(whole), CHUNK_BYTES):
            self._advance(self._file.write(whole[start : start + CHUNK_BYTES].data) * self._share)
        self.written += len(whole)
        return len(whole)
