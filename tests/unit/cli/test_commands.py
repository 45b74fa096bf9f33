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

HOSTILE = "[bold]x\x1b[2J\nnext\u202e"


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


def test_ls_for_people_keeps_text_as_text(worker, attached):
    ref = attached.to_dlpack(np.zeros((2, 512), "f4"), owner=HOSTILE, metadata={"k": HOSTILE})
    attached.to_arrow(pa.table({"a": [1]}), ttl_s=500)
    lines = cli("ls", "--endpoint", worker.endpoint).stdout.splitlines()
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    (row,) = [line for line in lines if line.startswith(ref.ref)]
    for cell in (
        "float32[2x512]",
        "4 KiB",
        "staged",
        r"[bold]x\x1b[2J\nnext\u202e",
        str(os.getpid()),
    ):
        assert cell in row
    assert lines[-1].startswith("handles: 2, clients: 1,")


def test_ls_json_lists_every_handle(worker, attached):
    refs = [attached.to_dlpack(b"x", owner=HOSTILE) for _ in range(2500)]
    listed = json.loads(
        cli("ls", "--json", env=os.environ | {"BRIDGE_ENDPOINT": worker.endpoint}).stdout
    )
    assert sorted(refs, key=lambda ref: ref.ref) == [bridge.Ref.from_map(item) for item in listed]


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


@pytest.mark.parametrize("command", ["ls", "stop", "watch", "demo"])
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


def test_ls_shows_names_and_channels(worker, attached):
    attached.put([1], name="we\x1bights")
    channels = [attached.channel("camera", group="log", depth=3), attached.channel("done")]
    channels[0].send(1), channels[1].finish()

    def ls(*flags):
        return cli("ls", "--endpoint", worker.endpoint, *flags).stdout

    rows = [line.split() for line in ls().splitlines()]
    assert [row[-1] for row in rows if "tree" in row] in (
        ["we\\x1bights", "-"],
        ["-", "we\\x1bights"],
    )
    assert ["camera", "log", "1/3", "block", "1", "open", "-", *"0000"] in rows
    assert ["done", "-", "0/8", "block", "0", "finished", "-", *"0000"] in rows
    assert {entry["name"] for entry in json.loads(ls("--json"))} == {"we\x1bights", None}
    assert [c["groups"][0]["queued"] for c in json.loads(ls("--json", "--channels"))] == [1, 0]
