"""What the worker costs at rest, and where a staged hand-off spends its time."""

import time
from functools import partial

import numpy as np
import psutil

import bridge
from benchmarks.measure import repeat
from benchmarks.systems import LARGEST, Array, touch


def idle_worker(seconds: float) -> tuple[float, float]:
    """Percent of a core and MiB resident, with one client attached and one handle open."""
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        client.to_dlpack(np.zeros(1024))
        process = psutil.Process(worker.pid)
        time.sleep(0.5)
        before = sum(process.cpu_times()[:2])
        time.sleep(seconds)
        used_s = sum(process.cpu_times()[:2]) - before
        return 100 * used_s / seconds, process.memory_info().rss / (1 << 20)


def profile(budget_s: float) -> dict[str, list[float]]:
    """Median microseconds of each step of a staged hand-off in one process, at 4 KiB and 64 MiB."""
    steps = ("export", "pack and unpack the ref", "import", "read every page", "let go and close")
    times: dict[str, list[float]] = {step: [] for step in steps}
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        for size in (4 << 10, LARGEST):
            samples: list[list[float]] = []
            repeat(partial(_time_steps, client, np.ones(size, np.uint8), samples), budget_s)
            for step, seconds in zip(steps, np.median(np.diff(samples), axis=0), strict=True):
                times[step].append(1e6 * seconds)
    return times


def _time_steps(client: bridge.Client, source: Array, samples: list[list[float]]) -> None:
    marks = [time.perf_counter()]
    ref = client.to_dlpack(source)
    marks.append(time.perf_counter())
    ref = bridge.Ref.unpack(ref.pack())
    marks.append(time.perf_counter())
    array = client.from_dlpack(ref).numpy()
    marks.append(time.perf_counter())
    touch(array)
    marks.append(time.perf_counter())
    del array
    client.close(ref)
    samples.append([*marks, time.perf_counter()])
