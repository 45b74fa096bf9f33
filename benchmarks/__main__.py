"""Runs every system in turn, several times over, and prints the tables of the docs."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks import chart, comparisons, copies, costs, isolated
from benchmarks.measure import SIZES
from benchmarks.systems import SYSTEMS
from benchmarks.tables import markdown, put_in

Turns = list[dict[str, float]]
Runs = dict[str, dict[str, Turns]]  # by system and case

_HEADLINE = {
    "Bridge, written in place": ("Bridge", "in place"),
    "Bridge, written in place, opened in PyTorch": ("BridgeTorch", "in place"),
    "Bridge, from an existing array": ("Bridge", "copy"),
    "Bridge, from an existing array, opened in PyTorch": ("BridgeTorch", "copy"),
    "iceoryx2, from an existing array": ("Iceoryx2", "copy"),
    "Ray": ("Ray", "copy"),
    "`torch.multiprocessing`": ("Torch", "copy"),
}


def _python_for(name: str, plasma_python: str | None) -> list[str] | None:
    """None for a system that cannot run here."""
    if name == "Plasma":
        return [plasma_python] if plasma_python else None
    if name != "Ray":
        return [sys.executable]
    if find_spec("ray") and (prefix := isolated.prefix()):
        return [*prefix, sys.executable]
    print("Leaving Ray out: it needs its package and a network namespace", file=sys.stderr)
    return None


def _run_systems(plasma_python: str | None, turns: int, turn_s: float) -> Runs:
    """In short turns, since a shared machine's speed changes from one second to the next."""
    runs: Runs = {}
    with ExitStack() as stack:
        pipes = {}
        for name in SYSTEMS:
            if python := _python_for(name, plasma_python):
                command = [*python, "-W", "ignore", "-m", "benchmarks.measure", name]
                child = stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))
                assert child.stdin and child.stdout and child.stdout.readline() == "ready\n"
                pipes[name] = child.stdin, child.stdout
        for mode, size, _, name in product(("copy", "in place"), SIZES, range(turns), pipes):
            if mode == "copy" or SYSTEMS[name].allocates:
                requests, replies = pipes[name]
                print(json.dumps([SIZES[size], mode != "copy", turn_s]), file=requests, flush=True)
                figures = json.loads(replies.readline())
                runs.setdefault(name, {}).setdefault(f"{size} {mode}", []).append(figures)
    return runs


def _summary(runs: Runs, of: Callable[[Turns], float]) -> dict[str, dict[str, float]]:
    return {name: {case: of(turns) for case, turns in own.items()} for name, own in runs.items()}


def _medians(runs: Runs, figure: str) -> dict[str, dict[str, float]]:
    return _summary(runs, lambda turns: statistics.median(turn[figure] for turn in turns))


def _tables(runs: Runs, rounds: int, seconds: float, elixir: bool) -> dict[str, str]:
    p50, p99, mib = (_medians(runs, figure) for figure in ("p50", "p99", "mib"))
    first = _summary(runs, lambda turns: turns[0]["first"])
    cpu = _summary(runs, lambda ts: 1e6 * sum(t["cpu_s"] for t in ts) / sum(t["count"] for t in ts))
    cases = list(p50["Bridge"])
    times = [
        [name, *(f"{row[c]:,.0f} / {p99[name][c]:,.0f}" if c in row else "" for c in cases)]
        for name, row in p50.items()
    ]
    ends = ("4 KiB copy", "64 MiB copy")
    headings = [f"{what}, {case[:-5]}" for what in ("First use", "CPU") for case in ends]
    overheads = [
        [name, *(figure[name][c] for figure in (first, cpu) for c in ends), mib[name][ends[1]]]
        for name in p50
    ]
    workloads = list(comparisons.against_peers(rounds, seconds, elixir))
    scaling, own = list(comparisons.at_scale(rounds, seconds)), list(comparisons.own_costs(seconds))
    profile, methods = costs.profile(seconds), copies.methods(seconds / 4)
    headline = [
        [label, *(f"{p50[name][f'{size} {mode}']:,.0f} µs" for size in ("4 KiB", "64 MiB"))]
        for label, (name, mode) in _HEADLINE.items()
        if name in p50
    ]
    beside = ["Workload", "Peer", "Bridge's time", "The peer's", "Speed-up"]
    return {
        "times": markdown(["System", *cases], times),
        "workloads": markdown(beside, workloads),
        "values": markdown(beside, list(comparisons.of_values(_python_for("Ray", None), seconds))),
        "scaling": markdown(["Workload", "With few", "With many", "Ratio"], scaling),
        "costs": markdown(["What", "Cost"], own),
        "overheads": markdown(["System", *headings, "Memory, MiB"], overheads),
        "profile": markdown(
            ["Step", "4 KiB", "64 MiB"],
            [[step, *(f"{t:,.1f}" for t in row)] for step, row in profile.items()],
        ),
        "copies": markdown(
            ["Copy", *(f"{size} MiB" for size in copies.SIZES_MIB)],
            [[name, *row] for name, row in methods.items()],
        ),
        "headline": markdown(["", "4 KiB", "64 MiB"], headline),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--plasma-python", help="an interpreter with pyarrow 11, NumPy 1 and psutil"
    )
    parser.add_argument("--elixir", action="store_true", help="also build and time that client")
    parser.add_argument(
        "--rounds", type=int, default=5, help="for each workload; squared, the turns"
    )
    parser.add_argument("--seconds", type=float, default=1.0, help="for a workload's round")
    parser.add_argument(
        "--write", nargs="?", const=".", type=Path, help="also update the docs in this checkout"
    )
    options = parser.parse_args()
    print("Measuring. This takes about 20 minutes by default.", file=sys.stderr)
    runs = _run_systems(options.plasma_python, options.rounds**2, options.seconds / 12)
    tables = _tables(runs, options.rounds, options.seconds, options.elixir)
    print(*(f"{name}:\n\n{table}" for name, table in tables.items()), sep="\n")
    if options.write:
        for page in ("README.md", "docs/performance.md"):
            put_in(options.write / page, tables)
        chart.draw(_medians(runs, "p50"), options.write / "docs/handoff.svg")


if __name__ == "__main__":
    main()
