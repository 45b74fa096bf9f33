"""Prints the tables of docs/performance.md about models, caches and the disk."""

from benchmarks.keeping import caches, disk, hits, models, restarts
from benchmarks.tables import run

_TABLES = {
    "models": models.table,
    "restarts": restarts.table,
    "hits": hits.table,
    "caches": caches.table,
    "spilling": disk.spilling_table,
    "persistence": disk.persistence_table,
}

if __name__ == "__main__":
    run("python -m benchmarks.keeping", __doc__, _TABLES)
