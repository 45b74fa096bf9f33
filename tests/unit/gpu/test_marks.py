"""The marks of transfers, on the host and on a GPU."""

import os
import subprocess
import time

import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.analyser import operations
from tests.support.gpu import NO_GPU, export
from tests.support.processes import BRIDGE


def joined(events, transfers, marks):
    """Each transfer's event, with its marks."""
    found, by_id = [], {}
    while len(found) < transfers or sum(map(len, by_id.values())) < marks:
        event = events.receive(20)
        if event.name.startswith("mark."):
            by_id.setdefault(event.metadata["correlation_id"], []).append(event)
        elif not event.name.endswith(".close"):
            found.append(event)
    with pytest.raises(TimeoutError):
        while events.receive(0.1).name.endswith(".close"):
            pass
    assert events.lost == 0
    pairs = [(event, by_id.pop(event.metadata["correlation_id"], [])) for event in found]
    assert not by_id
    return pairs


def test_every_host_transfer_is_marked(client, worker, stack, mode):
    events = stack.enter_context(bridge.subscribe(worker.endpoint, with_marks=True))
    without = stack.enter_context(bridge.subscribe(worker.endpoint))
    before = time.time()
    client.from_dlpack(client.to_dlpack(np.zeros(1 << 20)), take=True)
    client.from_arrow(client.to_arrow(pa.table({"a": [1]})), take=True)
    pairs = joined(events, 4, 4)
    for (event, (mark,)), operation in zip(pairs, ["export", "import"] * 2, strict=True):
        about = mark.metadata
        assert mark.name == f"mark.{operation}"
        assert mark.measurements["bytes"] == event.measurements["bytes"]
        assert (about["device"], about["stream"]) == ("cpu", None)
        assert about["pid"] == (os.getpid() if mode == "attached" else worker.pid)
        assert before <= mark.time <= about["end"] <= time.time()
        assert mark.measurements["duration_ms"] == (about["end"] - mark.time) * 1000
    assert [marks for _, marks in joined(without, 4, 0)] == [[]] * 4


@pytest.mark.parametrize("side", ["client", "worker"])
def test_either_side_can_switch_them_off(serve, connect, stack, side):
    worker = serve(marks=side != "worker")
    events = stack.enter_context(bridge.subscribe(worker.endpoint, with_marks=True))
    client = connect(worker, marks=side != "client")
    client.from_dlpack(client.to_dlpack(b"x"))
    assert [marks for _, marks in joined(events, 2, 0)] == [[], []]


def test_they_arrive_from_a_process_that_exits_at_once(worker, stack, peer):
    events = stack.enter_context(bridge.subscribe(worker.endpoint, with_marks=True))
    parent = peer(worker)
    parent("""
        import multiprocessing
        client.to_dlpack(b"x")
        child = multiprocessing.get_context("fork").Process(target=client.to_dlpack, args=(b"x",))
        child.start(); child.join()
        client.to_dlpack(b"x"); client.disconnect()
    """)
    parent.exit()
    pairs = joined(events, 3, 3)
    assert [mark.metadata["pid"] for _, (mark,) in pairs] == [e.metadata["pid"] for e, _ in pairs]


def test_watch_prints_them(attached, worker):
    command = [*BRIDGE, "watch", "--with-marks", "--endpoint", worker.endpoint]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as watch:
        try:
            watch.stderr.readline()
            attached.to_dlpack(b"x")
            lines = sorted((watch.stdout.readline().split() for _ in range(2)), key=lambda w: w[1])
        finally:
            watch.terminate()
    assert [words[1:3] for words in lines] == [["export", "staged"], ["mark", "export"]]
    assert lines[0][-1] == lines[1][-1] and lines[0][-1].startswith("#")


