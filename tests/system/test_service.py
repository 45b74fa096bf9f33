"""What an operator relies on: versions, health, readiness, and the files in `deploy`."""

import ctypes
import os
import re
import resource
import shlex
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.common import keys
from bridge.common.endpoint import Endpoint
from bridge.supervisor.hangs import HangDetector
from bridge.telemetry.metrics import Metrics
from tests.support.common import ROOT, eventually
from tests.support.processes import BRIDGE, cli, crash, python, suspend
from tests.support.toolchains import need

PTRACE_SEIZE = 0x4206


def test_every_part_has_the_same_version():
    assert cli("--version").stdout == f"bridge {bridge.__version__}\n"
    assert metadata.version("zerocopy-bridge") == bridge.__version__
    assert f"VERSION {bridge.__version__} " in (ROOT / "native/CMakeLists.txt").read_text()
    assert f'version: "{bridge.__version__}"' in (ROOT / "clients/elixir/mix.exs").read_text()


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_help_has_a_short_flag(command):
    assert "Usage: bridge" in cli(*command, "-h").stdout


def health(endpoint, *flags):
    return cli("health", "--endpoint", endpoint, *flags)


def test_health(worker, attached):
    crash(worker)
    well = health(worker.endpoint, "--timeout-s", "20")
    assert (
        well.returncode == 0 and f"pid {worker.pid}" in well.stdout and "restarts 1" in well.stdout
    )
    value = Metrics(attached._connection.transport).registry.get_sample_value
    assert value("bridge_restarts_total") == 1
    paused = suspend(worker.pid)
    silent = health(worker.endpoint)
    paused.resume()
    assert silent.returncode == 1 and "did not answer in" in silent.stderr
    worker.stop()
    missing = health(worker.endpoint)
    assert missing.returncode == 1 and "no worker is running" in missing.stderr
    assert "above zero" in health(worker.endpoint, "--timeout-s", "nan").stderr


def test_a_hung_worker_is_restarted_and_its_log_says_where_it_was(serve, stack, tmp_path):
    public, secret = keys.create(f"{tmp_path}/both")
    own = {"listen": "tcp://127.0.0.1:0", "secret_key": secret, "authorized_keys": public}
    worker = serve(hang_timeout_s=2, **own)
    client, first = stack.enter_context(bridge.connect(worker.endpoint)), worker.pid
    client.put(np.arange(3), name="kept")
    os.rename(public, moved := f"{public}.moved")
    os.mkfifo(public)  # which blocks whoever opens it, as a dead network disk would
    with pytest.raises(bridge.WorkerUnavailable):
        bridge.connect(worker.listen, client_key=secret, worker_key=moved, timeout_s=0)
    os.replace(moved, public)
    eventually(lambda: worker.pid != first)
    assert client.get("kept").tolist() == [0, 1, 2] and client.stats().handles == 1
    log = Path(Endpoint.parse(worker.endpoint).log_path).read_text()
    assert "because it had hung for" in log and "in authorized" in log


def test_a_stopped_or_debugged_process_has_not_hung(stack, monkeypatch):
    process = stack.enter_context(subprocess.Popen(["sleep", "600"]))
    stack.callback(process.kill)
    seconds = iter(range(1000))
    monkeypatch.setattr("bridge.supervisor.hangs.monotonic", lambda: next(seconds))

    def hangs(*heartbeats):
        detector = HangDetector(process.pid, 3)
        return any(map(detector.has_hung, heartbeats))

    assert hangs(*[7] * 9) and not hangs(*[0] * 9) and not hangs(*range(1, 9))
    paused = suspend(process.pid)
    assert not hangs(*[7] * 9)
    paused.resume()
    assert hangs(*[7] * 9)
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, process.pid, None, None):
        pytest.skip("this system allows no debugger")
    assert not hangs(*[7] * 9)


@pytest.mark.slow
def test_so_the_supervisor_leaves_a_stopped_worker(serve):
    worker = serve(hang_timeout_s=2)
    paused = suspend(worker.pid)
    assert health(worker.endpoint, "--timeout-s", "5").returncode == 1
    paused.resume()
    assert "restarts 0" in health(worker.endpoint, "--timeout-s", "20").stdout


@pytest.fixture
def service(stack):
    def start(arguments, **options):
        process = subprocess.Popen([*BRIDGE, *arguments], stdout=subprocess.PIPE, **options)
        stack.enter_context(process), stack.callback(process.terminate)
        return process

    return start


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_units_command_says_when_it_is_ready(service, stack, short_dir, is_abstract):
    (line,) = re.findall(r"(?m)^ExecStart=\S+ (.*)", (ROOT / "deploy/bridge.service").read_text())
    arguments = shlex.split(re.sub(r"\$\{\w+_DIRECTORY}", short_dir, line))
    manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind("\0" * is_abstract + f"{short_dir}/notify")
    manager.settimeout(60)
    environ = os.environ | {"NOTIFY_SOCKET": "@" * is_abstract + f"{short_dir}/notify"}
    process = service(arguments, env=environ)
    assert manager.recv(4096).startswith(b"READY=1\n")
    assert bridge.connect(f"{short_dir}/main").put(1, name="x", persist=True)
    process.terminate()
    assert process.wait(20) == 0


@pytest.mark.slow
def test_systemd_accepts_the_unit(tmp_path):
    need("systemd-analyze", "systemd-analyze", "--version")
    text = (ROOT / "deploy/bridge.service").read_text()

    def verify(text):
        (unit := tmp_path / "bridge.service").write_text(text)
        result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
        return result.returncode, [line for line in result.stderr.splitlines() if "bridge" in line]

    installed = text.replace("/opt/bridge/bin", os.path.dirname(sys.executable))
    assert verify(installed) == (0, []) != verify(installed.replace("KillMode", "KillMood"))


@pytest.mark.slow
def test_the_manifest_is_valid_and_its_commands_work(service, short_dir):
    validator, yaml = map(pytest.importorskip, ("kubernetes_validate", "yaml"))
    pod = yaml.safe_load((ROOT / "deploy/kubernetes.yaml").read_text())
    validator.validate(pod, "1.33", strict=True)
    (sidecar,) = pod["spec"]["initContainers"]
    environ = os.environ | {"BRIDGE_ENDPOINT": f"{short_dir}/main"}
    probes = [sidecar[name]["exec"]["command"][1:] for name in ("startupProbe", "livenessProbe")]
    assert [cli(*probe, env=environ).returncode for probe in probes] == [1, 1]
    service(sidecar["command"][1:], env=environ)
    eventually(lambda: all(cli(*probe, env=environ).returncode == 0 for probe in probes))


def test_a_small_worker_and_its_client_fit_4_gb_of_address_space(service, short_dir):
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))}
    process = service(["serve", "--capacity", "256MiB", "--endpoint", f"{short_dir}/b"], **limit)
    assert process.stdout.readline().startswith(b"Serving")
    code = f"""
        import bridge, numpy
        client = bridge.connect("{short_dir}/b")
        print(client.put(numpy.ones(200 << 20, "u1")).route)
    """
    assert (
        python(code, **limit, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}).stdout == "staged\n"
    )
