"""Durable groups, and the counts and events of what a channel drops."""

import numpy as np
import pytest
from prometheus_client import generate_latest

import bridge
from bridge.telemetry.metrics import Metrics
from tests.support.common import eventually
from tests.support.observe import groups_of, is_empty
from tests.support.processes import cli, crash
from tests.system.channels.test_channels import drain


def events_named(subscription, name, count):
    found = []
    while len(found) < count:
        found += [event.metadata for event in [subscription.receive(20)] if event.name == name]
    return found


def test_a_durable_group_outlasts_its_receiver_and_the_worker(client, other, worker):
    camera = client.channel("camera")
    other("log = client.channel('camera', group='log', durable=True, depth=100)")
    camera.send(0)
    assert other("log.receive()") == 0
    other.kill()
    eventually(lambda: groups_of(worker, "camera")["log"].receivers == 0)
    for number in range(1, 50):
        camera.send(number)
        if number == 20:
            crash(worker)
    camera.wait_for_groups(1, timeout_s=0)
    log = client.channel("camera", group="log")
    assert (log.depth, drain(log), log.stats().dropped) == (100, [*range(1, 50)], 0)


def test_its_channel_does_not_expire_until_the_group_is_deleted(serve, connect, clock):
    client = connect(serve(orphan_ttl_s=5, lease_s=600))
    with client.channel("c", group="g", durable=True) as channel:
        channel.send("kept")
    clock.advance(20, steps=10)
    with client.channel("c", group="g") as channel:
        assert channel.stats().queued == 1
        channel.delete_group(), channel.delete_group()
        with pytest.raises(bridge.ChannelClosed) as closed:
            channel.receive(0)
    assert closed.value.reason == "deleted" and is_empty(client)


def test_a_full_channel_names_the_group_and_each_keeps_its_own_rules(client):
    client.channel("c", group="live", durable=True, depth=1, overflow="drop_oldest").close()
    client.channel("c", group="log", durable=True, depth=3).close()
    sender = client.channel("c")
    for number in range(3):
        sender.send(number)
    with pytest.raises(TimeoutError, match="group 'log'"):
        sender.send(3, timeout_s=0)
    live = client.channel("c", group="live")
    assert (live.stats().dropped, sender.stats().queued, drain(live)) == (2, 4, [2])
    client.channel("c", group="log").delete_group()
    sender.send(3, timeout_s=0)
    assert sender.stats().dropped == 5


def test_drop_events_tell_a_wanted_drop_from_a_lost_backlog(client, stack, worker):
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    sender = client.channel("c")
    with client.channel("c", group="g", depth=1, overflow="drop_oldest"):
        sender.send(1), sender.send(2)
    sender.send(3)
    drops = events_named(events, "bridge.channel.drop", 3)
    assert {(d["channel"], d["group"], d["reason"], d["wanted"]) for d in drops} == {
        ("c", "g", "overflow", True),
        ("c", "g", "group_ended", False),
        ("c", None, "no_group", False),
    }
    assert sender.stats().dropped == 3


def test_ls_top_and_the_metrics_show_each_group(attached, worker):
    channel = attached.channel("c", group='a"b', durable=True, depth=2, overflow="drop_oldest")
    for _ in range(3):
        channel.send(np.ones(1))
    with channel.claim():
        listing, top = (
            cli(*c, "--endpoint", worker.endpoint) for c in (["ls", "--wide"], ["top", "--once"])
        )
        page = generate_latest(Metrics(attached._connection.transport).registry).decode()
    row = 'c a"b 1/2 1 open,durable 1 1 drop_oldest - 0 0'
    assert row in " ".join(listing.stdout.split())
    assert "1/2 (1 claimed, 1 dropped)" in top.stdout
    for name in ("queued", "claimed", "dropped_total"):
        assert f'bridge_group_{name}{{channel="c",group="a\\"b"}} 1.0' in page
