"""Trees, wide tables, and a table with very many handles or clients."""

import itertools
import multiprocessing
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

import bridge
from benchmarks.measure import repeat, second_process, warm


def _read_trees(pipe: Connection, endpoint: str) -> None:
    client = bridge.connect(endpoint)
    while True:
        message = pipe.recv()
        pipe.send(len(client.get(message, take=True) if isinstance(message, str) else message))


def tree(budget_s: float) -> tuple[float, float]:
    """Microseconds by Bridge and by pickle, for 1,000 arrays of distinct shapes up to 4 KiB."""
    arrays = {f"layer.{n}.weight": np.full(n, n, "float32") for n in range(25, 1025)}
    with (
        bridge.serve(capacity="1GiB") as worker,
        bridge.connect(worker.endpoint) as client,
        second_process(_read_trees, worker.endpoint) as pipe,
    ):

        def hand_off(message: Any) -> None:
            pipe.send(message)
            if pipe.recv() != len(arrays):
                raise RuntimeError("the tree did not arrive whole")

        ours = repeat(lambda: hand_off(client.put(arrays).ref), budget_s)
        return warm(ours), warm(repeat(lambda: hand_off(arrays), budget_s))


def wide_table(size_bytes: int, budget_s: float) -> tuple[float, int]:
    """Microseconds to import a table of 100 columns, and the bytes that Arrow allocates for it."""
    column = pa.array(np.arange(size_bytes // 800))
    with bridge.serve(capacity="2GiB") as worker, bridge.connect(worker.endpoint) as client:
        ref = client.put(pa.table({f"c{n}": column for n in range(100)}))
        before = pa.total_allocated_bytes()
        table = client.get(ref)
        allocated = pa.total_allocated_bytes() - before
        if not table["c99"].chunk(0).equals(column):
            raise RuntimeError("the table did not arrive whole")
        return warm(repeat(lambda: client.get(ref), budget_s)), allocated


def _cost_us(step: Callable[[], object], worker: psutil.Process, budget_s: float) -> float:
    """The mean, with the worker's share of the work."""
    before = sum(worker.cpu_times()[:2])
    times = repeat(step, budget_s)
    return (sum(times) + 1e6 * (sum(worker.cpu_times()[:2]) - before)) / len(times)


def many_handles(counts: tuple[int, int], budget_s: float) -> list[float]:
    """Microseconds to replace a random handle and import it at each count, and bytes a handle."""
    array, costs = np.zeros(8), []
    ids: list[str] = []
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        process = psutil.Process(worker.pid)
        empty = process.memory_info().rss

        def step() -> None:
            client.get(ids[place := random.randrange(len(ids))], take=True)
            ids[place] = client.put(array).ref

        for count in counts:
            ids += [client.put(array).ref for _ in range(count - len(ids))]
            costs.append(_cost_us(step, process, budget_s))
        client.stats()
        # The worker has touched the whole table, and none of the data.
        return [*costs, (process.memory_info().rss - empty) / len(ids)]


def _relay(endpoint: str, inbox: Connection, outbox: Connection) -> None:
    client = bridge.connect(endpoint)
    while True:
        if isinstance(message := inbox.recv(), str):
            outbox.send(client.put(client.get(message, take=True) + 1).ref)
        else:
            outbox.send(message + 1)


def many_clients(count: int, budget_s: float) -> tuple[float, float, float]:
    """Microseconds for a 4 KiB hand-off with that many client processes.

    First as it goes round a ring of them all, then round the same ring by pickle, and last within
    one client while the others wait.
    """
    fork = multiprocessing.get_context("fork")  # a hundred interpreters would be slow to start
    with ExitStack() as stack:
        worker = stack.enter_context(bridge.serve(capacity="1GiB"))
        pipes = [fork.Pipe(duplex=False) for _ in range(count)]
        for (inbox, _), (_, outbox) in itertools.pairwise(pipes):
            (relay := fork.Process(target=_relay, args=(worker.endpoint, inbox, outbox))).start()
            stack.callback(relay.join)
            stack.callback(relay.terminate)
        client, array = stack.enter_context(bridge.connect(worker.endpoint)), np.zeros(512)

        def lap(message: Any) -> Any:
            pipes[0][1].send(message)
            return pipes[-1][0].recv()

        def ring() -> None:
            if client.get(lap(client.put(array).ref), take=True)[0] != count - 1:
                raise RuntimeError("the array did not pass every client")

        cost_us = partial(_cost_us, worker=psutil.Process(worker.pid), budget_s=budget_s)
        repeat(ring, budget_s)
        return (
            cost_us(ring) / count,
            cost_us(lambda: lap(array)) / count,
            cost_us(lambda: client.get(client.put(array), take=True)),
        )
