import os
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pyarrow as pa
import pytest
import zmq

import bridge
from bridge.telemetry import publisher, subscriber
from tests.support.observe import await_call
from tests.support.processes import kill_service


@pytest.fixture
def events(stack, worker):
    return stack.enter_context(bridge.subscribe(worker.endpoint))


def take(events, count):
    received = [events.receive(timeout_s=20) for _ in range(count)]
    with pytest.raises(TimeoutError):
        events.receive(timeout_s=0.05)
    return received


def brief(event):
    about = event.metadata
    name = event.name.removeprefix("bridge.zero_copy.")
    return " ".join(
        filter(None, (name, about["route"], about.get("operation"), about.get("reason")))
    )


def test_the_designed_fields(client, events, mode):
    started = time.time()
    ref = client.to_dlpack(np.zeros((2, 3), np.float32))
    client.from_dlpack(ref)
    client.close(ref)
    client.close(ref)
    received = take(events, 3)
    assert (
        list(map(brief, received))
        == {
            "attached": ["export staged", "import staged", "close staged closed"],
            "plain": [
                "fallback inline export disabled",
                "fallback inline import disabled",
                "close inline closed",
            ],
        }[mode]
    )
    assert [event.seq for event in received] == [1, 2, 3]
    expected = {
        "kind": "dlpack",
        "device": "cpu",
        "dtype": "float32",
        "shape": [2, 3],
        "ref": ref.ref,
    }
    for event in received:
        assert event.metadata.items() >= (expected | {"pid": os.getpid()}).items()
        assert event.measurements["bytes"] == 24
        assert 0 < event.measurements["duration_ms"] < 1000 * (time.time() - started)
        assert started - 0.1 < event.time < time.time()


def test_each_route_and_each_way_to_close(serve, stack, peer):
    worker = serve(orphan_ttl_s=0)
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    client = stack.enter_context(bridge.connect(worker.endpoint, arrow=False))
    client.from_dlpack(client.to_dlpack(client.empty(3)), take=True)
    assert list(map(brief, take(events, 3))) == [
        "export shared",
        "import shared",
        "close shared taken",
    ]
    client.from_arrow(client.to_arrow(pa.table({"a": [1]})), take=True)
    assert list(map(brief, take(events, 3))) == [
        "fallback inline export arrow_disabled",
        "fallback inline import arrow_disabled",
        "close inline taken",
    ]
    client.to_dlpack(b"x", ttl_s=0.01)
    assert list(map(brief, take(events, 2))) == ["export staged", "close staged expired"]
    client.put(np.ones(1))
    assert list(map(brief, take(events, 2))) == ["export staged", "close staged unreferenced"]
    (producer := peer(worker))("client.to_dlpack(b'x').ref")
    producer.exit()
    assert list(map(brief, take(events, 2))) == ["export staged", "close staged orphaned"]


def test_a_subscriber_gets_all_that_follows_and_nothing_earlier(attached, worker):
    for _ in range(40):
        attached.to_dlpack(b"before")
        with bridge.subscribe(worker.endpoint) as events:
            ref = attached.to_dlpack(b"after")
            assert (events.receive(20).metadata["ref"], events.lost) == (ref.ref, 0)


def test_a_killed_clients_last_events_arrive(worker, peer, events):
    victim = peer(worker)
    victim.send("client.to_dlpack(b'x'); os.kill(os.getpid(), 9)")
    assert take(events, 1)[0].metadata["pid"] == victim.pid


def test_a_slow_subscriber_blocks_nothing_and_learns_what_it_lost(attached, worker, events):
    ref = attached.to_dlpack(b"x")
    total = 1 + (publisher.QUEUED_EVENTS + subscriber.QUEUED_EVENTS) * 3 // 2
    for _ in range(total - 1):
        attached.from_dlpack(ref)
    attached.stats()
    # Reading while the worker still publishes would make room for the rest. A new subscriber
    # is answered only after every earlier event has been sent or dropped.
    bridge.subscribe(worker.endpoint, timeout_s=60).close()
    received = 0
    deadline = time.monotonic() + 60
    while received + events.lost < total and time.monotonic() < deadline:
        try:
            events.receive(timeout_s=0.2)
            received += 1
        except TimeoutError:
            continue
    assert received >= subscriber.QUEUED_EVENTS
    assert events.lost == total - received > 0


def test_the_name_is_the_topic(attached, worker, events):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(f"{worker.endpoint}.pub")
        socket.subscribe("bridge.zero_copy.close")
        while not socket.poll(20):  # a plain subscriber cannot tell when it has joined
            attached.close(attached.to_dlpack(b"x"))
        topic, body = socket.recv_multipart()
    event = msgpack.unpackb(body)
    assert topic.decode() == event["name"] == "bridge.zero_copy.close"
    assert event.keys() == {"name", "seq", "time", "measurements", "metadata"}


def test_iteration_ends_when_the_worker_stops(attached, worker, events):
    attached.to_dlpack(b"x")
    worker.stop()
    assert list(map(brief, events)) == ["export staged"]
    with pytest.raises(bridge.WorkerUnavailable, match="stopped"):
        events.receive()


def test_closing_ends_another_threads_iteration(events):
    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(list, events)
        await_call("Subscriber.receive")
        events.close()
        assert listening.result(20) == []


def test_a_workers_death_is_an_error_after_its_last_event(attached, worker, events):
    with bridge.subscribe(worker.endpoint) as witness:
        attached.to_dlpack(b"x")
        take(witness, 1)
    kill_service(worker)
    assert brief(events.receive()) == "export staged"
    with pytest.raises(bridge.WorkerUnavailable):
        list(events)
    with pytest.raises(bridge.WorkerUnavailable):
        bridge.subscribe(worker.endpoint)
