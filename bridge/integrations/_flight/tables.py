"""Cuts a table into batches that any Flight client accepts."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from bridge.codecs import arrow_batches

BATCH_BYTES = 2 << 20
_MOST_BYTES = 3 << 20  # gRPC clients refuse a message of over 4 MiB, unless they are told otherwise
_ALIGNED_ROWS = 64  # so that Arrow need not copy a slice's bitmaps


def as_table(data: Any) -> Any:
    return data if isinstance(data, pa.Table) else pa.table({"values": data})


def readers(table: Any) -> Iterator[Any]:
    """One for each stored batch, which has dictionaries of its own.

    Within one reader, older versions of Flight send only the first batch's dictionaries.
    """
    batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
    for batch in batches:
        yield pa.RecordBatchReader.from_batches(table.schema, _cut(batch))


def _cut(batch: Any) -> Iterator[Any]:
    """Copies only a part whose slice would bring much more along, as a view of strings does."""
    size_bytes = pa.ipc.get_record_batch_size(batch)
    if size_bytes <= _MOST_BYTES or batch.num_rows <= 1:
        yield batch
        return
    special = arrow_batches.columns_to_trim(batch.schema)
    rows = max(batch.num_rows * BATCH_BYTES // size_bytes, 1)
    rows -= rows % _ALIGNED_ROWS if rows > _ALIGNED_ROWS else 0
    for start in range(0, batch.num_rows, rows):
        yield from _cut(arrow_batches.trim(batch.slice(start, rows), special))