def test_a_device_transfer_is_marked_on_its_stream(rig):
    worker = rig.serve()
    events = rig.subscribe(worker, with_marks=True)
    producer, reader = rig.peer(worker), rig.peer(worker)
    producer("x = kit.array(np.zeros(1000)); context = kit.stream(); context.__enter__(); None")
    producer("client.empty(1, device=kit.name); kit.hold()")
    ref = export(producer, "x")
    released = time.time()
    producer("kit.release()")
    reader(f"view = client.from_dlpack({ref})")
    reader("client.to_dlpack(view); None")
    (event, (mark,)), (_, (imported,)), (_, (shared,)) = joined(events, 3, 3)
    assert event.time < released <= mark.time, "the stream's time, not the call's"
    where = [mark.metadata[key] for key in ("device", "stream", "pid")]
    assert where == [ref["device"], producer("kit.current()"), producer.pid]
    assert (imported.name, imported.metadata["device"]) == ("mark.import", ref["device"])
    assert (shared.name, shared.measurements["bytes"]) == ("mark.export", 8000)


def test_the_duration_is_that_of_the_copy(standin):
    slow = {"STANDIN_COPY_PAUSE_US": "200000"}
    worker = standin.serve(slow)
    events = standin.subscribe(worker, with_marks=True)
    ref = export(standin.peer(worker, slow), "kit.array(np.zeros(1000))")
    reader = standin.peer(worker, slow | {"CUDA_VISIBLE_DEVICES": "1"})
    reader(f"client.from_dlpack({ref}); None")
    (_, exported), (fallback, imported) = joined(events, 2, 3)
    assert fallback.metadata["reason"] == "no_device"
    assert {mark.metadata["pid"] for mark in imported} == {worker.pid, reader.pid}
    assert all(mark.measurements["duration_ms"] >= 200 for mark in exported + imported)


@pytest.mark.parametrize("enabled", [True, False])
def test_an_exports_fallback_is_marked(rig, enabled):
    worker = rig.serve(NO_GPU)
    events = rig.subscribe(worker, with_marks=True)
    ref = export(rig.peer(worker, enabled=enabled), "kit.array(np.zeros(1000))")
    ((_, marks),) = joined(events, 1, 1 if enabled else 2)
    assert {mark.metadata["device"] for mark in marks} == {ref["device"]} | (
        set() if enabled else {"cpu"}
    )


def test_no_host_callback_holds_a_stream_up_unless_marks_are_wanted(standin):
    worker = standin.serve()
    unheard, off = standin.peer(worker), standin.peer(worker, marks=False)
    work = "client.from_dlpack(kit.export(client, kit.array(np.zeros(9))), take=True); None"
    unheard(work)
    events = standin.subscribe(worker, with_marks=True)
    off(work)
    assert [standin.calls(peer)["launch"] for peer in (unheard, off)] == [0, 0]
    unheard(work)
    joined(events, 4, 2)
    assert standin.calls(unheard)["launch"] == 4


def test_lost_marks_are_counted_and_fail_no_transfer(one_standin):
    worker = one_standin.serve()
    events = one_standin.subscribe(worker, with_marks=True)
    peer = one_standin.peer(worker)
    peer("x = kit.array(np.zeros(9)); kit.driver.standin_fail(b'launch', 1, 2); None")
    export(peer, "x")
    peer("kit.hold()")
    export(peer, "x")
    peer("time.sleep(0.1); kit.driver.standin_fail_context(0); None")
    deadline = time.monotonic() + 20
    while events.lost < 2 and time.monotonic() < deadline:
        try:
            assert not events.receive(0.1).name.startswith("mark.")
        except TimeoutError:
            continue
    assert events.lost == 2
    peer.exit()


def test_a_trace_of_gpu_transfers_is_readable_by_the_analyser(one_standin, command, tmp_path):
    worker = one_standin.serve()
    tracer = command("trace", "--endpoint", worker.endpoint, "--dir", tmp_path)
    peer = one_standin.peer(worker, {"RANK": "1"})
    peer("""
        x = kit.array(np.arange(9))
        for delay_s in (0, 0, 0, 0.5):
            kit.delay(delay_s)
            client.from_dlpack(kit.export(client, x), take=True)
    """)
    peer.exit()
    tracer.terminate()
    assert tracer.wait(30) == 0
    found = operations(tmp_path)[1]
    assert sorted(own.name for own in found) == ["export"] * 4 + ["import"] * 4
    assert max(found, key=lambda own: own.delay_ns).name == "export"
