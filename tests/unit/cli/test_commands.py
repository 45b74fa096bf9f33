import json
import os
import signal
import subprocess

import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.common import MiB
from tests.support.processes import BRIDGE, cli


@pytest.fixture
def start(stack):
    def run(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen([*BRIDGE, *arguments], **pipes, **options))
        stack.callback(process.kill)
        return process

    return run


def test_demo(tmp_path):
    result = cli("demo", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Verified") == 3
    for word in ("export   shared", "import   staged", "close", "PICKLE"):
        assert word in result.stdout


@pytest.mark.slow
def test_demo_on_a_given_worker_leaves_it_empty(worker, attached):
    assert cli("demo", "--endpoint", worker.endpoint).returncode == 0
    assert attached.stats() == bridge.Stats(0, 0, 256 * MiB, 1)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_watch(worker, attached, start, flags):
    watch = start("watch", "--endpoint", worker.endpoint, *flags)
    assert "Watching" in watch.stderr.readline()
    ref = attached.to_dlpack(np.zeros(3))
    line = watch.stdout.readline()
    if flags:
        assert json.loads(line)["metadata"]["ref"] == ref.ref
        worker.stop()
    else:
        assert line.split()[1:3] == ["export", "staged"]
        assert ref.ref in line
        watch.send_signal(signal.SIGINT)
    assert (watch.wait(20), watch.stderr.read()) == (0, "")


def test_watch_shows_names_and_channels(worker, client, start):
    (channel := client.channel("fra\x1bmes")).send(1)
    watch = start("watch", "--endpoint", worker.endpoint)
    assert "Watching" in watch.stderr.readline()
    client.put(1, name="model"), channel.receive()
    assert "name=model" in watch.stdout.readline()
    assert "channel=fra\\x1bmes" in watch.stdout.readline()


@pytest.mark.parametrize("command", ["health", "ls", "stop", "watch", "demo"])
def test_a_missing_worker_is_one_line(short_dir, command):
    result = cli(command, "--endpoint", f"ipc://{short_dir}/none")
    assert result.returncode == 1
    assert result.stderr.startswith("bridge: no worker is running")
    assert result.stderr.count("\n") == 1


def test_serve_takes_flags_then_variables_then_the_file(short_dir, tmp_path, start):
    endpoint = f"ipc://{short_dir}/b"
    (file := tmp_path / "bridge.toml").write_text(
        f'endpoint = "{endpoint}"\ncapacity = "1MiB"\n'
        "max_bytes = 1\narrow = false\ndlpack = false\n"
    )
    variables = {"BRIDGE_CAPACITY": "2MiB", "BRIDGE_MAX_BYTES": "4KiB"}
    flags = ["--config", file, "--capacity", "3MiB", "--dlpack"]
    worker = start("serve", *flags, env=os.environ | variables)
    assert "3 MiB" in worker.stdout.readline()
    with bridge.connect(endpoint) as client:
        assert client.stats().capacity_bytes == 3 * MiB
        assert client.to_dlpack(bytes(4096)).route == "staged"
        assert client.to_arrow(pa.array([1])).route == "inline"
        with pytest.raises(bridge.TooLarge):
            client.to_dlpack(bytes(4097))
    assert cli("stop", "--config", file, "--timeout-s", "20").returncode == 0
    assert os.listdir(short_dir) == []
    assert worker.wait(20) == 0


def test_serve_names_a_bad_setting(tmp_path):
    (file := tmp_path / "bridge.toml").write_text("capasity = 1\n")
    result = cli("serve", "--config", file)
    assert result.returncode == 1
    assert "'capasity'; the nearest valid one is 'capacity'" in result.stderr
