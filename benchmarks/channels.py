"""Prints the tables of docs/performance.md about claims, wake-ups and asyncio."""

import argparse
import asyncio
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

import bridge
from benchmarks import redis_server
from benchmarks.measure import second_process
from benchmarks.tables import markdown, put_in

_SMALL, _LARGE = np.ones(4 << 10, np.uint8), np.ones(1 << 20, np.uint8)
_DEPTH, _IDLE_SERVERS = 8, 200

Run = Callable[[int], object]  # does something that many times


def _row(what: str, beside: str, count: int, measured: Run, base: Run) -> list[str]:
    """They take turns, so that both meet the same noise."""

    def each_us(run: Run) -> float:
        started = time.perf_counter()
        run(count)
        return 1e6 * (time.perf_counter() - started) / count

    turns = [(each_us(measured), each_us(base)) for _ in range(15)]
    own, other = map(statistics.median, zip(*turns, strict=True))
    return [what, f"{own:,.1f} µs", beside, f"{other:,.1f} µs", f"{own / other:.2f}"]


def _receiving(channel: bridge.Channel, x: np.ndarray, count: int) -> None:
    for _ in range(count):
        channel.send(x)
        channel.receive()[::4096].max()


def _claiming(channel: bridge.Channel, x: np.ndarray, count: int) -> None:
    for _ in range(count):
        channel.send(x)
        with channel.claim() as item:
            item[::4096].max()


def _in_one_process(client: bridge.Client, count: int) -> list[list[str]]:
    channel, rows = client.channel("alone"), []
    for size, x, times in (("4 KiB", _SMALL, count), ("1 MiB", _LARGE, count // 10)):
        runs = partial(_claiming, channel, x), partial(_receiving, channel, x)
        rows.append(_row(f"Send, `claim` and read {size}", "with `receive`", times, *runs))

    def blocking(count: int) -> None:
        for _ in range(count):
            channel.send(_SMALL)
            channel.receive()

    async def awaiting(count: int) -> None:
        for _ in range(count):
            await awaitable.send(_SMALL)
            await awaitable.receive()

    awaitable = (own := bridge.aio.connect(client.endpoint)).channel("alone")
    with asyncio.Runner() as loop:
        what = "Send and receive 4 KiB under asyncio", "the blocking calls"
        rows.append(_row(*what, count, lambda count: loop.run(awaiting(count)), blocking))
        loop.run(own.disconnect())
    return rows


def _claim_from_bridge(pipe: Connection, endpoint: str) -> None:
    channel = bridge.connect(endpoint).channel("jobs", group="g", durable=True, depth=_DEPTH)
    while True:
        pipe.send(None)
        for _ in range(pipe.recv()):
            with channel.claim() as x:
                x[::4096].max()


def _claim_from_redis(pipe: Connection, path: str) -> None:
    store = import_module("redis").Redis(unix_socket_path=path, protocol=2)
    store.xgroup_create("jobs", "g", mkstream=True)
    while True:
        pipe.send(None)
        for _ in range(pipe.recv()):
            ((_, [(entry, fields)]),) = store.xreadgroup("g", "c", {"jobs": ">"}, 1, block=0)
            np.frombuffer(fields[b"x"], np.uint8)[::4096].max()
            store.pipeline(transaction=False).xack("jobs", "g", entry).xdel("jobs", entry).execute()


def _against_redis(client: bridge.Client, count: int) -> list[str]:
    def feeding(pipe: Connection, send: Callable[[], object]) -> Run:
        def run(count: int) -> None:
            pipe.send(count)
            for _ in range(count):
                send()
            pipe.recv()

        pipe.recv()
        return run

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        path = redis_server.start(stack, folder)
        store = import_module("redis").Redis(unix_socket_path=path)
        theirs = stack.enter_context(second_process(_claim_from_redis, path))
        ours = stack.enter_context(second_process(_claim_from_bridge, client.endpoint))
        redis = feeding(theirs, partial(store.xadd, "jobs", {"x": _LARGE.data}))
        own = feeding(ours, partial(client.channel("jobs").send, _LARGE))
        return _row("An acknowledged 1 MiB through Redis Streams", "Bridge", count, redis, own)


def _serve(pipe: Connection, endpoint: str, count: int) -> None:
    def answer(channel: bridge.Channel) -> None:
        for request in channel.requests():
            request.reply(request.value)

    client = bridge.connect(endpoint)
    for _ in range(count):
        threading.Thread(target=answer, args=[client.channel(f"{count} servers")]).start()
    pipe.send(None)
    pipe.recv()


def _idle_servers(client: bridge.Client, count: int) -> list[str]:
    def asking(channel: bridge.Channel, count: int) -> None:
        for _ in range(count):
            channel.request(_SMALL)

    with ExitStack() as stack:
        runs = []
        for servers in (_IDLE_SERVERS, 1):
            stack.enter_context(second_process(_serve, client.endpoint, servers)).recv()
            runs.append(partial(asking, client.channel(f"{servers} servers")))
        return _row(f"A request with {_IDLE_SERVERS} idle servers", "with one", count, *runs)


async def _idle_waits(worker: bridge.Worker, count: int, seconds: float) -> list[str]:
    both = psutil.Process(), psutil.Process(worker.pid)
    async with bridge.aio.connect(worker.endpoint) as client:
        channels = [await client.channel(f"idle {n}") for n in range(min(count, 100))]
        tasks = [asyncio.create_task(channels[n % 100].receive(None)) for n in range(count)]
        await asyncio.sleep(seconds / 2)
        before = [sum(process.cpu_times()[:2]) for process in both]
        await asyncio.sleep(seconds)
        used = [sum(p.cpu_times()[:2]) - then for p, then in zip(both, before, strict=True)]
        threads = both[0].num_threads()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return [f"{count:,}", str(threads), *(f"{100 * cpu_s / seconds:.1f}%" for cpu_s in used)]


def tables(scale: float) -> dict[str, str]:
    count = int(3000 * scale)
    with bridge.serve(capacity="256MiB") as worker, bridge.connect(worker.endpoint) as client:
        rows = [*_in_one_process(client, count), _idle_servers(client, count // 5)]
        rows += [_against_redis(client, count // 20)] if redis_server.is_installed() else []
        idle = [asyncio.run(_idle_waits(worker, n, 6 * scale)) for n in (1, int(10_000 * scale))]
    return {
        "channels": markdown(["What", "Time", "Beside", "Its time", "Ratio"], rows),
        "idle waits": markdown(["Idle waits", "Threads", "The client's CPU", "The worker's"], idle),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.channels", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="under 1 shrinks everything")
    parser.add_argument("--write", type=Path, help="also update the docs in this checkout")
    options = parser.parse_args()
    print(*(made := tables(options.scale)).values(), sep="\n")
    if options.write:
        put_in(options.write / "docs/performance.md", made)


if __name__ == "__main__":
    main()
