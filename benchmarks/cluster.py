"""Prints the tables of docs/performance.md about Dask on separate hosts, and about Arrow Flight."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from pyarrow import flight

import bridge
from benchmarks import hosts, isolated
from benchmarks.measure import second_process
from benchmarks.systems import touch
from benchmarks.tables import markdown, put_in
from bridge.integrations import dask as bridged

_arenas = itertools.count()


def _timed(run: Callable[[], object]) -> tuple[float, float]:
    """The wall time, and the CPU time of the whole machine."""

    def busy_s() -> float:
        times = psutil.cpu_times()
        return float(times.user + times.nice + times.system + times.irq + times.softirq)

    started, was_busy_s = time.perf_counter(), busy_s()
    run()
    return time.perf_counter() - started, busy_s() - was_busy_s


def _compare(rounds: int, *systems: Callable[[], tuple[float, ...]]) -> list[tuple[float, ...]]:
    """Each one's median times. They take turns, so that all meet the same noise."""
    turns = [[system() for system in systems] for _ in range(rounds)]
    return [
        tuple(map(statistics.median, zip(*own, strict=True))) for own in zip(*turns, strict=True)
    ]


def _shown(times: tuple[float, ...]) -> str:
    return f"{times[0]:.2f} s ({times[1]:.2f} s)"


def _read(model: Any) -> None:
    for array in (model if isinstance(model, dict) else model.get()).values():
        touch(array)


def _read_everywhere(client: Any, future: Any) -> None:
    names = client.nthreads()
    client.gather([client.submit(_read, future, workers=[name], pure=False) for name in names])


