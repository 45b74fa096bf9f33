"""usearch's indexes. A reader searches their vectors and graphs in place."""

import os
from typing import Any

from usearch.index import Index

from bridge.codecs.converters import indexes
from bridge.codecs.copies.libraries import SERVE_IT
from bridge.codecs.interface import Annotated, Chunk, Reading, Writing
from bridge.errors import UnsupportedType

_START = 56  # of the file, so that the vectors after its first 8 bytes lie on cache lines
_ENTRY_BYTES = 56  # in a reader's tables of addresses and keys, as measured


def split(x: Any, writing: Writing) -> Annotated | None:
    if not indexes.is_index(x):
        return None
    indexes.check_writer(x, writing)
    if x.jit:
        raise UnsupportedType("a usearch index with a compiled metric has this process's addresses")
    file = x._compiled.save_index_to_buffer(None)  # `save` would write to the index's own path
    memory = writing.allocate(_START + len(file))
    memoryview(memory)[:_START] = bytes(_START)
    memoryview(memory)[_START:] = file
    detail = {
        "connectivity": x.connectivity,
        "expansion_add": x.expansion_add,
        "expansion_search": x.expansion_search,
        "multi": x.multi,
    }
    path = None if x.path is None else os.fspath(x.path)
    return Annotated("usearch.index", Chunk(memory.as_read_only()), (detail, path))


def _index(data: Any, detail: Any, reading: Reading) -> Any:
    """usearch refuses to add to a view. What else it changes goes to this reader's own pages."""
    options, path = detail
    memory = indexes.memory_of(data, reading)
    index: Any = Index.restore(memoryview(memory)[_START:], view=True, **options)
    index.path = path
    index._bridge_memory = memory
    remedy = f"usearch cannot share that, so {SERVE_IT}"
    own_bytes = len(index) * _ENTRY_BYTES
    reading.count_copy(0, indexes.tables_part(index, own_bytes, memory.size, remedy))
    return index


REBUILDERS = {"usearch.index": _index}
