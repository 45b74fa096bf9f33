"""Runs `port.exs`."""

import os
import subprocess
import sys
from pathlib import Path

import bridge

_HERE = Path(__file__).parent


def import_and_port(rounds: int) -> list[float]:
    with bridge.serve(capacity="1GiB") as worker:
        output = subprocess.check_output(
            ["mix", "run", _HERE / "port.exs", sys.executable, str(rounds)],
            cwd=_HERE.parent / "clients/elixir",
            env=os.environ | {"BRIDGE_ENDPOINT": worker.endpoint},
        )
    return [float(word) for word in output.split()[-2:]]
