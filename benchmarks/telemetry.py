"""What watching costs: `bridge top` at rest, and `bridge trace` under a flood of events."""

import os
import pty
import re
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from subprocess import PIPE, Popen

import numpy as np
import psutil

import bridge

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
