import os
import threading
import time
from types import MappingProxyType

import numpy as np
import pytest

import bridge
from bridge.recorder import drain_recorded_events, record_event_on_stream, stats
from tests.support.common import eventually
from tests.support.gpu import NO_GPU
from tests.support.processes import Peer, python

RECORDER = (
    "from bridge.recorder import *; record, drain = record_event_on_stream, drain_recorded_events"
)


@pytest.fixture(autouse=True)
def _drained():
    drain_recorded_events()


def recording(rig):
    peer = rig.peer()
    peer(f"{RECORDER}; context = kit.stream(); context.__enter__(); None")
    return peer


def test_a_host_event_is_stamped_at_once():
    texts, numbers = {"k": "é\0", "": ""}, {"low": -(1 << 63), "high": (1 << 63) - 1}
    before = time.time()
    bridge.recorder.record_event_on_stream(None, "load", "s-1", texts, numbers)
    record_event_on_stream(None, "", 7, MappingProxyType({"a": "b"}), {"n": np.int32(3)})
    record_event_on_stream(
        stream_ptr=None, event_type_name="bare", session_id="", str_metadata={}, int_metadata=None
    )
    after = time.time()
    first, second, third = bridge.recorder.drain_recorded_events()
    assert first == ("load", "s-1", first[2], texts, numbers)
    assert second == ("", 7, second[2], {"a": "b"}, {"n": 3})
    assert third[3:] == ({}, {})
    assert before - 1e-6 <= first[2] <= second[2] <= third[2] <= after + 1e-6
    assert drain_recorded_events() == []


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((None, None, "s", {}, {}), TypeError, "event_type_name: expected a string"),
        ((None, "n", 1.5, {}, {}), TypeError, "session_id"),
        ((None, "n", "s", {"a": 1}, {}), TypeError, "str_metadata: expected a string"),
        ((None, "n", "s", {1: "a"}, {}), TypeError, "str_metadata"),
        ((None, "n", "s", [], {}), TypeError, "expected a dict"),
        ((None, "n", "s", {}, {"a": 1.0}), TypeError, "int_metadata: expected an integer"),
        ((None, "n", "s", {}, {"a": 1 << 63}), ValueError, "signed 64-bit"),
        ((None, "n", "s", {}, {"a": 10**5000}), ValueError, "signed 64-bit"),
        ((None, "\ud800", "s", {}, {}), ValueError, "valid Unicode"),
        ((None, "n", "s", {"a": "x" * 70_000}, {}), ValueError, "64 KiB"),
        (("0x10", "n", "s", {}, {}), TypeError, "stream_ptr: expected a stream"),
    ],
)
def test_bad_arguments_record_nothing(arguments, error, text):
    with pytest.raises(error, match=text) as caught:
        record_event_on_stream(*arguments)
    assert isinstance(caught.value, bridge.BridgeError) and drain_recorded_events() == []


def test_threads_lose_nothing_and_keep_their_order():
    def work(name):
        for number in range(20_000):
            record_event_on_stream(None, name, number)

    threads, events = [threading.Thread(target=work, args=(name,)) for name in "abc"], []
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        events += drain_recorded_events()
    events += drain_recorded_events()
    for name in "abc":
        assert [event[1] for event in events if event[0] == name] == list(range(20_000))


@pytest.mark.parametrize(("text", "kept"), [("", 1 << 20), ("x" * 60_000, 2235)])
def test_the_buffer_is_bounded_and_counts_what_it_drops(text, kept):
    before = stats().dropped
    for number in range(kept + 5):
        record_event_on_stream(None, text, number)
    assert stats() == (0, kept, before + 5, 0)
    assert drain_recorded_events()[-1][1] == kept - 1
    record_event_on_stream(None, "again", "")
    assert len(drain_recorded_events()) == 1


def test_transfers_and_forks_leave_a_users_events_alone(worker, stack):
    events = stack.enter_context(bridge.subscribe(worker.endpoint, with_marks=True))
    with Peer() as peer:
        peer(f"{RECORDER}; record(None, 'mine', '')")
        peer(f"bridge.connect({worker.endpoint!r}).to_dlpack(b'x'); None")
        while events.receive(20).name != "mark.export":
            pass
        assert peer("os.wait()[1] if os.fork() else os._exit(len(drain()))") == 0
        assert peer("[event[0] for event in drain()]") == ["mine"]


def test_a_stream_with_no_gpu_is_a_clear_error():
    code = "import bridge; bridge.recorder.record_event_on_stream(0x1234, 'a', 's', {}, {})"
    error = python(code, env={**os.environ, **NO_GPU}).stderr.splitlines()[-1]
    assert "cannot record on stream 0x1234" in error and "GPU" in error and "pass None" in error


def test_events_are_stamped_when_the_stream_gets_there(rig):
    peer = recording(rig)
    peer("record(kit.current(), 'first', 's'); kit.synchronize(); kit.hold()")
    peer("for n in range(100): record(kit.stream_object(), 'later', 's', {'a': 'b'}, {'n': n})")
    assert peer("[event[0] for event in drain()], tuple(stats())") == (["first"], (100, 0, 0, 0))
    released = time.time()
    events = peer("kit.release(); kit.synchronize(); drain()")
    assert [event[3:] for event in events] == [({"a": "b"}, {"n": n}) for n in range(100)]
    times = [event[2] for event in events]
    assert released <= times[0] and times == sorted(times) and times[-1] <= time.time()


