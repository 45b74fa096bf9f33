"""What the worker costs at rest, and where a large staged hand-off spends its time."""

import statistics
import time

import numpy as np
import psutil

import bridge
from benchmarks.systems import LARGEST, touch
from bridge._native import Region, Strided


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


def staged_profile(rounds: int) -> dict[str, float]:
    """Median microseconds of each step for 64 MiB, in one process."""
    source = np.ones(LARGEST, np.uint8)
    private = Region.allocate(LARGEST)
    steps = ("export", "import", "read every page", "close", "the export's copy alone")
    samples = []
    with bridge.serve(capacity="1GiB") as worker, bridge.connect(worker.endpoint) as client:
        for _ in range(rounds):
            marks = [time.perf_counter()]
            ref = client.to_dlpack(source)
            marks.append(time.perf_counter())
            array = client.from_dlpack(ref).numpy()
            marks.append(time.perf_counter())
            touch(array)
            marks.append(time.perf_counter())
            del array
            client.close(ref)
            marks.append(time.perf_counter())
            Strided.of_array(source).copy_to(private, 0, False)
            marks.append(time.perf_counter())
            samples.append(np.diff(marks))
    return {step: 1e6 * statistics.median(s[i] for s in samples) for i, step in enumerate(steps)}
