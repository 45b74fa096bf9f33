"""Runs every system in turn, several times over, and prints the tables of the docs."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import chart, copies, costs, targets
from benchmarks.systems import SYSTEMS
from benchmarks.tables import markdown, put_in

Runs = dict[str, list[dict[str, dict[str, float]]]]  # by system, round, case and figure

_HEADLINE = {
    "Bridge, written in place": ("Bridge", "in place"),
    "Bridge, from an existing array": ("Bridge", "copy"),
    "Bare shared memory and a pipe, from an existing array": ("Floor", "copy"),
    "Plasma, from an existing array": ("Plasma", "copy"),
    "`multiprocessing.shared_memory`, from an existing array": ("SharedMemory", "copy"),
    "Pickle over a pipe": ("Pickle", "copy"),
}


def _run_systems(plasma_python: str | None, rounds: int, seconds: float) -> Runs:
    interpreters = dict.fromkeys(SYSTEMS, sys.executable) | {"Plasma": plasma_python}
    runs: Runs = {}
    for _ in range(rounds):  # in turns, so that a noisy minute hits them all alike
        for name, python in interpreters.items():
            if python:
                print(f"Measuring {name}", file=sys.stderr)
                command = [python, "-W", "ignore", "-m", "benchmarks.measure", name, str(seconds)]
                runs.setdefault(name, []).append(json.loads(subprocess.check_output(command)))
    return runs


def _medians(runs: Runs, figure: str) -> dict[str, dict[str, float]]:
    return {
        name: {case: statistics.median(run[case][figure] for run in own) for case in own[0]}
        for name, own in runs.items()
    }


def _tables(runs: Runs, rounds: int, seconds: float) -> dict[str, str]:
    p50, p99, first, cpu, mib = (_medians(runs, f) for f in ("p50", "p99", "first", "cpu", "mib"))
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
    verdicts = [
        [*cells, "met" if met else "missed"]
        for *cells, met in (*targets.hand_offs(p50), *targets.others(rounds, seconds))
    ]
    profile, methods = costs.profile(seconds), copies.methods(seconds / 4)
    headline = [
        [label, *(f"{p50[name][f'{size} {mode}']:,.0f} µs" for size in ("4 KiB", "64 MiB"))]
        for label, (name, mode) in _HEADLINE.items()
        if name in p50
    ]
    return {
        "times": markdown(["System", *cases], times),
        "targets": markdown(["Measure", "Target", "Measured", "Result"], verdicts),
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
    parser.add_argument("--rounds", type=int, default=5, help="times that each system is run")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case in each round")
    parser.add_argument(
        "--write", nargs="?", const=".", type=Path, help="also update the docs in this checkout"
    )
    options = parser.parse_args()
    runs = _run_systems(options.plasma_python, options.rounds, options.seconds)
    tables = _tables(runs, options.rounds, options.seconds)
    print(*(f"{name}:\n\n{table}" for name, table in tables.items()), sep="\n")
    if options.write:
        for page in ("README.md", "docs/performance.md"):
            put_in(options.write / page, tables)
        chart.draw(_medians(runs, "p50"), options.write / "docs/handoff.svg")


if __name__ == "__main__":
    main()
