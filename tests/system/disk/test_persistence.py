"""Persisted values outlast the service, whole, whatever happens to it or to their files."""

import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import bridge
from bridge.integrations.torch import load_module
from tests.support.common import MiB, eventually
from tests.support.disk import bytes_on_disk, flip_byte, is_noise, noise, small_disk
from tests.support.processes import cli, crash, kill, kill_service
from tests.support.values import assert_exact
from tests.system.disk import stored_objects
from tests.system.disk.stored import METADATA, VALUES


def value_files(data):
    return sorted(data.glob("values/*.value"), key=lambda path: int(path.stem))


def assert_all_there(client):
    assert client.names() == sorted(VALUES)
    for name, value in VALUES.items():
        found = client.get(name)
        assert_exact(*((list(found), list(value)) if name == "records" else (found, value)))
        assert client.lookup(name).metadata == METADATA


@pytest.mark.parametrize("end", [bridge.Worker.stop, kill_service])
def test_values_are_there_after_a_restart(start, connect, data, end):
    client = connect(worker := start())
    for name, value in VALUES.items():
        client.put("first", name=name, persist=True)
        client.put(value, name=name, metadata=METADATA, persist=True)
    client.put(1, name="passing")
    end(worker)
    worker = start()
    assert_all_there(client)
    crash(worker)
    assert_all_there(client)
    eventually(lambda: len(list(data.glob("values/[0-9]*"))) == len(VALUES))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (data, *data.rglob("*"))} == {
        0o600,
        0o700,
    }


@pytest.mark.parametrize("has_catalog", [True, False])
def test_the_first_version_of_the_format_opens(start, connect, data, has_catalog):
    shutil.copytree(Path(__file__).with_name("version_1"), data)
    if not has_catalog:
        (data / "values/catalog.sqlite").unlink()
    assert_all_there(connect(start()))


def test_the_first_versions_objects_and_modules_open(start, stack, data):
    shutil.copytree(Path(__file__).with_name("version_1_objects"), data)
    client = stack.enter_context(bridge.connect(start().endpoint, pickle=True))
    original, x = stored_objects.make_model(), torch.ones(2, 4)
    with torch.device("meta"):
        empty = stored_objects.Folding()
    for model in (load_module(client, empty, "module"), client.get("pickled module")):
        assert torch.equal(model(x), original(x))
        assert model.head.weight is model.linear.weight
    for name, value in stored_objects.VALUES.items():
        assert_exact(client.get(name), value)
    assert_exact(vars(client.get("pickle")), vars(stored_objects.PICKLED))


def test_get_or_put_accepts_what_the_first_version_stored(start, connect, data):
    shutil.copytree(Path(__file__).with_name("version_1"), data)
    client = connect(start())
    for version in (None, METADATA["version"]):
        found = client.get_or_put("tensor", lambda: 1 / 0, version=version, persist=True)
        assert_exact(found, VALUES["tensor"])


def test_what_was_closed_or_replaced_does_not_come_back(start, connect):
    client = connect(worker := start())
    ends = [
        lambda ref: client.close(ref),
        lambda ref: client.close("x"),
        lambda ref: client.get(ref, take=True),
        lambda ref: client.put(2, name="x", persist=False),
    ]
    for end in ends:
        end(client.put(noise(0), name="x", persist=True))
        kill_service(worker)
        worker = start()
        assert client.names() == []


def test_a_slice_and_a_shared_block_outlast_the_value_that_they_came_from(start, stack, data):
    client = stack.enter_context(bridge.connect((worker := start()).endpoint))
    client.put(noise(1), name="whole", persist=True)
    client.put(client.get("whole")[8:], name="slice", persist=True)
    alias = client.put(client.get("whole"))
    rest = [client.put(noise(n)) for n in range(80)]
    client.close("whole")
    crash(worker)
    assert is_noise(client.get(alias), 1) and is_noise(client.get(rest[0]), 0)
    eventually(lambda: len(list(data.glob("values/[0-9]*"))) == 1)
    worker.stop(), start()
    assert (client.get("slice") == noise(1)[8:]).all()


def test_more_than_the_capacity_is_on_disk_only_once(start, connect, data):
    client = connect(start())
    for seed in range(48):
        client.put(noise(seed, MiB - 3), name=str(seed), persist=True)
    assert all(is_noise(client.get(str(seed)), seed) for seed in range(48))
    assert bytes_on_disk(data) < 49 * MiB


def test_get_or_put_builds_once_for_good(start, connect):
    client = connect(worker := start())
    client.put(1, name="early")
    assert client.get_or_put("early", lambda: 2, persist=True) == 1
    built = client.get_or_put("x", lambda: os.urandom(8), version="a", persist=True)
    worker.stop(), start()
    assert client.get("early") == 1
    assert client.get_or_put("x", lambda: os.urandom(8), version="a") == built
    assert client.get_or_put("x", lambda: 4, version="a") == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "needs a name"), ({"name": "x", "ttl_s": 1}, "ttl_s"), ({"name": "x"}, "data_dir")],
)
def test_what_cannot_be_persisted_is_refused(any_client, options, cause):
    with pytest.raises(bridge.BadRequest, match=cause):
        any_client.put(1, persist=True, **options)


@pytest.mark.parametrize("limit", ["disk_capacity", "No space left"])
def test_a_full_disk_is_named_and_loses_nothing(start, connect, data, stack, limit):
    if limit != "disk_capacity":
        stack.enter_context(small_disk(data, "3m"))
    client = connect(worker := start(disk_capacity="3MiB" if limit == "disk_capacity" else "1GiB"))
    client.put(noise(1, 2 * MiB), name="x", persist=True)
    with pytest.raises(bridge.CapacityExceeded, match=limit):
        client.put(noise(2, 2 * MiB), name="x", persist=True)
    assert is_noise(client.get("x"), 1) and client.stats().handles == 1
    worker.stop(), start(disk_capacity="3MiB")
    assert is_noise(client.get("x", take=True), 1)
    client.put(noise(2, 2 * MiB), name="x", persist=True)


