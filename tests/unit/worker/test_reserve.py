"""The `reserve` setting, which keeps part of the arena in memory."""

import numpy as np
import pytest

import bridge
from bridge._native import SharedMemory
from bridge.worker.store.host import IDLE_PAGES_S, make_resident
from tests.support.common import MiB, eventually
from tests.support.observe import resident_bytes
from tests.support.processes import cli, crash


@pytest.mark.parametrize("source", ["keyword", "variable", "file", "nowhere"])
def test_it_is_in_memory_before_any_client_comes(serve, source, monkeypatch, tmp_path):
    (file := tmp_path / "b.toml").write_text('reserve = "32MiB"')
    if source == "variable":
        monkeypatch.setenv("BRIDGE_RESERVE", "32MiB")
    worker = serve(**{"keyword": {"reserve": "32MiB"}, "file": {"config": file}}.get(source, {}))
    assert resident_bytes(worker.pid) == (0 if source == "nowhere" else 32 * MiB)


@pytest.mark.parametrize("restarts", [False, True])
def test_it_is_used_first_and_never_given_back(clock, serve, stack, restarts):
    worker = serve(reserve="32MiB")
    client = stack.enter_context(bridge.connect(worker.endpoint))
    assert client.stats().used_bytes == 0
    refs = [client.put(np.ones(30 * MiB, "u1"))]
    assert resident_bytes(worker.pid) == 32 * MiB
    refs.append(client.put(np.ones(30 * MiB, "u1")))
    assert resident_bytes(worker.pid) >= 60 * MiB
    if restarts:
        crash(worker)
    for ref in refs:
        assert client.get(ref, take=True).all()

    def has_given_back_the_rest():
        clock.advance(IDLE_PAGES_S + 1)
        client.stats()
        return resident_bytes(worker.pid) <= 32 * MiB

    eventually(has_given_back_the_rest)
    assert has_given_back_the_rest() and resident_bytes(worker.pid) == 32 * MiB


def test_more_than_the_capacity_is_refused(short_dir):
    with pytest.raises(bridge.BadRequest, match="reserve: expected at most the capacity"):
        bridge.serve(capacity="8MiB", reserve="9MiB")
    done = cli("serve", "--endpoint", f"{short_dir}/w", "--capacity", "8MiB", "--reserve", "9MiB")
    assert done.returncode and "reserve: expected at most the capacity" in done.stderr


def test_so_is_more_than_the_host_can_spare():
    with pytest.raises(bridge.CapacityExceeded, match="reserve: cannot keep 33554432 bytes"):
        make_resident(SharedMemory(1, 16, 1, 64 * MiB), 32 * MiB, 64 * MiB, lambda: 40 * MiB)
