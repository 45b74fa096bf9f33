"""Runs every system in turn, several times over, and prints the tables of the docs."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks import costs, recorder
from benchmarks.systems import SYSTEMS
from benchmarks.tables import print_table

# The case, the peer, and the most that Bridge's time may be as a share of the peer's.
TARGETS = [
    ("64 MiB copy", "Floor", 1.25),
    ("64 MiB copy", "SharedMemory", 0.1),
    ("64 MiB copy", "Torch", 0.1),
    ("64 MiB copy", "Pyzmq", 0.1),
    ("4 KiB copy", "Plasma", 1.0),
    ("4 KiB in place", "Plasma", 1.0),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--plasma-python", help="an interpreter with pyarrow 11 and NumPy 1")
    parser.add_argument("--rounds", type=int, default=5, help="times that each system is run")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case in each round")
    options = parser.parse_args()

    interpreters = dict.fromkeys(SYSTEMS, sys.executable) | {"Plasma": options.plasma_python}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):  # in turns, so that a noisy minute hits them all alike
        for name, python in interpreters.items():
            if python:
                print(f"Measuring {name}", file=sys.stderr)
                command = [python, "-W", "ignore", "-m", "benchmarks.measure", name]
                output = subprocess.check_output([*command, str(options.seconds)])
                for case, microseconds in json.loads(output).items():
                    samples[name][case].append(microseconds)
    times = {
        name: {case: statistics.median(values) for case, values in cases.items()}
        for name, cases in samples.items()
    }

    cases = list(times["Bridge"])
    print(f"Median microseconds for one hand-off, on {len(os.sched_getaffinity(0))} cores:\n")
    print_table(
        ["System", *cases],
        [
            [name, *(f"{row[c]:,.0f}" if c in row else "" for c in cases)]
            for name, row in times.items()
        ],
    )
    rows = []
    for case, peer, most in TARGETS:
        if peer in times:
            share = times["Bridge"][case] / times[peer][case]
            measured = f"{share:.3f} ({1 / share:.1f}x as fast)"
            rows.append([f"{case}, over {peer}'s time", f"{most} or less", measured, share <= most])
    cpu, rss = costs.idle_worker(10 * options.seconds)
    rows.append(["Idle worker, CPU", "under 1%", f"{cpu:.1f}%", cpu < 1])
    rows.append(["Idle worker, memory", "under 60 MiB", f"{rss:.0f} MiB", rss < 60])
    native_ns = recorder.native_mark_ns()
    mark_ns, drain_ns, deque_ns = recorder.python_costs(max(int(200_000 * options.seconds), 1))
    measured = f"{native_ns:.0f} ns ({mark_ns:.0f} from Python, where a deque takes {deque_ns:.0f})"
    rows.append(["A host mark, natively", "under 1,000 ns", measured, native_ns < 1000])
    measured = f"{1000 / drain_ns:.1f} million a second"
    rows.append(["Draining events", "1 million a second", measured, drain_ns <= 1000])
    print_table(
        ["Measure", "Target", "Measured", "Result"],
        [[*cells, "met" if met else "missed"] for *cells, met in rows],
    )
    profile = costs.staged_profile(20 * options.rounds)
    print_table(
        ["Step, 64 MiB staged", "Microseconds"], [[k, f"{v:,.0f}"] for k, v in profile.items()]
    )


if __name__ == "__main__":
    main()