DAMAGE = {
    "flipped": lambda path: flip_byte(path, 5000),
    "cut": lambda path: os.truncate(path, 5000),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
}


def test_a_damaged_file_fails_its_name_alone(start, connect, data):
    client = connect(worker := start())
    for name in (*DAMAGE, "whole"):
        client.put(noise(1), name=name, persist=True)
    worker.stop()
    for damage, path in zip(DAMAGE.values(), value_files(data), strict=False):
        damage(path)
    worker = start()
    for name in DAMAGE:
        with pytest.raises(bridge.StorageError, match=rf"'{name}'.*\.value"):
            client.get(name)
    assert is_noise(client.get("whole"), 1)
    with pytest.warns(RuntimeWarning, match="built again"):
        assert client.get_or_put("cut", lambda: 5, persist=True) == 5
    list(map(client.close, ("flipped", "emptied", "removed")))
    worker.stop(), start()
    assert client.names() == ["cut", "whole"] and client.get("cut") == 5


def test_a_damaged_catalog_loses_nothing(start, connect, data):
    def spoil_rows(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE trailers SET trailer = CAST(x'00' || trailer AS BLOB)")

    client = connect(worker := start())
    client.put(noise(1), name="x", persist=True)
    for damage in (spoil_rows, lambda path: path.write_bytes(noise(0, 9999)), *DAMAGE.values()):
        worker.stop()
        damage(data / "values/catalog.sqlite")
        worker = start()
        assert is_noise(client.get("x"), 1)


def test_a_later_format_is_refused_and_left_alone(start, data):
    shutil.copytree(Path(__file__).with_name("version_1"), data)
    later = value_files(data)[0].read_bytes()[:-12] + b"\2\0\0\0BRIDGEv\n"
    (path := data / "values/99.value").write_bytes(later)
    with pytest.raises(bridge.WorkerUnavailable, match="version 2 of the format"):
        start()
    assert path.read_bytes() == later and len(value_files(data)) == len(VALUES) + 1


def test_a_folder_that_cannot_be_used_is_named(start, serve, data):
    start()
    with pytest.raises(bridge.BadRequest, match="in use by another worker"):
        serve(data_dir=data)
    with pytest.raises(bridge.StorageError, match=r"data_dir.*lock"):
        serve(data_dir=data / "values/lock")
    with pytest.raises(bridge.BadRequest, match="without a data_dir"):
        serve(disk_capacity="1GiB")


def test_the_command_persists_a_file(start, connect, tmp_path):
    np.save(tmp_path / "x.npy", noise(1))
    worker = start()
    cli("put", tmp_path / "x.npy", "--name", "x", "--persist", "--endpoint", worker.endpoint)
    worker.stop()
    assert is_noise(connect(start()).get("x"), 1)


# A service that dies each time it first reaches a line of the code that writes. It kills either the
# worker alone, or first the supervisor.
DYING = """
import os, sys, threading
from bridge.common import config
from bridge.common.endpoint import Endpoint
from bridge.supervisor import watch
from bridge.worker.disk import disk
from bridge.worker.net import loop
path, data, victim = sys.argv[1:]
FILES = ["catalog", "files", "value_file"]
FILES += ["persistence", "registry", "names", "objects"] * (victim == "worker")
FILES, run = tuple(f"/{name}.py" for name in FILES), loop._Loop.run

def dying(self):
    seen, file = set(open(path + ".seen").read().split()), open(path + ".seen", "a", buffering=1)
    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(FILES):
            return None
        if (line := f"{frame.f_code.co_filename}:{frame.f_lineno}") not in seen:
            print(line, file=file)
            os.kill(os.getppid() if victim == "service" else os.getpid(), 9)
            os._exit(9)
        return trace
    sys.settrace(trace), threading.settrace(trace)
    return run(self)

loop._Loop.run, watch._MOST_BACKOFF_S = dying, 0
settings = config.Settings(max_restarts=10**6, capacity=16 << 20, data_dir=data)
watch.run(Endpoint.parse(path), settings, lambda _: print(flush=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "service"])
def test_a_kill_at_any_line_leaves_the_old_version_or_the_new(
    victim, short_dir, data, stack, monkeypatch
):
    monkeypatch.setattr("bridge.wire.transport._SLICE_MS", 5)
    monkeypatch.setattr("bridge.client.attach._TRIES", 1000)
    (seen := Path(f"{(path := f'{short_dir}/b')}.seen")).touch()
    possible, version, deaths = {None}, 0, -1
    while deaths < (deaths := len(seen.read_text().splitlines())):
        command = [sys.executable, "-c", DYING, path, data, victim]
        service = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(service.kill), service.stdout.readline()
        with suppress(*[bridge.WorkerUnavailable] * (victim == "service")):
            for enabled in (True, False):
                with bridge.connect(path, enabled=enabled, timeout_s=100) as client:
                    found = client.get("x") if client.names() else (None, noise(0))
                    assert found[0] in possible and is_noise(found[1], found[0] or 0)
                    for step in (version + 1, None, version + 2, version + 3):
                        possible.add(step)
                        if step is None:
                            client.close("x")
                        else:
                            client.put((version := step, noise(step)), name="x", persist=True)
                        possible = {step}
                        assert client.names() == ["x"] * bool(step)
        with suppress(psutil.NoSuchProcess):
            kill(service.pid)
    assert deaths > (150 if victim == "worker" else 25) and possible == {version}
