"""FAISS's indexes. A reader searches their vectors, codes and graphs in place."""

from collections.abc import Callable
from typing import Any

import faiss

from bridge._native import Region
from bridge.codecs.converters import faiss_guard, faiss_parts, indexes
from bridge.codecs.converters.chunks import bytes_in
from bridge.codecs.copies.libraries import SERVE_IT
from bridge.codecs.interface import Annotated, Chunk, Reading, Writing, require
from bridge.common.display import type_name
from bridge.errors import MissingFramework, UnsupportedType
from bridge.wire.limits import TREE_ALIGNMENT

_REMEDY = (
    "FAISS cannot share that, so do without what it is for (use_precomputed_table = -1, "
    f"no IDMap2, direct map or FastScan), or {SERVE_IT}"
)


def split(x: Any, writing: Writing) -> Annotated | None:
    if not indexes.is_index(x):
        return None
    _require_views()
    indexes.check_writer(x, writing)
    size_bytes, start = _measure(x)
    memory = writing.allocate(start + size_bytes)
    _write_into(x, memory, start)
    writing.count_rebuilt(max(size_bytes - faiss_parts.viewed_bytes(x), 0))
    is_binary = isinstance(x, faiss.IndexBinary)
    detail = start, is_binary, faiss_parts.reading_flags(x), faiss_parts.settings_of(x)
    return Annotated("faiss.index", Chunk(memory.as_read_only()), detail)


def _require_views() -> None:
    if not hasattr(faiss, "ZeroCopyIOReader"):
        raise MissingFramework(
            f"sharing an index needs FAISS 1.11, and this is {faiss.__version__}"
        )


def _write(index: Any, write: Callable[[bytes], int]) -> None:
    """FAISS gives each of its arrays in pieces of a MiB."""
    try:
        faiss_parts.write(index, faiss.PyCallbackIOWriter(write))
    except RuntimeError as error:
        cause = str(error).rpartition(": ")[2]
        raise UnsupportedType(f"FAISS cannot save this {type_name(type(index))}: {cause}") from None


def _measure(index: Any) -> tuple[int, int]:
    """The size of its file, and how many bytes before that will align its vectors."""
    size_bytes = longest = longest_at = 0

    def count(piece: bytes) -> int:
        nonlocal size_bytes, longest, longest_at
        if len(piece) >= longest:
            longest = len(piece)
            longest_at = size_bytes
        size_bytes += len(piece)
        return len(piece)

    _write(index, count)
    return size_bytes, -longest_at % TREE_ALIGNMENT


def _write_into(index: Any, memory: Region, start: int) -> None:
    """Copies the index."""
    if memory.is_cold:
        memory.populate()
    target = memoryview(memory)
    target[:start] = bytes(start)
    end = start

    def copy(piece: bytes) -> int:
        nonlocal end
        if end + len(piece) <= len(target):
            target[end : end + len(piece)] = piece
        end += len(piece)
        return len(piece)

    _write(index, copy)
    if end != len(target):
        raise UnsupportedType("the index changed while it was read")


def _index(data: Any, detail: Any, reading: Reading) -> Any:
    _require_views()
    start, is_binary, flags, settings = detail
    memory = indexes.memory_of(data, reading)
    file = bytes_in(memory)[start:]
    require(file.size, "an index is empty")
    reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(file), file.size)
    flags |= faiss.IO_FLAG_PQ_SKIP_SDC_TABLE  # which only adding to a graph needs
    index = faiss_parts.read(reader, is_binary, flags, settings)
    faiss_guard.guard(index, memory)

    shared_bytes = min(faiss_parts.viewed_bytes(index), file.size)
    stored_bytes = file.size - shared_bytes
    own_bytes = stored_bytes + faiss_parts.computed_bytes(index)
    reading.count_copy(stored_bytes, indexes.tables_part(index, own_bytes, shared_bytes, _REMEDY))
    return index


REBUILDERS = {"faiss.index": _index}
