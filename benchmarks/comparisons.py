"""Whole workloads, each beside what a program would use without Bridge, and Bridge's own costs."""

import statistics
import sys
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
    values,
    workloads,
)

Row = tuple[str, ...]

_QUEUE = "`multiprocessing.Queue`"


def _medians(rounds: int, measure: Callable[[], Sequence[float]]) -> list[float]:
    samples = [measure() for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _duration(us: float) -> str:
    return f"{us:,.1f} µs" if us < 1000 else f"{us / 1000:,.1f} ms"


def _beside(what: str, peer: str, ours_us: float, theirs_us: float) -> Row:
    return what, peer, _duration(ours_us), _duration(theirs_us), f"{theirs_us / ours_us:.1f}"


def against_peers(rounds: int, budget_s: float, with_elixir: bool) -> Iterator[Row]:
    """The workload, the peer, both times, and their ratio. A budget under 1 s shrinks the data."""
    medians = partial(_medians, rounds)
    for what, peer, measure in (
        ("Hand over a tree of 1,000 arrays", "pickle", workloads.tree),
        ("Stream one 4 KiB array of many", _QUEUE, pipelines.stream),
        (
            "Send a dict of four small values, in CPU time",
            _QUEUE,
            partial(pipelines.message_cpu, 1),
        ),
        ("Send a list of 200 such dicts, in CPU time", _QUEUE, partial(pipelines.message_cpu, 200)),
        ("Send 1 MiB and get 1 MiB back", "pickle over pyzmq", pipelines.request),
        ("Send 64 MiB to a process pool and back", "pickle", integrations.executor),
    ):
        yield _beside(what, peer, *medians(partial(measure, budget_s)))
    for how, encrypted in (("TCP", False), ("encrypted TCP", True)):
        times = medians(partial(remote.transfers, encrypted, budget_s / 2))
        yield _beside(f"Upload 64 MiB by {how}", "pyzmq", times[0], times[1])
        yield _beside(f"Download 64 MiB by {how}", "pyzmq", times[2], times[3])
    for case, what in integrations.LOADS.items():
        ours, *others = medians(partial(integrations.loader, case, budget_s))
        for peer, rate in zip(("PyTorch's `DataLoader`", "SPDL"), others, strict=False):
            yield _beside(what, peer, 1e6 / ours, 1e6 / rate)
    if with_elixir:
        yield _beside("Import 64 MiB in Elixir", "a Port", *elixir.import_and_port(10 * rounds))


def of_values(ray_python: list[str] | None, budget_s: float) -> Iterator[Row]:
    """As `against_peers`, for frames, models, records and joblib."""
    scale = min(budget_s, 1)
    readers = values.READERS if scale == 1 else 1
    ours = values.times([sys.executable], "Bridge", budget_s)
    theirs = values.times(ray_python, "Ray", budget_s) if ray_python else {}
    for name, size, copies, private in values.memory(scale, readers):
        memory = f"{copies:.2f} copies with {readers} readers, {private >> 10} KiB private in each"
        steps = f"Put {name} of {size >> 20} MiB", f"Get it ({memory})"
        for what, *times in zip(steps, ours[name], theirs.get(name, []), strict=False):
            yield _beside(what, "Ray", *times)
    ours_us, theirs_us, private = values.records(count := int(scale * 1_000_000), readers)
    what = (
        f"Read one of {count:,} records ({private >> 10} KiB private in each of {readers} readers)"
    )
    yield _beside(what, "`pickle.loads`", ours_us, theirs_us)
    what = "Run a joblib task that takes and returns 64 MiB"
    yield _beside(what, "Its default backend", *values.joblib_tasks(budget_s))


def at_scale(rounds: int, budget_s: float) -> Iterator[Row]:
    """The workload, its time at a small and at a large scale, and their ratio."""
    medians, scale = partial(_medians, rounds), min(budget_s, 1)

    def growth(what: str, small_us: float, large_us: float) -> Row:
        return what, _duration(small_us), _duration(large_us), f"{large_us / small_us:.2f}"

    few, many = int(scale * 100_000), int(scale * 1_000_000)
    few_us, many_us, each = medians(lambda: workloads.many_handles((few, many), budget_s))
    what = (
        f"Replace one of {few:,} or {many:,} handles, which cost the worker {each:.0f} bytes each"
    )
    yield growth(what, few_us, many_us)

    few, many = max(int(scale * 10), 2), max(int(scale * 100), 3)
    times = medians(lambda: [t for n in (few, many) for t in workloads.many_clients(n, budget_s)])
    yield growth(f"Hand over 4 KiB while {few} or {many} clients are idle", times[2], times[5])
    yield growth(f"Pass 4 KiB on in a circle of {few} or {many} processes", times[0], times[3])
    yield growth("The same circle with pickle", times[1], times[4])


def own_costs(budget_s: float) -> Iterator[Row]:
    size = int(min(budget_s, 1) * (1 << 30))
    import_us, allocated = workloads.wide_table(size, budget_s)
    what = f"Importing a table of {size >> 20:,} MiB and 100 columns"
    yield what, f"{import_us:,.0f} µs, and {allocated} bytes of new data"

    cpu, rss = costs.idle_worker(10 * budget_s)
    yield "An idle worker", f"{cpu:.1f}% of a core, and {rss:.0f} MiB"
    watched, alone = telemetry.stopped_subscriber(3 * budget_s)
    what = "A stopped subscriber, to `put` and `get` of 4 KiB"
    yield what, f"{watched / alone:.2f} times the time with none, which is {alone:.1f} µs"
    yield "`bridge top` beside a busy worker", f"{telemetry.top_cpu(10 * budget_s):.1f}% of a core"
    rate, lost, cpu = telemetry.trace_rate(60_000, 10 * budget_s)
    yield (
        f"`bridge trace` at {rate:,.0f} events a second",
        f"{cpu:.0f}% of a core, with {lost} lost",
    )

    mark_ns, drain_ns, deque_ns = recorder.python_costs(max(int(200_000 * budget_s), 1))
    yield "Recording an event from C++", f"{recorder.native_mark_ns():.0f} ns"
    yield "Recording one from Python", f"{mark_ns:.0f} ns, where a `deque` takes {deque_ns:.0f} ns"
    yield "Draining one from the recorder", f"{drain_ns:.0f} ns"
