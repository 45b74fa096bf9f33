"""What Bridge aims for, measured. Each row is a measure, its target, a figure and a verdict."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from benchmarks import (
    costs,
    elixir,
    integrations,
    pipelines,
    recorder,
    remote,
    telemetry,
    workloads,
)

Row = tuple[str, str, str, bool]

# The case, the peer, and the most that Bridge's time may be as a share of the peer's.
_SHARES = [
    ("4 KiB copy", "Floor", 1.5),
    ("4 KiB in place", "Floor", 1.5),
    ("1 MiB copy", "Floor", 1.5),
    ("1 MiB in place", "Floor", 1.5),
    ("64 MiB copy", "Floor", 0.7),
    ("64 MiB in place", "Floor", 1.5),
    ("4 KiB copy", "Plasma", 0.25),
    ("4 KiB in place", "Plasma", 0.25),
    ("64 MiB copy", "SharedMemory", 0.1),
    ("64 MiB copy", "Torch", 0.1),
    ("64 MiB copy", "Pyzmq", 0.1),
]


def _share(what: str, ours: float, theirs: float, most: float) -> Row:
    figure = (
        f"{ours / theirs:.{2 if ours > theirs / 50 else 3}f} ({ours:,.1f} µs against {theirs:,.1f})"
    )
    return what, f"{most:.2g} or less", figure, ours <= most * theirs


def hand_offs(medians: dict[str, dict[str, float]]) -> Iterator[Row]:
    for case, peer, most in _SHARES:
        if peer in medians:
            what = f"{case}, over {peer}'s time"
            yield _share(what, medians["Bridge"][case], medians[peer][case], most)
    for case, ours in medians["BridgeChannel"].items():
        what = f"{case} through a channel, over iceoryx2's time"
        yield _share(what, ours, medians["Iceoryx2"][case], 1)


def from_elixir(rounds: int) -> Row:
    what = "Importing 64 MiB in Elixir, over a Port's time"
    ours, piped = elixir.import_and_port(10 * rounds)
    return _share(what, ours, piped, 1 / 50)


def _speedup(what: str, ours: float, theirs: float, unit: str, least: float) -> Row:
    """For rates."""
    figure = f"{ours / theirs:.1f} ({ours:,.1f} against {theirs:,.1f} {unit})"
    return what, f"{least} or more", figure, ours >= least * theirs


def _integrations(medians: Callable[..., list[float]], budget_s: float) -> Iterator[Row]:
    for case, (what, least) in integrations.LOADS.items():
        ours, stock = medians(partial(integrations.loader, case, budget_s))
        yield _speedup(
            f"DataLoader, {what}, over the stock one's rate", ours, stock, "a second", least
        )
    ours, pickled = medians(lambda: integrations.executor(budget_s))
    yield _share(
        "64 MiB to a `ProcessPoolExecutor` and back, over pickle's time", ours, pickled, 0.1
    )
    size, processes = int(min(budget_s, 1) * (512 << 20)), 8 if budget_s >= 1 else 2
    ours, scattered, copies = integrations.cluster(size, processes, medians)
    what = f"{size >> 20} MiB to {processes} Dask processes on two hosts"
    yield _share(f"{what}, over `scatter`'s time", ours, scattered, 0.2)
    yield "The same, copies on a host", "under 1.2", f"{copies:.2f}", copies < 1.2


def others(rounds: int, budget_s: float) -> Iterator[Row]:
    """A budget under a second shrinks the workloads too."""
    scale = min(budget_s, 1)

    def medians(measure: Callable[[], Sequence[float]]) -> list[float]:
        samples = [measure() for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*samples, strict=True)]

    ours, pickled = medians(lambda: workloads.tree(budget_s))
    yield _share("A tree of 1,000 arrays, over pickle's time", ours, pickled, 1 / 3)

    ours, queued = medians(lambda: pipelines.stream(budget_s))
    yield _share("A stream of 4 KiB arrays, over `multiprocessing.Queue`'s time", ours, queued, 0.2)
    ours, pickled = medians(lambda: pipelines.request(budget_s))
    yield _share("A 1 MiB request and reply, over pickle and pyzmq's time", ours, pickled, 0.2)

    for how, encrypted in (("TCP", False), ("CURVE", True)):
        times = medians(partial(remote.transfers, encrypted, budget_s / 2))
        yield _share(f"Uploading 64 MiB by {how}, over pyzmq's time", times[0], times[1], 1.3)
        yield _share(f"Downloading 64 MiB by {how}, over pyzmq's time", times[2], times[3], 1.3)

    yield from _integrations(medians, budget_s)

    import_us, allocated = workloads.wide_table(size := int(scale * (1 << 30)), budget_s)
    what = f"Importing a {size >> 20:,} MiB table of 100 columns"
    figure = f"{import_us:,.0f} µs, {allocated} bytes allocated"
    yield what, "under 1,000 µs, no data allocated", figure, import_us < 1000 and not allocated

    few, many = int(scale * 100_000), int(scale * 1_000_000)
    few_us, many_us, each = medians(lambda: workloads.many_handles((few, many), budget_s))
    yield _share(f"With {many:,} handles, over the time with {few:,}", many_us, few_us, 1.5)
    yield "Worker memory for a handle", "under 500 bytes", f"{each:.0f} bytes", each < 500

    few, many = max(int(scale * 10), 2), max(int(scale * 100), 3)
    costs_us = medians(
        lambda: [c for n in (many, few) for c in workloads.many_clients(n, budget_s)]
    )
    (ring, pickled, alone), base = costs_us[:3], costs_us[3:]
    yield _share(f"With {many} clients, over the time with {few}: one is busy", alone, base[2], 1.5)
    what = f"The same, all in a ring (by pickle: {pickled / base[1]:.2f})"
    yield _share(what, ring, base[0], 1.5)

    cpu, rss = costs.idle_worker(10 * budget_s)
    yield "Idle worker, CPU", "under 1%", f"{cpu:.1f}%", cpu < 1
    yield "Idle worker, memory", "under 60 MiB", f"{rss:.0f} MiB", rss < 60
    cpu = telemetry.top_cpu(10 * budget_s)
    yield "`bridge top` beside a busy worker, CPU", "under 3%", f"{cpu:.1f}%", cpu < 3
    rate, lost, cpu = telemetry.trace_rate(60_000, 10 * budget_s)
    figure = f"{rate:,.0f} a second, {lost} lost, {cpu:.0f}% of a core"
    yield (
        "Events that `bridge trace` writes",
        "50,000 a second",
        figure,
        rate >= 50_000 and not lost,
    )
    native_ns = recorder.native_mark_ns()
    mark_ns, drain_ns, deque_ns = recorder.python_costs(max(int(200_000 * budget_s), 1))
    figure = f"{native_ns:.0f} ns ({mark_ns:.0f} from Python, where a deque takes {deque_ns:.0f})"
    yield "A host mark, natively", "under 1,000 ns", figure, native_ns < 1000
    figure = f"{1000 / drain_ns:.1f} million a second"
    yield "Draining events", "1 million a second", figure, drain_ns <= 1000
