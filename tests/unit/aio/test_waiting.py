"""Waits take no thread and strand nothing, under asyncio's loop, uvloop and gevent."""

import asyncio
import threading

import numpy as np
import pytest
import uvloop

import bridge
from bridge.client import table_waits
from tests.conftest import MODES
from tests.support.processes import crash, python


@pytest.fixture(params=[asyncio, uvloop])
def play(request, module_worker, mode, monkeypatch):
    monkeypatch.setattr(table_waits, "RECHECK_S", 3600)  # which would hide a lost wake-up

    async def main(story, worker):
        async with bridge.aio.connect(worker.endpoint, **MODES[mode]) as client:
            await story(client, channel := await client.channel("c", depth=1000))
            await channel.delete()

    return lambda story, worker=module_worker: request.param.run(main(story, worker))


def test_many_waits_take_no_more_threads_than_one(play):
    async def story(client, channel):
        threads = threading.active_count()
        waits = [asyncio.create_task(channel.receive()) for _ in range(500)]
        named = [asyncio.create_task(client.lookup("later")) for _ in range(20)]
        await asyncio.sleep(0.1)
        assert threading.active_count() <= threads
        for number in range(500):
            await channel.send(number)
        assert sorted(await asyncio.gather(*waits)) == [*range(500)]
        ref = await client.put(1, name="later")
        assert await asyncio.gather(*named) == [ref] * 20
        await client.close(ref)

    play(story)


@pytest.mark.parametrize("steps", range(4))
def test_cancelling_one_consumer_leaves_the_item_to_the_other(play, module_worker, steps):
    async def story(_, channel):
        first, second = (asyncio.create_task(channel.receive()) for _ in range(2))
        await asyncio.sleep(0.05)
        with bridge.connect(module_worker.endpoint) as sender:
            sender.channel("c").send("item")
        for _ in range(steps):
            await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        assert await (second if first.cancelled() else first) == "item"
        second.cancel()

    play(story)


def test_a_long_stream_of_mixed_sizes_arrives_once_and_in_order(play):
    """Now and then a call that began in place needs the worker, and starts again."""

    async def story(_, channel):
        async def send():
            for number in range(1500):
                await channel.send(np.full(1 << number % 19, number, "i4"))
            await channel.finish()

        sending = asyncio.create_task(send())
        assert [x[-1] async for x in channel] == [*range(1500)]
        await sending

    play(story)


def test_a_cancelled_claim_returns_its_item(play):
    async def story(_, channel):
        async def hold():
            async with channel.claim() as x:
                x[:] = 0
                has_it.set()
                await asyncio.sleep(60)

        has_it, task = asyncio.Event(), asyncio.create_task(hold())
        await channel.send(np.ones(1 << 18))
        await has_it.wait()
        task.cancel()
        async with channel.claim() as x:
            assert x.all()
        stats = await channel.stats()
        assert (stats.queued, stats.claimed, stats.redelivered) == (0, 0, 1)

    play(story)


def test_requests_are_batched_across_a_crash(play, worker):
    async def story(_, channel):
        replies, count = asyncio.gather(*map(channel.request, range(40))), 0
        await asyncio.sleep(0.05)
        crash(worker)
        while count < 40:
            for request in await channel.receive_requests(16):
                await request.reply(-request.value)
                count += 1
        assert await replies == [-number for number in range(40)]

    play(story, worker)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_loop_that_has_ended_leaves_no_thread(module_worker, loop):
    script = f"""
import contextlib, gc, psutil, bridge, {loop}

async def main():
    async with bridge.aio.connect({module_worker.endpoint!r}) as client:
        with contextlib.suppress(TimeoutError):
            await client.channel("empty").receive(0.01)

gc.disable()
{loop}.run(main())
before = psutil.Process().num_threads()
for _ in range(10):
    {loop}.run(main())
print(psutil.Process().num_threads() - before)
"""
    assert int(python(script).stdout) < 5  # each would leave one; a pool may add one of its own


def test_under_gevent_every_wait_yields(module_worker, mode):
    script = f"""
from gevent import monkey
monkey.patch_all()
import gevent, bridge

client = bridge.connect({module_worker.endpoint!r}, **{MODES[mode]})
jobs, full, model = (client.channel(name, depth=1) for name in ("jobs", "full", "model"))
full.send(0)

def locked():
    with client.lock("lock"):
        return "locked"

with client.lock("lock"):
    calls = jobs.receive, lambda: full.send(1), lambda: model.request(2), locked
    waits = [*map(gevent.spawn, calls), gevent.spawn(lambda: client.lookup("name").bytes)]
    gevent.sleep(0.2)
    assert not any(wait.ready() for wait in waits)
jobs.send("job"), full.receive(), next(model.requests()).reply(4), client.put(b"x", name="name")
print([wait.get() for wait in waits][:4])
full.delete(), client.close("name")
"""
    assert python(script).stdout == "['job', None, 4, 'locked']\n"
