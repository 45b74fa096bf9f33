"""Prints the tables of docs/performance.md about a search service and what it loads."""

from benchmarks.service import lookups, memory, searches, sessions
from benchmarks.tables import run

_TABLES = {
    "service": memory.table,
    "lookups": lookups.table,
    "searches": searches.table,
    "sessions": sessions.table,
}

if __name__ == "__main__":
    run("python -m benchmarks.service", __doc__, _TABLES)
