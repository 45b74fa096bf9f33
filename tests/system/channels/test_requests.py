import signal

import numpy as np
import psutil
import pytest
import torch

import bridge
from bridge.wire.messages import ChannelListing, ListChannels
from tests.support.common import MiB, eventually
from tests.support.observe import ask_worker, await_waiters, groups_of, is_empty
from tests.support.processes import suspend

DOUBLE = """
    for r in client.channel("model").requests():
        r.fail("négatif\\n") if np.any(r.value["x"] < 0) else r.reply(r.value["x"] * 2)
    del r
"""


def test_each_caller_gets_its_own_reply(client, other, worker, peer, pool):
    servers = other, peer(worker)
    for server in servers:
        server.send(DOUBLE)
    model = client.channel("model", depth=2)
    assert list(pool.map(lambda x: model.request({"x": x}), range(200))) == list(range(0, 400, 2))
    reply = model.request({"x": np.ones(MiB)})
    reply += 1
    assert reply.sum() == 3 * MiB
    assert torch.is_tensor(model.request({"x": np.ones(1)}, framework="torch"))
    with pytest.raises(bridge.RequestFailed) as caught:
        model.request({"x": -1})
    assert (str(caught.value), caught.value.reason) == ("négatif\n", "failed")
    model.finish()
    assert [server.receive() for server in servers] == [None] * 2
    del reply
    assert is_empty(client)


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (None, "died"),
        ("client.disconnect()", "died"),
        ("del r", "dropped"),
        ("r.fail(ValueError())", "failed"),
    ],
)
def test_a_request_that_will_get_no_reply_fails_promptly(client, other, pool, then, reason):
    waiting = pool.submit(client.channel("model").request, np.ones(3), timeout_s=None)
    assert other("r = next(client.channel('model').requests()); r.value.tolist()") == [1, 1, 1]
    other(then) if then else other.kill()
    assert waiting.exception(10).reason == reason


@pytest.mark.parametrize(
    ("then", "reason"),
    [("c.receive()", "dropped"), ("c.delete()", "discarded"), ("c.send(2)", "discarded")],
)
def test_so_does_one_that_is_never_served(worker, client, other, pool, then, reason):
    other("c = client.channel('model', depth=1, overflow='drop_oldest')")
    waiting = pool.submit(client.channel("model").request, 1, timeout_s=None)
    await_waiters(worker)
    other(then)
    assert waiting.exception(10).reason == reason


def test_requests_that_time_out_are_freed_and_never_served(client, other):
    model = client.channel("model", depth=2)
    for _ in range(5):
        with pytest.raises(TimeoutError, match="no reply came through channel 'model'"):
            model.request(np.ones(9), timeout_s=0.02)
    assert is_empty(client)
    model.finish()
    assert other("list(client.channel('model').requests())") == []


# A reply that has gone out to an unattached client is kept for a retry, until its lease ends.
@pytest.mark.parametrize(
    ("when", "worker"), [("queued", 600), ("claimed", 600), ("replied", 2)], indirect=["worker"]
)
def test_a_dead_callers_request_and_reply_are_freed(worker, client, other, when):
    model = client.channel("model")
    with pytest.raises(TimeoutError):
        model.receive(0)  # makes the group, whose backlog shows when the request has been sent
    other.send("client.channel('model').request(np.ones(9), timeout_s=None)")
    eventually(lambda: groups_of(worker, "model")[None].queued == 1)
    request = None if when == "queued" else next(model.requests())
    if when == "replied":
        suspend(other.pid)
        request.reply(np.ones(9))
    other.kill()
    if when == "claimed":
        eventually(
            lambda: ask_worker(worker, ListChannels(), ChannelListing).channels[0].opened == 1
        )
        request.reply(np.ones(9))
    del request
    eventually(lambda: is_empty(client))


def test_a_late_reply_is_freed_and_reaches_no_later_call(worker, client, other, pool):
    model = client.channel("model")
    other("requests = client.channel('model').requests()")
    other.send("late = next(requests)")
    await_waiters(worker, 1, other)
    with pytest.raises(TimeoutError):
        model.request(1, timeout_s=1)
    other.receive()
    waiting = pool.submit(model.request, 2)
    other("r = next(requests); late.reply('late'); r.reply('right')")
    assert waiting.result(10) == "right" and is_empty(client)


def test_a_request_is_answered_once_and_a_bad_reply_leaves_it_open(client, pool):
    model = client.channel("model")
    waiting, request = pool.submit(model.request, 1), next(model.requests())
    with pytest.raises(bridge.UnsupportedType):
        request.reply(object())
    request.reply(None)
    for again in (request.reply, request.fail):
        with pytest.raises(bridge.BadRequest, match="answered already"):
            again("x")
    assert waiting.result(10) is None
    model.send(2)  # nobody waits for this one's reply
    next(model.requests()).reply(3)
    assert is_empty(client)


def test_a_group_can_watch_requests_that_another_serves(client, pool):
    log, server = (client.channel("model", group=name) for name in ("log", "server"))
    waiting = pool.submit(client.channel("model").request, 1)
    assert log.receive() == 1
    next(server.requests()).reply(2)
    assert waiting.result(10) == 2 and is_empty(client)


@pytest.mark.parametrize("how", ["interrupt", "kill"])
def test_withdrawing_a_request_wakes_the_sender_behind_it(worker, client, other, pool, how):
    model = client.channel("model", depth=1)
    other.send("try: client.channel('model').request(1)\nexcept KeyboardInterrupt: pass")
    await_waiters(worker, 1, other)
    sending = pool.submit(model.send, 2, timeout_s=None)
    await_waiters(worker, 2, other, psutil.Process())
    other.kill() if how == "kill" else other.process.send_signal(signal.SIGINT)
    sending.result(10)
    assert model.receive(0) == 2


def test_a_forked_child_cannot_answer_its_parents_request(client, other, pool):
    waiting = pool.submit(client.channel("model").request, 1)
    assert (
        other("""
        r = next(client.channel("model").requests())
        if not (pid := os.fork()):
            refusals = 0
            for answer in (r.reply, r.fail):
                try:
                    answer("child")
                except bridge.BadRequest as error:
                    refusals += "forked child" in str(error)
            del r, answer
            os._exit(refusals != 2)
        os.waitpid(pid, 0)[1]
    """)
        == 0
    )
    other("r.reply('parent')")
    assert waiting.result(10) == "parent"
