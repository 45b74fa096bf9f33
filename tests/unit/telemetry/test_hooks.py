import threading

import numpy as np
import pyarrow as pa
import pytest

import bridge

NAMES = [f"bridge.zero_copy.{name}" for name in ("export", "import", "fallback", "close")]


@pytest.fixture
def attach(stack):
    def attach(handler):
        for name in NAMES:
            bridge.telemetry.attach(name, handler)
            stack.callback(bridge.telemetry.detach, name, handler)

    return attach


def essence(event):
    ignored = ("thread", "correlation_id") if event.name == NAMES[3] else ("thread",)
    about = {key: value for key, value in event.metadata.items() if key not in ignored}
    return event.name, event.measurements["bytes"], about


def test_a_handler_is_told_what_a_subscriber_is(attach, worker, client, stack):
    events, seen = stack.enter_context(bridge.subscribe(worker.endpoint)), []
    attach(seen.append)
    client.get(client.put(np.ones(3)), take=True)
    ref = client.put(pa.table({"a": [1]}), name="rows")
    client.get("rows")
    client.close(ref)
    client.close(ref)
    assert len(seen) == 6 and {e.metadata["thread"] for e in seen} == {threading.get_native_id()}
    assert [essence(events.receive(5)) for _ in seen] == [essence(event) for event in seen]


def test_channels_and_a_views_copy_are_reported_but_not_other_processes(
    attach, worker, attached, peer
):
    seen, channel = [], attached.channel("c")
    attach(seen.append)
    peer(worker)("client.close(client.put(1))")
    channel.send(np.ones(3))
    channel.receive()
    attached.from_dlpack(attached.to_dlpack(attached.empty(8)[::-1])).torch()
    names = [event.name.rpartition(".")[2] for event in seen]
    assert names == ["export", "import", "close", "export", "import", "fallback"]


def test_a_handler_that_raises_or_transfers_breaks_nothing(attach, client, caplog):
    seen = []
    attach(lambda event: 1 / 0)
    attach(lambda event: client.close(client.put(1)))
    attach(seen.append)
    attach(seen.append)
    assert client.get(client.put(np.ones(3)), take=True).sum() == 3
    assert len(seen) == 3 == caplog.text.count("ZeroDivisionError")
    for name in NAMES:
        bridge.telemetry.detach(name, seen.append)
    client.put(1)
    assert len(seen) == 3


def test_bad_arguments():
    with pytest.raises(bridge.BadRequest, match=NAMES[0]):
        bridge.telemetry.attach("export", print)
    with pytest.raises(bridge.BadRequest, match="handler"):
        bridge.telemetry.attach(NAMES[0], None)
