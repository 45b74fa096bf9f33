"""What a FAISS index is made of."""

from collections.abc import Iterator
from typing import Any

import faiss

INDEXES = (faiss.Index, faiss.IndexBinary)

_INNER_INDEXES = ("base_index", "index", "index_ivf", "quantizer", "refine_index", "storage")
_STRUCTURES = ("direct_map", "hnsw")
# The large vectors, and the size of their items
_VECTORS = {"codes": 1, "xb": 1, "levels": 4, "neighbors": 4, "offsets": 8, "id_map": 8}

# These change what a search finds, and FAISS leaves them out of its file.
_SETTINGS = (
    "check_relative_distance",
    "implem",
    "max_codes",
    "parallel_mode",
    "per_invlist_search",
    "polysemous_ht",
    "prune_headroom",
    "qbs",
    "query_batch_size",
    "scan_table_threshold",
    "search_bounded_queue",
    "use_heap",
)
_ID_BYTES = 8
_HASHED_ID_BYTES = 40  # in a C++ hash table

Settings = list[dict[str, int | float]]  # for each part


def parts_of(x: Any) -> Iterator[Any]:
    """The object as its own class, and every index, graph and set of lists in it."""
    if isinstance(x, faiss.InvertedLists):
        yield faiss.downcast_InvertedLists(x)
        return
    if not isinstance(x, INDEXES):
        yield x
        return
    is_binary = isinstance(x, faiss.IndexBinary)
    index = faiss.downcast_IndexBinary(x) if is_binary else faiss.downcast_index(x)
    yield index
    for name in (*_INNER_INDEXES, *_STRUCTURES, "invlists"):
        if (inner := getattr(index, name, None)) is not None:
            yield from parts_of(inner)
    for number in range(index.count()) if hasattr(index, "at") else ():  # shards or replicas
        yield from parts_of(index.at(number))


def settings_of(index: Any) -> Settings:
    return [
        {name: getattr(part, name) for name in _SETTINGS if hasattr(part, name)}
        for part in parts_of(index)
    ]


def apply_settings(index: Any, settings: Settings) -> None:
    for part, own in zip(parts_of(index), settings, strict=False):
        for name in _SETTINGS:
            if name in own and hasattr(part, name):
                setattr(part, name, own[name])


def reading_flags(index: Any) -> int:
    """Reading makes a table of distances, even for an index that was told to do without."""
    tables = [part.precomputed_table for part in parts_of(index) if _has_table(part)]
    is_without = tables and not any(table.size() for table in tables)
    return int(faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE) if is_without else 0


def _has_table(part: Any) -> bool:
    return isinstance(part, faiss.IndexIVFPQ) and bool(part.ntotal)


def viewed_bytes(index: Any) -> int:
    """How much of its file FAISS uses in place when it can. It copies the rest."""
    total = 0
    for part in parts_of(index):
        if isinstance(part, faiss.ArrayInvertedLists):
            total += part.compute_ntotal() * (part.code_size + _ID_BYTES)
        for name, item_bytes in _VECTORS.items():
            vector: Any = getattr(part, name, None)
            if hasattr(vector, "is_owned"):  # which only those have that can be views
                total += vector.size() * item_bytes
    return total


def has_views(part: Any) -> bool:
    """Whether any of its own vectors lies in memory that FAISS does not own."""
    vectors = [getattr(part, name, None) for name in _VECTORS]
    if isinstance(part, faiss.ArrayInvertedLists):
        vectors += map(part.codes.at, range(part.nlist))
    return not all(getattr(vector, "is_owned", True) for vector in vectors)


def computed_bytes(index: Any) -> int:
    """The size of the tables that FAISS works out as it reads."""
    total = 0
    for part in parts_of(index):
        if isinstance(part, faiss.IndexIVFPQ):
            total += part.precomputed_table.nbytes()
        elif isinstance(part, faiss.IndexIDMap2 | faiss.IndexBinaryIDMap2):
            total += part.ntotal * _HASHED_ID_BYTES
    return total


def write(index: Any, writer: Any) -> None:
    is_binary = isinstance(index, faiss.IndexBinary)
    (faiss.write_index_binary if is_binary else faiss.write_index)(index, writer)


def read(reader: Any, is_binary: bool, flags: int, settings: Settings) -> Any:
    index = (faiss.read_index_binary if is_binary else faiss.read_index)(reader, flags)
    apply_settings(index, settings)
    return index


def private_copy(index: Any) -> Any:
    """Copies all of it."""
    writer = faiss.VectorIOWriter()
    write(index, writer)
    reader = faiss.VectorIOReader()
    reader.data.swap(writer.data)
    is_binary = isinstance(index, faiss.IndexBinary)
    return read(reader, is_binary, reading_flags(index), settings_of(index))
