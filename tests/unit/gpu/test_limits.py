"""`device_capacity`, the GPU's own limits, and a driver that fails."""

import time

import pytest

from bridge.worker.store import devices
from tests.support.common import MiB, eventually
from tests.support.gpu import becomes_empty, device_bytes, export
from tests.support.observe import await_waiters
from tests.support.processes import is_running

EMPTY = "client.empty({} << 20, 'uint8', device=kit.name)"


def test_the_limits_are_those_of_the_host(rig):
    worker = rig.serve(capacity="1MiB", device_capacity="8MiB")
    holder, other = rig.peer(worker), rig.peer(worker, timeout_s=0.2)
    assert holder(f"attempt(lambda: {EMPTY.format(9)})")[0] == "TooLarge"
    holder(f"x = {EMPTY.format(6)}")
    name, text = holder(f"attempt(lambda: {EMPTY.format(4)})")
    assert name == "CapacityExceeded" and "dropping its own views" in text
    name, text = other(f"attempt(lambda: {EMPTY.format(4)})")
    assert name == "CapacityExceeded+TimeoutError"
    assert "(2 MiB) free of a capacity of 8388608" in text
    assert f"views and arrays in pid {holder.pid}: 6 MiB" in text
    patient = rig.peer(worker)
    patient.send(f"{EMPTY.format(4)}.shape")
    await_waiters(worker)
    holder("del x")
    assert patient.receive() == (4 * MiB,)


def test_max_bytes_and_the_default_capacity(one_standin):
    memory = {"STANDIN_MEMORY": str(64 * MiB)}
    for settings, most in (({}, 32), ({"max_bytes": "2MiB"}, 2)):
        peer = one_standin.peer(one_standin.serve(memory, **settings))
        peer(f"{EMPTY.format(most)}; None")
        assert peer(f"attempt(lambda: {EMPTY.format(most + 1)})")[0] == "TooLarge"


def test_what_a_client_has_dropped_is_not_counted_as_its_own(rig):
    peer = rig.peer(rig.serve(device_capacity="4MiB"))
    assert (
        peer(f"""
        for byte in range(20):
            x = kit.open({EMPTY.format(4)})
            kit.delay(0.01); kit.fill(x, byte)
            found = kit.open(client.from_dlpack(kit.export(client, x), take=True))
            kit.delay(0.01)
            del x, found
        byte
    """)
        == 19
    )


def test_an_arena_grows_and_regroups_its_segments(standin):
    least = devices.LEAST_SEGMENT_BYTES // MiB
    worker = standin.serve(device_capacity=3 * least * MiB)
    first, second, observer = standin.peer(worker), standin.peer(worker), standin.connect(worker)
    first(f"held = [{EMPTY.format(1)}]")
    assert observer.stats().devices[0].reserved_bytes == least * MiB
    first(f"held += [{EMPTY.format(least)} for _ in range(2)]; held.clear()")
    assert standin.calls(first)["ipc_open"] == 3
    second(f"x = {EMPTY.format(3 * least)}")  # only once the idle client has closed all three
    assert (standin.calls(first)["ipc_close"], standin.calls(worker)["free"]) == (3, 3)


def test_idle_memory_goes_back_and_a_view_keeps_the_worker(clock, one_standin):
    peer = one_standin.peer(worker := one_standin.serve(idle_exit_s=100))
    peer(f"x, y = {EMPTY.format(1)}, {EMPTY.format(300)}; del y; client.disconnect()")
    eventually(lambda: clock.advance(devices.IDLE_S) or one_standin.calls(worker)["free"] == 1)
    clock.advance(400, steps=2)
    assert peer("kit.fill(kit.open(x), 3); kit.bytes_in(kit.open(x))") == [3]
    peer("del x")
    eventually(lambda: clock.jump(10) or not is_running(worker.pid))


def test_a_full_gpu(standin):
    worker = standin.serve({"STANDIN_MEMORY": str(20 * MiB)}, device_capacity="1GiB")
    peer = standin.peer(worker, timeout_s=0.3)
    peer(f"x = {EMPTY.format(15)}")  # less than a usual segment
    name, text = peer(f"attempt(lambda: {EMPTY.format(15)})")
    assert name == "CapacityExceeded+TimeoutError" and "GPU itself has no free memory" in text


def test_a_dead_clients_block_waits_for_its_streams_to_stop(one_standin):
    worker = one_standin.serve()
    victim, observer = one_standin.peer(worker), one_standin.connect(worker)
    victim(f"x = {EMPTY.format(1)}")
    before = time.monotonic()
    victim.kill()
    eventually(lambda: not device_bytes(observer))
    assert time.monotonic() - before >= devices.DEATH_GRACE_S


def test_a_failed_context_abandons_its_pending_exports(standin):
    worker = standin.serve()
    producer, reader = standin.peer(worker), standin.peer(worker)
    producer("x = kit.array(np.zeros(100)); kit.hold()")
    reader.send(f"attempt(client.from_dlpack, {export(producer, 'x')})")
    await_waiters(worker, 1, reader)
    producer("kit.driver.standin_fail_context(0); None")
    assert "its GPU failed" in reader.receive()[1]
    name, text = producer("attempt(kit.export, client, x)")
    assert name == "ZeroCopyUnavailable" and "(700)" in text
    becomes_empty(standin.connect(worker))
    producer.exit()


@pytest.mark.parametrize("call", ["copy", "event_create", "event_record", "stream_is_capturing"])
def test_a_refused_call_leaks_nothing(one_standin, call):
    worker = one_standin.serve()
    peer = one_standin.peer(worker)
    peer(f"x = kit.array(np.arange(3)); kit.driver.standin_fail({call.encode()}, 1, 1); None")
    name, text = peer("attempt(kit.export, client, x)")
    assert name == "ZeroCopyUnavailable" and "(1)" in text
    becomes_empty(one_standin.connect(worker))
    ref = export(peer, "x")
    assert peer(f"kit.read(kit.open(client.from_dlpack({ref}))).tolist()") == [0, 1, 2]


def test_a_graph_capture_is_refused_and_left_intact(standin):
    worker = standin.serve()
    peer, observer = standin.peer(worker), standin.connect(worker)
    errors = peer("""
        import ctypes
        x = kit.array(np.zeros(1 << 17))
        with kit.stream():
            kit.hold()
            other = kit.export(client, x)  # the watcher polls this throughout
        context = kit.stream(); context.__enter__()
        view = client.from_dlpack(kit.export(client, x), take=True)
        y = kit.open(view)
        kit.driver.standin_begin_capture(ctypes.c_void_p(kit.current()))
        errors = [attempt(kit.export, client, x), attempt(kit.open, view)]
        del y, view
        errors
    """)
    assert all("capturing a graph" in text for _, text in errors)
    time.sleep(0.2)
    assert device_bytes(observer) == 2 * MiB
    assert peer("kit.driver.standin_end_capture(ctypes.c_void_p(kit.current()), 0)") == 0
    peer("kit.release(); client.close(other)")
    becomes_empty(observer)
