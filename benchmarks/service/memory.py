"""All the memory of the service in `examples/search`, by how its workers load their data."""

import json
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import bridge
from benchmarks.tables import markdown
from benchmarks.total_memory import total_mib

_ROOT = Path(__file__).parents[2]
_EXAMPLE = _ROOT / "examples" / "search"
_WORKERS = 4
_SEARCH_EVERY = 50  # requests. The others each ask for ten products.
_TEXTS = ("a+crimson+seat", "something+to+ride", "reading+light", "luggage+for+a+week")


class _Way(NamedTuple):
    application: str
    preloads: bool = False
    workers: int = _WORKERS


def _rival(name: str) -> str:
    return f"benchmarks.service.rivals:{name}()"


_WAYS = {
    "Each worker loads its own": _Way(_rival("plain")),
    "Bridge": _Way("web:create()"),
    "A mapped index, and SQLite": _Way(_rival("mapped")),
    "`--preload`": _Way(_rival("plain"), preloads=True),
    "`--preload` and Bridge": _Way("web:create()", preloads=True),
    "`--preload`, a mapped index, and SQLite": _Way(_rival("mapped"), preloads=True),
}


class _Result(NamedTuple):
    at_start_mib: float
    at_end_mib: float
    requests_per_s: float


def _prepare(folder: Path, count: int) -> None:
    subprocess.run([sys.executable, _EXAMPLE / "catalogue.py", folder, str(count)], check=True)
    with closing(sqlite3.connect(folder / "products.sqlite")) as database, database:
        database.execute("create table entries (key integer primary key, value text)")
        with open(folder / "products.jsonl") as lines:
            database.executemany("insert into entries values (?, ?)", enumerate(lines))


@contextmanager
def _serving(way: _Way, folder: Path) -> Iterator[int]:
    """Gives the port."""
    with ExitStack() as stack:
        environment = os.environ | {"CATALOGUE": str(folder), "PYTHONPATH": str(_ROOT)}
        if way.application.startswith("web:"):
            environment["BRIDGE_ENDPOINT"] = stack.enter_context(bridge.serve()).endpoint
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            options = ["--workers", str(way.workers), "--timeout", "600", "--log-level", "warning"]
            options += ["--bind", f"fd://{listener.fileno()}", "--chdir", str(_EXAMPLE)]
            options += ["--preload"] * way.preloads
            command = [sys.executable, "-m", "gunicorn", *options, way.application]
            gunicorn = subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()])
        stack.enter_context(gunicorn)
        stack.callback(gunicorn.terminate)
        yield port


def _ask(port: int, query: str) -> int:
    """Gives the pid of the worker that answered."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("GET", f"/?{query}")
        answer = json.load(connection.getresponse())
    if query and len(answer["products"]) != 10:
        raise RuntimeError(f"{query} gave {answer}")
    return int(answer["worker"])


def _queries(requests: int, count: int) -> Iterator[str]:
    choices = random.Random(0)
    for number in range(requests):
        if number % _SEARCH_EVERY:
            yield "&".join(f"id={choices.randrange(count)}" for _ in range(10))
        else:
            yield f"q={choices.choice(_TEXTS)}"


def _measure(way: _Way, folder: Path, requests: int, count: int) -> _Result:
    with _serving(way, folder) as port, ThreadPoolExecutor(_WORKERS) as pool:
        ask = partial(_ask, port)
        ready: set[int] = set()
        while len(ready) < way.workers:
            ready.update(pool.map(ask, [""] * 16))
            time.sleep(0.1)
        at_start_mib = total_mib()
        started = time.perf_counter()
        list(pool.map(ask, _queries(requests, count)))
        seconds = time.perf_counter() - started
        return _Result(at_start_mib, total_mib(), requests / seconds)


def table(scale: float) -> str:
    count = int(1_000_000 * scale)
    requests = int(100_000 * scale)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _prepare(folder, count)
        bare_mib = _measure(_Way(_rival("bare")), folder, 0, count).at_end_mib
        one_bare = _measure(_Way(_rival("bare"), workers=1), folder, 0, count)
        one_full = _measure(_Way(_rival("plain"), workers=1), folder, requests // 100, count)
        results = {label: _measure(way, folder, requests, count) for label, way in _WAYS.items()}
    data_mib = one_full.at_end_mib - one_bare.at_end_mib
    ideal_mib = bare_mib + data_mib
    ideal = f"The bare interpreters ({bare_mib:,.0f}), and one worker's data ({data_mib:,.0f})"
    rows: list[list[object]] = [[ideal, "", ideal_mib, "1.00", ""]]
    for label, (start_mib, end_mib, rate) in results.items():
        rows.append([label, start_mib, end_mib, f"{end_mib / ideal_mib:.2f}", rate])
    headings = ["Way", "MiB at the start", "MiB at the end", "Ratio", "Requests a second"]
    return markdown(headings, rows)
