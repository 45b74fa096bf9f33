"""One lookup among a million entries."""

import pickle
import random
import sqlite3
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import lmdb

import bridge
from benchmarks.service.private import gain_mib
from benchmarks.service.turns import in_turns
from benchmarks.tables import markdown

LookUp = Callable[[str], Any]

_WAYS = ("`RecordMap`", "LMDB with pickle", "SQLite with pickle", "A dict")


def _key(number: int) -> str:
    return f"product-{number:08}"


def _entries(count: int) -> Iterator[tuple[str, Any]]:
    for number in range(count):
        yield _key(number), {"id": number, "title": f"Title of {number}", "price": number / 100}


def _store(way: str, client: bridge.Client, folder: Path, count: int) -> None:
    pickled = ((key, pickle.dumps(value)) for key, value in _entries(count))
    if way == "`RecordMap`":
        client.put(bridge.RecordMap(_entries(count)), name="entries")
    elif way == "LMDB with pickle":
        with lmdb.open(str(folder), map_size=1 << 32) as store, store.begin(write=True) as writing:
            for key, data in pickled:
                writing.put(key.encode(), data)
    elif way == "SQLite with pickle":
        with closing(sqlite3.connect(folder / "sqlite")) as database, database:
            database.execute(
                "create table entries (key text primary key, value blob) without rowid"
            )
            database.executemany("insert into entries values (?, ?)", pickled)


def _open(way: str, client: bridge.Client, folder: Path, count: int) -> LookUp:
    """Each is called through one function of Python's. LMDB keeps one transaction open."""
    if way == "LMDB with pickle":
        reading = lmdb.open(str(folder), readonly=True, lock=False).begin(buffers=True)
        return lambda key: pickle.loads(reading.get(key.encode()) or b"")
    if way == "SQLite with pickle":
        select = partial(
            sqlite3.connect(folder / "sqlite").execute, "select value from entries where key = ?"
        )
        return lambda key: pickle.loads(select([key]).fetchone()[0])
    entries = dict(_entries(count)) if way == "A dict" else client.get("entries")
    return lambda key: entries[key]


def _reader(way: str, endpoint: str, folder: Path, count: int) -> Callable[[], Any]:
    client = bridge.connect(endpoint)
    client.get(client.put(bridge.RecordMap()))

    def read_all() -> LookUp:
        look_up = _open(way, client, folder, count)
        deque(map(look_up, map(_key, range(count))), 0)
        return look_up

    return read_all


def _look_up_all(look_up: LookUp, keys: list[str]) -> None:
    deque(map(look_up, keys), 0)


def table(scale: float) -> str:
    count = int(1_000_000 * scale)
    keys = list(map(_key, random.Random(0).choices(range(count), k=count // 5)))
    with (
        tempfile.TemporaryDirectory() as name,
        bridge.serve() as worker,
        bridge.connect(worker.endpoint) as client,
    ):
        folder = Path(name)
        building, private, turns = {}, {}, {}
        for way in _WAYS:
            started = time.perf_counter()
            _store(way, client, folder, count)
            turns[way] = partial(_look_up_all, _open(way, client, folder, count), keys)
            building[way] = time.perf_counter() - started
            private[way] = gain_mib(_reader, way, worker.endpoint, folder, count)
        times = in_turns(turns, 7)
    rows = [
        [
            way,
            f"{times.median(way) / len(keys) * 1e6:.2f} µs",
            f"{times.ratio(way, 'LMDB with pickle'):.2f}",
            private[way],
            f"{building[way]:.1f} s",
        ]
        for way in _WAYS
    ]
    return markdown(["Store", "A lookup", "Times LMDB's", "Private in a reader", "Building"], rows)