def test_default_streams(rig):
    peer = rig.peer()
    peer(f"{RECORDER}; kit.hold()")
    peer("for stream in (0, 1, kit.stream_object(), 2): record(stream, 'a', 's')")
    assert peer("drain()") == []
    peer("kit.release()")
    eventually(lambda: peer("stats().buffered") == 4)
    assert peer("attempt(record, 3, 'a', 's')")[0] == "BadRequest"


def test_callbacks_fire_while_another_thread_holds_the_gil(rig):
    """That thread is in a driver call that returns only after the callback has run."""
    peer = recording(rig)
    assert peer("""
        import ctypes
        keeping_the_gil = ctypes.PyDLL(kit.driver._name)
        wait = keeping_the_gil["cuStreamSynchronize" if kit.is_cuda else "hipStreamSynchronize"]
        os.environ.pop("STANDIN_GIL_FREE", None)
        kit.delay(0.3)
        record(kit.current(), "due", "s")
        pending = stats().pending
        pending, wait(ctypes.c_void_p(kit.current())), tuple(stats())
    """) == (1, 0, (0, 1, 0, 0))


def test_a_handle_turns_ready_while_its_producer_holds_the_gil(rig):
    worker = rig.serve()
    producer, reader = rig.peer(worker), rig.peer(worker, timeout_s=10)
    ref = producer("x = kit.array(np.arange(3)); kit.delay(0.3); kit.export(client, x).to_map()")
    producer.send("import ctypes; ctypes.PyDLL(None).sleep(60)")
    assert reader(f"kit.read(kit.open(client.from_dlpack({ref}))).tolist()") == [0, 1, 2]


def test_exit_with_callbacks_pending(rig):
    for blocker in ("kit.delay(0.05)", "kit.delay(3)"):
        peer = recording(rig)
        peer(f"{blocker}\nfor n in range(500): record(kit.current(), 'a', n)")
        peer.exit()


def test_a_failed_launch_raises_and_leaks_nothing(standin):
    peer = recording(standin)
    peer("kit.driver.standin_fail(b'launch', 400, 70_000); None")  # more than may be pending
    (error,) = peer("list({attempt(record, kit.current(), 'a', 's') for _ in range(70_000)})")
    assert error[0] == "ZeroCopyUnavailable" and "LaunchHostFunc failed" in error[1]
    assert peer("tuple(stats())") == (0, 0, 0, 0)
    assert peer("record(kit.current(), 'a', 's'); kit.synchronize(); len(drain())") == 1


def test_a_failed_context_loses_its_marks_and_no_others(standin):
    standin.environ["STANDIN_QUEUE"] = "100000"
    peer = recording(standin)
    peer("os.environ.pop('STANDIN_LOG'); kit.hold(); doomed = kit.current()")
    peer("kit.select(1); other = kit.stream(); other.__enter__(); kit.hold()")
    peer("record(kit.current(), 'spared', 's')")
    peer("for n in range(70_000): record(doomed, 'a', n)")
    assert peer("tuple(stats())") == (65_536, 0, 70_001 - 65_536, 0)
    peer("kit.driver.standin_fail_context(0); None")
    assert peer("drain(), tuple(stats())") == ([], (1, 0, 70_001 - 65_536, 65_535))
    assert "(700)" in peer("attempt(record, doomed, 'a', 's')")[1]
    assert peer("kit.release(); kit.synchronize(); drain()[0][0]") == "spared"
    peer.exit()


def test_a_full_queue_holds_up_only_the_thread_that_records_and_loses_nothing(one_standin):
    peer = recording(one_standin)
    peer("kit.hold(); stream = kit.current()")
    peer("work = lambda: [record(stream, 'a', n) for n in range(3000)]")
    peer("(thread := threading.Thread(target=work)).start()")
    eventually(lambda: peer("stats().pending") == 1024)
    assert peer("kit.release(); thread.join(); kit.synchronize(); len(drain())") == 3000


def test_a_capturing_stream_is_refused(standin):
    peer = recording(standin)
    peer("import ctypes; stream = ctypes.c_void_p(kit.current())")
    peer("kit.driver.standin_begin_capture(stream); None")
    assert "capturing a graph" in peer("attempt(record, kit.current(), 'a', 's')")[1]
    assert peer("kit.driver.standin_end_capture(stream, 3), tuple(stats())") == (0, (0, 0, 0, 0))


def test_pytorchs_graph_capture_is_refused(torch_rig):
    peer = recording(torch_rig)
    assert "capturing a graph" in peer("""
        x, graph = kit.torch.zeros(1, device="cuda"), kit.torch.cuda.CUDAGraph()
        with kit.torch.cuda.graph(graph):
            x += 1
            error = attempt(record, kit.stream_object(), "a", "s")
        graph.replay()
        error[1]
    """)
    assert peer("x.item(), drain()") == (1, [])
