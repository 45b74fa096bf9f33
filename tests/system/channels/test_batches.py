"""Several senders, batches, and how many waiters a send wakes."""

from pathlib import Path

import pytest

import bridge
from tests.support.common import eventually
from tests.support.observe import await_waiters
from tests.support.processes import crash


def test_the_stream_ends_when_every_sender_has_finished(client, other, worker):
    channel = client.channel("c", senders=2)
    with pytest.raises(bridge.BadRequest, match="senders"):
        client.channel("c", senders=3)
    channel.send(1), channel.finish(), channel.finish()
    crash(worker)
    other("own = client.channel('c'); own.send(2); own.finish()")
    assert list(channel) == [1, 2]


def test_a_batch_waits_for_one_item_and_takes_what_is_there(client, worker, pool):
    channel = client.channel("c")
    with pytest.raises(TimeoutError):
        channel.receive_many(3, 0.01)
    with pytest.raises(bridge.BadRequest, match="most"):
        channel.receive_many(0)
    waiting = pool.submit(channel.receive_many, 3)
    await_waiters(worker)
    channel.send(0)
    assert waiting.result(20) == [0]
    for number in range(1, 6):
        channel.send(number)
    channel.finish()
    assert (channel.receive_many(3), channel.receive_many(3)) == ([1, 2, 3], [4, 5])
    with pytest.raises(bridge.ChannelClosed):
        channel.receive_many(3)


def test_a_batch_of_requests(client, pool):
    channel = client.channel("c")
    replies = pool.map(channel.request, range(5))
    eventually(lambda: channel.stats().queued == 5)
    for request in channel.receive_requests(8):
        request.reply(-request.value)
    assert list(replies) == [0, -1, -2, -3, -4]


def test_a_send_wakes_one_waiter_and_every_item_finds_one(attached, peer, worker):
    other, channel = peer(worker), attached.channel("c", depth=20)
    threads = other("""
        channel = client.channel("c")
        all = [threading.Thread(target=channel.receive, args=[None]) for _ in range(20)]
        [thread.start() or thread.native_id for thread in all]
    """)

    def running():
        tasks = (Path(f"/proc/{other.pid}/task/{thread}") for thread in threads)
        return [task for task in tasks if task.exists()]

    def sleeps_once_settled(count):
        """The kernel counts a sleep as it begins, and lists a thread after Python has let it go."""
        eventually(lambda: len(running()) == count)
        await_waiters(worker, count, other)
        return {(task, (task / "status").read_text().split("ctxt")[1]) for task in running()}

    before = sleeps_once_settled(20)
    channel.send(0)
    assert sleeps_once_settled(19) < before
    for number in range(19):
        channel.send(number)
    assert other("[thread.join() for thread in all]") == [None] * 20
