"""Workers that leave, and bridges that end. `tests/system/hosts` has more, on separate hosts."""

import asyncio
import os
import socket

import numpy as np
import pytest
from distributed import Client, Scheduler, Worker, get_worker

from bridge.integrations import dask as bd
from bridge.integrations.dask import flat, shared
from tests.support.common import eventually
from tests.support.dask_cluster import MODEL, TOTAL, Rig, endpoint_of, finish, make, read, waiters
from tests.support.processes import is_running, kill, kill_service


def read_second(result):
    return read(result[1])


def built():
    return bd.get_or_put("model", lambda: {**MODEL, "stamp": os.urandom(8)})["stamp"]


def test_retiring_moves_each_value_and_computes_none_again(stack):
    rig = Rig(stack, 3).register()
    nested = rig.on(0, lambda: {"stamp": os.urandom(8), "part": make()}, allow_other_workers=True)
    stamps = nested.result()["stamp"], rig.on(0, built).result()
    sent = bd.broadcast(rig.client, MODEL)
    for _ in range(2):  # to its neighbour or to the other host, and then to that in any case
        assert rig.client.retire_workers([rig.address(0)])
    assert rig.on(2, lambda own: (own["stamp"], built()), nested).result() == stamps
    assert rig.on(2, lambda own, more: read(own["part"]) + read(more), nested, sent).result() == (
        2 * TOTAL
    )
    eventually(lambda: not rig.hosts[0].is_live())
    stack.close()
    eventually(lambda: not os.path.exists(rig.hosts[1].lock_path))


def test_a_transfer_that_goes_wrong_is_made_again(stack):
    rig = Rig(stack, 3).register()

    def lose_the_next_ref():
        """As when its sender is killed just after sending it."""
        follow = shared._follow

        def follow_another(ref):
            shared._follow = follow
            return follow(shared._Ref(shared.new_key(), ref.host_id))

        shared._follow = follow_another

    def end_the_bridge_as_bytes_land():
        on_staged = flat.Expendable._on_staged

        def with_a_kill(self, part):
            flat.Expendable._on_staged = on_staged
            on_staged(self, part)
            kill_service(endpoint.worker_pid())

        endpoint = endpoint_of(get_worker())
        flat.Expendable._on_staged = with_a_kill

    made = rig.on(0, make)
    finish(made, rig.on(1, lose_the_next_ref), rig.on(2, end_the_bridge_as_bytes_land))
    first_pid = rig.hosts[1].worker_pid()
    assert rig.everywhere(read, made) == [TOTAL] * 3
    assert rig.hosts[1].worker_pid() != first_pid and rig.copies() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("reader", [0, 1, 2, "client"])
def test_what_only_a_spilling_bridge_had_is_computed_again(stack, tmp_path, reader):
    rig = Rig(stack, 3).register(data_dir=tmp_path)
    made = rig.on(0, lambda: [0, make()], allow_other_workers=True)
    finish(made)
    pid = rig.pid(0)
    kill_service(rig.hosts[0].worker_pid())
    if reader == "client":
        assert made.result(60)[1].get()["w"].sum() == TOTAL
    else:
        assert rig.on(reader, read_second, made, allow_other_workers=True).result(60) == TOTAL
    eventually(lambda: not is_running(pid))
    rig.client.wait_for_workers(3)


@pytest.mark.slow
def test_the_turn_passes_on_when_a_builder_and_a_waiter_are_killed(stack, tmp_path):
    def task():
        def build():
            if not (tmp_path / "begun").exists():
                (tmp_path / "begun").touch()
                eventually(lambda: False, 120)
            return 1

        return bd.get_or_put("model", build, ignore=[tmp_path], timeout_s=20)

    rig = Rig(stack, 3).register()
    tasks = [rig.on(0, task, allow_other_workers=True)]
    eventually((tmp_path / "begun").exists)
    for name in (1, 2):
        tasks.append(rig.on(name, task, allow_other_workers=True))
        eventually(lambda name=name: rig.client.run_on_scheduler(waiters) == name)
    builder, waiter = rig.pid(0), rig.pid(1)
    kill(waiter)
    kill(builder)
    assert rig.client.gather(tasks) == [1] * 3


def test_a_worker_may_be_known_by_another_address_than_its_own():
    async def run():
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        own = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        contact = {"port": port, "contact_address": f"tcp://localhost:{port}"}
        async with (
            Scheduler(**own) as scheduler,
            Worker(scheduler.address, name="named", **contact, **own),
            Worker(scheduler.address, name="plain", **own),
            Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
        ):
            await client.register_plugin(bd.BridgePlugin(capacity="64MiB"))
            with pytest.raises(ValueError, match="needs a blocking client"):
                bd.broadcast(client, np.ones(1))
            return [await client.submit(built, workers=[n], pure=False) for n in ("named", "plain")]

    first, second = asyncio.run(run())
    assert first == second
