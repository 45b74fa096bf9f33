"""What watching costs: a stopped subscriber, `bridge top`, and `bridge trace` under a flood."""

import os
import pty
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE, Popen

import numpy as np
import psutil

import bridge
from benchmarks.measure import repeat, warm

_COMMAND = [sys.executable, "-m", "bridge"]
_BURST = 100  # hand-offs


def _flood(client: bridge.Client, events_per_s: float, seconds: float) -> float:
    """Gives the rate that it reached. A hand-off makes three events and two marks."""
    array, started, events = np.zeros(16), time.monotonic(), 0
    while (elapsed_s := time.monotonic() - started) < seconds:
        time.sleep(max(events / events_per_s - elapsed_s, 0))
        for _ in range(_BURST):
            client.get(client.put(array), take=True)
        events += 5 * _BURST
    return events / elapsed_s


def stopped_subscriber(budget_s: float) -> tuple[float, float]:
    """Microseconds to put and get 4 KiB, with a subscriber that reads nothing and with none."""
    array, count = np.ones(512), 5000
    times: tuple[list[float], ...] = [], []

    def batch(client: bridge.Client) -> None:
        for _ in range(count):
            client.get(client.put(array), take=True)

    with bridge.serve() as watched, bridge.serve() as alone:
        clients = [bridge.connect(worker.endpoint) for worker in (watched, alone)]
        command = [*_COMMAND, "watch", "--endpoint", watched.endpoint]
        with Popen(command, stdout=DEVNULL, stderr=PIPE) as watch:
            try:
                assert watch.stderr and b"Watching" in watch.stderr.readline()
                watch.send_signal(signal.SIGSTOP)
                worker = psutil.Process(watched.pid)
                for _ in range(5):
                    times[0].append(warm(repeat(partial(batch, clients[0]), budget_s / 5)))
                    worker.suspend()  # or it would go on publishing during the other's turn
                    try:
                        times[1].append(warm(repeat(partial(batch, clients[1]), budget_s / 5)))
                    finally:
                        worker.resume()
            finally:
                watch.kill()
    return statistics.median(times[0]) / count, statistics.median(times[1]) / count


def top_cpu(seconds: float) -> float:
    """Percent of a core, in a terminal, while the worker sees 10,000 hand-offs a second."""
    ours, theirs = pty.openpty()
    drawn = threading.Event()

    def read() -> None:
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while shown := terminal.read(1 << 16):
                if b"Arena" in shown:
                    drawn.set()

    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        command = [*_COMMAND, "top", "--endpoint", worker.endpoint]
        with Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as top:
            os.close(theirs)
            threading.Thread(target=read, daemon=True).start()
            try:
                if not drawn.wait(60):
                    raise RuntimeError("bridge top drew nothing")
                (process := psutil.Process(top.pid)).cpu_percent()
                _flood(client, 50_000, seconds)
                return float(process.cpu_percent())
            finally:
                top.terminate()


def trace_rate(events_per_s: float, seconds: float) -> tuple[float, int, float]:
    """The events a second that were offered, the number lost, and the tracer's share of a core."""
    with (
        tempfile.TemporaryDirectory() as folder,
        bridge.serve() as worker,
        bridge.connect(worker.endpoint) as client,
    ):
        command = [*_COMMAND, "trace", "--endpoint", worker.endpoint, "--dir", folder]
        with Popen(command, stderr=PIPE, text=True) as tracer:
            assert tracer.stderr and tracer.stderr.readline().startswith("Tracing")
            (process := psutil.Process(tracer.pid)).cpu_percent()
            try:
                rate, cpu = _flood(client, events_per_s, seconds), process.cpu_percent()
            finally:
                tracer.send_signal(signal.SIGINT)
            (lost,) = re.findall(r"lost (\d+) events and (\d+) rows", tracer.stderr.read())
    return rate, sum(map(int, lost)), cpu
