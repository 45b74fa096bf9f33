"""What the formats share: a payload that is written as it is read, and counting the progress."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from bridge._native import Region, Strided, place_leaves
from bridge.codecs import tree_index
from bridge.codecs.tree_index import Index, TensorType
from bridge.errors import BadRequest, BridgeError, CapacityExceeded, UnsupportedType
from bridge.tensors import numpy_types
from bridge.tensors.numpy_types import Fields
from bridge.tensors.payload import BasePayload
from bridge.tensors.pieces import Pieces
from bridge.tensors.sources import Array
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Layout, row_major, tensor_bytes

OnProgress = Callable[[float], None]  # is told each share of the work, of 1 in all, as it is done
Write = Callable[[Any], object]

CHUNK_BYTES = 4 << 20


class Origin(NamedTuple):
    """What a file may keep of a handle beside its data."""

    metadata: dict[str, Any]
    framework: str | None


@dataclass
class Contents(BasePayload):
    """A payload whose `copy_to(write)` gives its packed bytes, in order. Copies tensor data."""

    layout: Layout
    copy_to: Callable[[Write], None]
    fields: Fields = None
    metadata: dict[str, Any] = field(default_factory=dict)
    strides: tuple[int, ...] | None = None  # if those bytes are not row-major

    buffer_sizes: list[int] | None = None

    @property
    def sizes(self) -> list[int]:
        return self.buffer_sizes or super().sizes

    def stage(self, blocks: Sequence[Region]) -> None:
        buffers, filled = Buffers(blocks), 0

        def write(data: Any) -> None:
            nonlocal filled
            chunk = np.frombuffer(data, np.uint8).data
            if filled + len(chunk) > buffers.size_bytes:
                raise ValueError("it changed while it was read")
            for part in buffers.slices(filled, len(chunk)):
                if part.is_cold and part.size >= CHUNK_BYTES:
                    part.populate()
            buffers.write(filled, chunk)
            filled += len(chunk)

        self.copy_to(write)
        if filled != buffers.size_bytes:
            raise ValueError("it changed while it was read")

    def write_to(self, pieces: Pieces) -> None:
        if self.strides is None:
            return self.copy_to(pieces.write)
        self.stage([whole := Region.allocate(self.layout.size_bytes)])
        dtype = numpy_types.resolve(self.layout.dtype, self.fields)
        return pieces.add(Strided.of_region(whole, self.layout.shape, self.strides, dtype.itemsize))


class FileTensor(NamedTuple):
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

    def copy_to(self, write: Write, on_progress: OnProgress, total_bytes: int) -> None:
        reader, left = self.open(), self.size_bytes
        while left:
            if not (chunk := reader.read(min(left, CHUNK_BYTES))):
                raise ValueError(f"it ends {left} bytes early")
            write(chunk)
            on_progress(len(chunk) / total_bytes)
            left -= len(chunk)


def one_tensor(tensor: FileTensor, on_progress: OnProgress) -> Contents:
    (name, fields), size_bytes = numpy_types.describe(tensor.dtype), tensor.size_bytes
    layout = Layout("dlpack", name, tensor.shape, size_bytes)
    return Contents(
        layout,
        lambda write: tensor.copy_to(write, on_progress, size_bytes),
        fields,
        {},
        tensor.strides,
    )


def dict_of(
    tensors: Mapping[str, FileTensor],
    on_progress: OnProgress,
    others: Mapping[str, Any] | None = None,
) -> Contents:
    """`others` has further entries, as nodes of a tree."""
    nodes = {key: position for position, key in enumerate(tensors)} | dict(others or {})
    placement = place_leaves([tensor.size_bytes for tensor in tensors.values()])
    offsets, sizes = placement.offsets, placement.buffer_sizes
    root = tree_index.root_of(["dict", list(nodes), list(nodes.values())])
    index, end = Index(root, offsets=offsets), sum(sizes)
    numbers: dict[TensorType, int] = {}
    for position, tensor in enumerate(tensors.values()):
        name, fields = numpy_types.describe(tensor.dtype)
        kind = TensorType(numpy_types.bits_of(tensor.dtype) or name, fields)
        index.type_of.append(numbers.setdefault(kind, len(numbers)))
        index.shapes.append(tensor.shape)
        if tensor.strides:
            index.strides[position] = tensor.strides
    index.types = list(numbers)
    encoded = tree_index.pack(index)

    def copy_to(write: Write) -> None:
        written = 0
        for offset, tensor in sorted(
            zip(offsets, tensors.values(), strict=True), key=lambda pair: pair[0]
        ):
            if tensor.size_bytes:
                write(bytes(offset - written))
                tensor.copy_to(write, on_progress, end)
                written = offset + tensor.size_bytes
        write(bytes(end - written) + encoded)

    sizes[-1] += len(encoded)
    return Contents(Layout("tree", None, (len(tensors),), sum(sizes)), copy_to, buffer_sizes=sizes)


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

    def __init__(self, file: IO[bytes], expected_bytes: int, on_progress: OnProgress) -> None:
        self.written = 0
        self._file, self._share, self._advance = file, 1 / max(expected_bytes, 1), on_progress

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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except BridgeError:
        raise
    except MemoryError:
        raise CapacityExceeded(f"{path}: this process ran out of memory as it read it") from None
    except NotImplementedError as error:
        raise UnsupportedType(f"{path}: Bridge cannot read this kind of file: {error}") from None
    except io.UnsupportedOperation:
        raise BadRequest(f"{path}: cannot read it: expected a regular file") from None
    except Exception as error:  # each library has many of its own for a damaged file
        if isinstance(error, OSError) and error.strerror:
            raise BadRequest(f"{path}: cannot read it: {error.strerror}") from None
        cause = str(error)[:300] or type(error).__name__
        what = (
            "a file in it is damaged, or unlike the others"
            if path.is_dir()
            else f"it is damaged, or no {path.suffix} file"
        )
        raise BadRequest(f"{path}: {what}: {cause}") from None