def _model(size_bytes: int) -> dict[str, Any]:
    return {f"layer{n}": np.full(size_bytes // 64, n, np.uint8) for n in range(64)}


def _scatter(client: Any, model: Any) -> Any:
    return client.scatter([model], broadcast=True, hash=False)[0]


def _start_afresh(client: Any, size_bytes: int, reserve: int = 0) -> None:
    """Other settings give each host a new arena, which has no pages yet but for its reserve."""
    client.amm.stop()  # it drops replicas that `scatter` has just made, which may then never end
    capacity = (2 << 30) + (next(_arenas) << 20)
    client.register_plugin(bridged.BridgePlugin(capacity=capacity, reserve=reserve))
    _read_everywhere(client, bridged.broadcast(client, {"small": np.ones(1)}))
    time.sleep(size_bytes / (50 << 20))  # so that no turn finds pages that the last has just freed


def _broadcast(client: Any, size_bytes: int, rounds: int, reserve: int) -> list[str]:
    model = _model(size_bytes)

    def spread(send: Callable[[], Any]) -> tuple[float, float]:
        _start_afresh(client, size_bytes, reserve)
        return _timed(lambda: _read_everywhere(client, send()))

    ours, theirs = _compare(
        rounds,
        partial(spread, partial(bridged.broadcast, client, model)),
        partial(spread, partial(_scatter, client, model)),
    )
    return [_shown(ours), _shown(theirs), f"{theirs[0] / ours[0]:.2f}"]


def _copies(
    client: Any, machines: list[hosts.Host], size_bytes: int, send: Callable[[], Any]
) -> list[str]:
    """The worst host's: once every process has read the value, at the peak, and received."""
    _start_afresh(client, size_bytes)
    gauges = [hosts.Gauge(host) for host in machines]

    def read() -> Any:
        return np.array([gauge.read_bytes() for gauge in gauges])

    def use() -> Any:
        future = send()
        _read_everywhere(client, future)
        return future

    before = peak = read()
    received = np.array([host.received_bytes for host in machines])
    with ThreadPoolExecutor(1) as pool:
        using = pool.submit(use)
        while not using.done():
            peak = np.maximum(peak, read())
            time.sleep(0.002)
        using.result()
    received = np.array([host.received_bytes for host in machines]) - received
    return [f"{max(own) / size_bytes:.2f}" for own in (read() - before, peak - before, received)]


def _all_copies(client: Any, machines: list[hosts.Host], size_bytes: int) -> list[list[str]]:
    model = _model(size_bytes)

    def put() -> Any:
        return client.submit(lambda: bridged.put(_model(size_bytes)), pure=False)

    ways: dict[str, Callable[[], Any]] = {
        "`broadcast`": partial(bridged.broadcast, client, model),
        "A task's `put`": put,
        "`scatter`": partial(_scatter, client, model),
    }
    return [[way, *_copies(client, machines, size_bytes, send)] for way, send in ways.items()]


def _read_by_neighbour(client: Any, host: hosts.Host, size_bytes: int, rounds: int) -> list[str]:
    maker, reader = host.workers[:2]

    def turn(make: Callable[[], Any]) -> tuple[float, float]:
        made = client.submit(make, workers=[maker], pure=False)
        made.exception()  # which waits for it, and leaves it where it is
        return _timed(lambda: client.submit(_read, made, workers=[reader], pure=False).result())

    def result() -> dict[str, Any]:
        return {"result": np.ones(size_bytes, np.uint8)}

    _start_afresh(client, size_bytes)
    shared = partial(turn, lambda: bridged.put(result()))
    ours, theirs = _compare(3 * rounds, shared, partial(turn, result))
    shown = [f"{1e3 * times[0]:.1f} ms" for times in (ours, theirs)]
    return [f"{size_bytes >> 20} MiB", *shown, f"{theirs[0] / ours[0]:.1f}"]


def _dask_tables(scale: float) -> dict[str, str]:
    size_bytes, rounds = int(scale * (512 << 20)), 5 if scale >= 1 else 1
    processes = [2] * 4 if scale >= 1 else [2]
    where = f"{sum(processes)} processes on {len(processes)} hosts"
    with hosts.cluster(processes) as (client, machines):
        copies = _all_copies(client, machines, size_bytes)
        neighbour = _read_by_neighbour(client, machines[0], size_bytes // 2, rounds)
        speeds = [[where, "TCP", *_broadcast(client, size_bytes, rounds, 0)]]
        reserved = _broadcast(client, size_bytes, rounds, size_bytes * 9 // 8)
        speeds.append([f"{where}, with a `reserve`", "TCP", *reserved])
    if scale >= 1:
        with hosts.cluster(processes, tls=True) as (client, _):
            speeds.append([where, "TLS", *_broadcast(client, size_bytes, rounds, 0)])
        with hosts.cluster([1] * 8) as (client, _):
            alone = _broadcast(client, size_bytes, rounds, 0)
            speeds.append(["8 processes on 8 hosts", "TCP", *alone])
    return {
        "dask": markdown(
            ["Readers", "Connections", "`broadcast` (CPU)", "`scatter` (CPU)", "Times as fast"],
            speeds,
        ),
        "dask copies": markdown(
            ["The value comes from", "Copies on a host", "At the peak", "Copies received"], copies
        ),
        "dask neighbour": markdown(
            ["The result", "With `put`", "As a plain array", "Times as fast"], [neighbour]
        ),
    }


def _table(size_bytes: int) -> Any:
    return pa.table({f"c{n}": np.arange(size_bytes // 64) + n for n in range(8)})


def _bare_server(pipe: Connection, size_bytes: int) -> None:
    """A ticket says how many rows a batch has."""
    table = _table(size_bytes)

    class Server(flight.FlightServerBase):  # type: ignore[misc]
        def do_get(self, context: Any, ticket: Any) -> Any:
            batches = table.to_batches(int(ticket.ticket))
            return flight.RecordBatchStream(pa.Table.from_batches(batches))

    with Server("grpc://127.0.0.1:0") as server:
        pipe.send(f"grpc://127.0.0.1:{server.port}")
        pipe.recv()


def _flight(size_bytes: int, rounds: int) -> list[list[str]]:
    def get(url: str, ticket: object) -> tuple[float, float]:
        with flight.connect(url) as client:
            return _timed(lambda: client.do_get(flight.Ticket(str(ticket))).read_all())

    command = [sys.executable, "-m", "bridge", "flight", "--insecure", "--port", "0"]
    with (
        bridge.serve(capacity="2GiB") as worker,
        bridge.connect(worker.endpoint) as client,
        second_process(_bare_server, size_bytes) as pipe,
        subprocess.Popen(
            [*command, "--endpoint", worker.endpoint], stderr=subprocess.PIPE, text=True
        ) as server,
    ):
        try:
            assert server.stderr
            url, bare = server.stderr.readline().split()[-1], pipe.recv()
            client.put(_table(size_bytes), name="table")
            batch_rows = {"the table as one batch": size_bytes, "batches of 2 MiB": 1 << 15}
            peers = (partial(get, bare, rows) for rows in batch_rows.values())
            ours, *others = _compare(5 * rounds, partial(get, url, "table"), *peers)
        finally:
            server.terminate()
    return [
        [what, _shown(ours), _shown(theirs), f"{ours[0] / theirs[0]:.2f}"]
        for what, theirs in zip(batch_rows, others, strict=True)
    ]


def tables(scale: float) -> dict[str, str]:
    size_bytes, rounds = int(scale * (512 << 20)), 3 if scale >= 1 else 1
    headings = ["The bare server sends", "Bridge (CPU)", "The bare server (CPU)", "Ratio"]
    return _dask_tables(scale) | {"flight": markdown(headings, _flight(size_bytes, rounds))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="under 1 shrinks everything")
    parser.add_argument("--write", type=Path, help="also update the docs in this checkout")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        if (reason := hosts.why_not()) or not (prefix := isolated.prefix()):
            sys.exit(reason)
        os.execvp(prefix[0], [*prefix, *sys.orig_argv, "--inside"])
    warnings.simplefilter("ignore")
    print(*(made := tables(options.scale)).values(), sep="\n")
    if options.write:
        put_in(options.write / "docs/performance.md", made)


if __name__ == "__main__":
    main()
