import numpy as np
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import await_waiters, is_empty
from tests.support.processes import crash, suspend
from tests.system.channels.test_channels import drain
from tests.system.channels.test_durable import events_named


def fail_one(channel):
    with pytest.raises(KeyError), channel.claim() as x:
        x[:] = -1
        raise KeyError


@pytest.mark.parametrize("size", [1, MiB])
def test_a_failed_item_comes_first_and_unchanged(client, size):
    channel = client.channel("c")
    for number in range(3):
        channel.send(np.full(size, number))
    with channel.claim() as x:
        assert (x == 0).all() and channel.stats().claimed == 1
    fail_one(channel), fail_one(channel)
    stats = channel.stats()
    assert (stats.queued, stats.claimed, stats.dropped, stats.redelivered) == (2, 0, 0, 2)
    assert [set(x[[0, -1]]) for x in drain(channel)] == [{1}, {2}]
    del x
    eventually(lambda: is_empty(client))


@pytest.mark.parametrize("with_the_worker", [False, True])
def test_a_dead_receivers_item_goes_to_one_that_waits(client, other, worker, pool, with_the_worker):
    channel = client.channel("c", group="g")
    channel.send(np.ones(MiB))
    channel.finish()
    other("(claim := client.channel('c', group='g').claim()).__enter__()[:] = 0")
    waiting = pool.submit(list, channel)  # the stream has not ended while the item may return
    await_waiters(worker)
    if with_the_worker:
        crash(worker)
    other.kill()
    assert [x.min() for x in waiting.result(30)] == [1]


def test_a_claim_outlasts_a_crash_and_its_end_ends_the_stream(client, other, worker):
    channel = client.channel("c")
    channel.send(1), channel.finish()
    with channel.claim():
        crash(worker)
        other.send("list(client.channel('c'))")
        await_waiters(worker, 1, other)
    assert other.receive() == [] and is_empty(client)


def test_each_group_has_its_own_claim(client):
    first, second = (client.channel("c", group=name) for name in "ab")
    first.send(np.ones(MiB))
    with first.claim() as x:
        x[:] = 0
        fail_one(second)
    assert [x.min() for x in drain(second)] == [1] and not drain(first)


def test_an_item_that_keeps_failing_is_set_aside(client, stack, worker):
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    channel = client.channel("c", group="g", max_tries=2)
    channel.send(np.full(3, 7)), channel.send("next")
    fail_one(channel), fail_one(channel)
    assert drain(channel) == ["next"] and channel.stats().set_aside == 1
    (event,) = events_named(events, "bridge.channel.set_aside", 1)
    assert (event["channel"], event["group"], event["tries"]) == ("c", "g", 2)
    assert client.names("set-aside/c/g/") == [event["name"]]
    assert client.get(event["name"], take=True).tolist() == [7] * 3
    eventually(lambda: is_empty(client))


def test_deleting_the_channel_frees_its_claimed_items(client):
    channel = client.channel("c")
    channel.send(1)
    with channel.claim():
        channel.delete()
    assert is_empty(client)


@pytest.mark.parametrize("worker", [1], indirect=True)
def test_a_claim_that_outlasts_its_lease_says_so(attached, peer, worker):
    (channel := attached.channel("c")).send(1)
    other = peer(worker, "plain")
    assert other("(claim := client.channel('c').claim()).__enter__()") == 1
    stopped = suspend(other.pid)
    assert channel.receive(20) == 1
    stopped.resume()
    other("""
        try: claim.__exit__(None, None, None)
        except bridge.ChannelClosed as error: reason = error.reason
    """)
    assert other("reason") == "lapsed"


@pytest.mark.parametrize(
    "options", [{"max_tries": 0}, {"max_tries": 256}, {"senders": 0}, {"senders": "2"}]
)
def test_bad_options_are_named(attached, options):
    with pytest.raises(bridge.BadRequest, match=next(iter(options))):
        attached.channel("c", **options)
