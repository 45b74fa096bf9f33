"""Prints the tables of docs/performance.md about models, caches and the disk."""

import argparse
from pathlib import Path

from benchmarks.keeping import caches, disk, hits, models, restarts
from benchmarks.tables import put_in

_TABLES = {
    "models": models.table,
    "restarts": restarts.table,
    "hits": hits.table,
    "caches": caches.table,
    "spilling": disk.spilling_table,
    "persistence": disk.persistence_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.keeping", description=__doc__)
    parser.add_argument("--only", choices=_TABLES, nargs="+", default=_TABLES)
    parser.add_argument("--scale", type=float, default=1.0, help="under 1 shrinks everything")
    parser.add_argument("--write", type=Path, help="also update the docs in this checkout")
    options = parser.parse_args()
    for name in options.only:
        print(f"{name}:\n\n{(table := _TABLES[name](options.scale))}", flush=True)
        if options.write:
            put_in(options.write / "docs/performance.md", {name: table})


if __name__ == "__main__":
    main()
