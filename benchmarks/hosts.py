"""A Dask cluster whose hosts each have their own network, processes and runtime directory.

The scheduler and the caller are on one more host, and a switch joins them. It all runs inside
`benchmarks.isolated`, so this machine's own network is left alone.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import isolated

_SCHEDULER = "10.77.0.254"
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A line of input says that the link is there, and each further one has a Dask worker's options.
# The host ends with its input, as it does if the caller dies.
_BOOT = """
set -e
mount -t tmpfs tmpfs "$BRIDGE_RUNTIME_DIR"
echo && read _
ip link set lo up && ip address add "$ADDRESS/24" dev eth0 && ip link set eth0 up
while read options; do "$@" $options & done
"""
_QUIET = {
    "DASK_LOGGING__DISTRIBUTED": "critical",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "OMP_NUM_THREADS": "1",
}


def why_not() -> str | None:
    """What this system lacks for such a cluster, if anything."""
    needs = [
        "ip link add switch type bridge",
        "ip link add one type veth peer name two",
        "tc qdisc add dev one root tbf rate 1mbit burst 1mb latency 1ms",
        " ".join([*_UNSHARE, "true"]),
    ]
    if not (prefix := isolated.prefix()):
        return "this system allows no network namespace"
    tried = subprocess.run([*prefix, "sh", "-ec", "\n".join(needs)], capture_output=True, text=True)
    return f"this system allows no virtual hosts: {tried.stderr}" if tried.returncode else None


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Host:
    def __init__(self, number: int, worker: list[str], folder: str) -> None:
        self.name, self._port = f"host{number}", f"port{number}"
        self.address = f"10.77.0.{number + 1}"
        self.workers: list[str] = []  # their names
        self._process = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", _BOOT, "sh", *worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _QUIET | {"ADDRESS": self.address, "BRIDGE_RUNTIME_DIR": folder},
        )
        assert self._process.stdin and self._process.stdout and self._process.stdout.readline()
        _run(f"ip link add {self._port} type veth peer name eth0 netns {self._process.pid}")
        _run(f"ip link set {self._port} master switch up")
        self._tell("")

    def start_worker(self, *options: str, name: str = "") -> str:
        """Gives its name at once, before it has joined the cluster."""
        self.workers.append(name or f"{self.name}-{len(self.workers) + 1}")
        own = options or ("--no-nanny", f"--host={self.address}")
        self._tell(" ".join([f"--name={self.workers[-1]}", *own]))
        return self.workers[-1]

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    @property
    def processes(self) -> list[psutil.Process]:
        return list(psutil.Process(self._process.pid).children(recursive=True))

    @property
    def sent_bytes(self) -> int:
        return int(psutil.net_io_counters(pernic=True)[self._port].bytes_recv)

    @property
    def received_bytes(self) -> int:
        return int(psutil.net_io_counters(pernic=True)[self._port].bytes_sent)

    def limit_download(self, rate: str | None) -> None:
        """Such as `80mbit`."""
        shape = f"tbf rate {rate} burst 256kb latency 50ms" if rate else "pfifo"
        _run(f"tc qdisc replace dev {self._port} root {shape}")

    def cut(self) -> None:
        """Its packets are lost from now on, and nobody is told."""
        _run(f"ip link set {self._port} nomaster")

    def mend(self) -> None:
        _run(f"ip link set {self._port} master switch")

    def kill(self) -> None:
        with self._process:
            self._process.kill()
        subprocess.run(["ip", "link", "delete", self._port], capture_output=True)


class Gauge:
    """Reads the memory of the processes that a host has now, quickly enough to see a peak."""

    def __init__(self, host: Host) -> None:
        self._processes = host.processes
        links = (link for own in self._processes for link in Path(f"/proc/{own.pid}/fd").iterdir())
        segments = (link for link in links if str(link.resolve()).startswith("/memfd:"))
        self._segments = {link.stat().st_ino: link for link in segments}

    def read_bytes(self) -> int:
        """Their private pages, and each shared page once, whether or not it is mapped."""
        usages = (process.memory_info() for process in self._processes)
        private_bytes = sum(usage.rss - usage.shared for usage in usages)
        return int(
            private_bytes + sum(own.stat().st_blocks * 512 for own in self._segments.values())
        )


@contextmanager
def cluster(processes: Sequence[int], tls: bool = False) -> Iterator[tuple[Any, list[Host]]]:
    """Gives a client, and a host with each of those numbers of Dask workers."""
    from distributed import Client, Security

    isolated.require()
    with ExitStack() as stack:
        _run("ip link add switch type bridge")
        stack.callback(_run, "ip link delete switch")
        _run(f"ip address add {_SCHEDULER}/24 dev switch")
        _run("ip link set switch address 02:00:00:00:00:01 up")  # or it changes with its ports
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (runtime := folder / "run").mkdir()
        security: Any = Security
        flags, scheme, keys = [], "tls" if tls else "tcp", None
        if tls:
            keys = security.temporary()
            (both := folder / "tls.pem").write_text(keys.tls_worker_key + keys.tls_worker_cert)
            flags = [f"--tls-{flag}={both}" for flag in ("ca-file", "cert", "key")]
        url, dask = f"{scheme}://{_SCHEDULER}:8786", [sys.executable, "-m", "dask"]
        scheduler = subprocess.Popen(
            [*dask, "scheduler", "--host", url, "--no-dashboard", *flags], env=os.environ | _QUIET
        )
        stack.enter_context(scheduler)
        stack.callback(scheduler.kill)
        worker = [*dask, "worker", url, "--no-dashboard", *flags]
        worker += ["--nthreads=1", "--memory-limit=0", f"--local-directory={runtime}"]
        hosts = []
        for number, count in enumerate(processes):
            hosts.append(Host(number, worker, str(runtime)))
            stack.callback(hosts[-1].kill)
            for _ in range(count):
                hosts[-1].start_worker()
        connect: Any = Client
        client = connect(url, timeout=120, security=keys)
        try:
            if any(processes):
                client.wait_for_workers(sum(processes), 180)
            yield client, hosts
        finally:
            with suppress(TimeoutError):
                client.close(5)
