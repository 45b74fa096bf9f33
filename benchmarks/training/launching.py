"""Runs the job once, with two ranks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import bridge
from benchmarks.total_memory import total_mib

_ROOT = Path(__file__).parents[2]
_MOUNT = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
SMALL_SHM = ("unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT, "sh")


class Result(NamedTuple):
    memory_mib: float
    losses: list[float]
    first_batch_s: float
    samples_per_s: float
    loading_s: float


class JobFailed(Exception):
    """It has what the job wrote to its standard error."""


def can_shrink_shm() -> bool:
    try:
        return not subprocess.run([*SMALL_SHM, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def launch(
    folder: Path, start_method: str, uses_bridge: bool, prefix: tuple[str, ...] = ()
) -> Result:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", "benchmarks.training.job", str(folder), start_method]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        if uses_bridge:
            environment["BRIDGE_ENDPOINT"] = stack.enter_context(bridge.serve()).endpoint
            command.append("--bridge")
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipe = subprocess.PIPE
        job = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, cwd=_ROOT, env=environment, text=True
        )
        stack.enter_context(job)
        stack.callback(job.terminate)
        assert job.stdout
        has_paused = bool(job.stdout.readline())
        memory_mib = total_mib() if has_paused else 0.0
        output, _ = job.communicate("\n")
        if job.returncode:
            errors.seek(0)
            raise JobFailed(errors.read())
    return Result(memory_mib, **json.loads(output))
