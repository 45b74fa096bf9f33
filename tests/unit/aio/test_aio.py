import asyncio
import inspect
import random
import threading

import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.conftest import MODES
from tests.support.common import MiB, eventually
from tests.support.observe import is_empty, waiting_in
from tests.support.processes import python, suspend


@pytest.fixture
def play(worker, mode):
    """Runs a coroutine function with a client."""

    async def main(story, endpoint):
        async with bridge.aio.connect(endpoint, **MODES[mode]) as client:
            await story(client)

    return lambda story, endpoint=worker.endpoint: asyncio.run(main(story, endpoint))


async def cancel(awaitable, after_s):
    """Whether that came in time."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(after_s)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled(), task


@pytest.mark.parametrize("name", ["Client", "Channel", "Request"])
def test_it_has_the_same_calls(name):
    def calls(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in found if n[0] != "_"}

    assert calls(getattr(bridge.aio, name)) == calls(getattr(bridge, name))


def test_handles(play, worker):
    async def story(client):
        for size in (3, 3, MiB):
            assert (await client.get(await client.put(np.ones(size)), take=True)).sum() == size
        out = await client.empty(4, "f4")
        out[:] = 2
        ref = await client.to_dlpack(out, name="x")
        assert await client.lookup("x") == ref and (await client.from_dlpack("x")).numpy()[0] == 2
        table = pa.table({"a": [1]})
        assert await client.from_arrow(await client.to_arrow(table), take=True) == table
        await client.close(ref)
        with pytest.raises(bridge.HandleNotFound):
            await client.get(ref)
        with pytest.raises(TimeoutError):
            await client.lookup("x", timeout_s=0.1)
        assert (await client.stats()).handles == 0 and client.endpoint == worker.endpoint
        await (other := await bridge.aio.connect(worker.endpoint)).disconnect()
        with pytest.raises(bridge.WorkerUnavailable):
            await other.put(np.ones(3))

    play(story)


@pytest.mark.parametrize("kind", [pa.string_view(), pa.list_view(pa.int8())], ids=str)
def test_a_table_of_views(play, kind):
    table = pa.table({"views": pa.nulls(3, kind)})

    async def story(client):
        assert await client.get(await client.put(table)) == table

    play(story)


def test_many_waiters_starve_nobody(play):
    async def story(client):
        async def serve():
            async for request in client.channel("model").requests():
                await (request.reply(request.value * 2) if request.value else request.fail("zero"))

        async with await client.channel("c", depth=1) as channel, asyncio.TaskGroup() as tasks:
            waiters = [tasks.create_task(channel.receive(60)) for _ in range(50)]
            tasks.create_task(serve())
            model = client.channel("model")
            for n in range(1, 51):
                await channel.send(await model.request(n))
            assert sorted(await asyncio.gather(*waiters)) == list(range(2, 101, 2))
            with pytest.raises(bridge.RequestFailed, match="zero"):
                await model.request(0)
            await model.finish()
            await channel.send("last")
            await channel.finish()
            assert [item async for item in channel] == ["last"] and channel.depth == 1

    play(story)


def test_the_loop_runs_during_a_copy_and_a_silent_worker(play, worker):
    class Slow:
        def __dlpack__(self, **options):
            assert went_on.wait(10)
            return np.ones(3).__dlpack__(**options)

    async def story(client):
        asyncio.get_running_loop().call_later(0.05, went_on.set)
        await client.put(Slow(), name="slow")
        asyncio.get_running_loop().call_later(0.2, suspend(worker.pid).resume)
        assert (await client.stats()).handles == 1

    went_on = threading.Event()
    play(story)


def test_a_cancelled_wait_has_no_later_effect(play, serve, mode):
    async def story(client):
        channel = await client.channel("c", depth=1)
        assert (await cancel(channel.receive(None), 0.1))[0]
        await channel.send("kept")
        assert (await cancel(channel.send(np.ones(9), timeout_s=None), 0.1))[0]
        assert other.channel("c").receive(5) == "kept"
        assert (await cancel(channel.request(np.ones(9), timeout_s=None), 0.1))[0]
        assert (await cancel(client.lookup("none", timeout_s=None), 0.1))[0]
        hog = await client.put(np.ones(3 * MiB, "u1"))
        assert (await cancel(client.put(np.ones(3 * MiB, "u1")), 0.1))[0]
        await client.close(hog)
        with pytest.raises(TimeoutError):
            await channel.receive(0.3)
        eventually(lambda: is_empty(other))

    other = bridge.connect(serve(capacity="4MiB").endpoint)
    play(story, other.endpoint)


def test_cancelling_at_any_moment_leaks_and_loses_nothing(play, attached):
    async def story(client):
        chance, array, channel = random.Random(0), np.ones(MiB // 4), await client.channel("c")
        for _ in range(100):
            cancelled, task = await cancel(client.put(array), chance.random() / 500)
            if not cancelled:
                await client.close(task.result())
        received = []
        for n in range(100):
            await channel.send(n)
            cancelled, task = await cancel(channel.receive(), chance.choice([0, 1e-5, 1e-3]))
            received.append(await channel.receive(5) if cancelled else task.result())
        assert received == list(range(100))
        eventually(lambda: is_empty(attached))
        await cancel(bridge.aio.connect(client.endpoint), 0.001)
        eventually(lambda: attached.stats().clients == 2)

    play(story)


def test_a_wait_that_was_never_cancelled_does_not_keep_python_alive(worker):
    code = f"""
        import asyncio, bridge
        loop, client = asyncio.new_event_loop(), bridge.aio.connect({worker.endpoint!r})
        task = loop.create_task(client.channel("c").receive(None))
        loop.run_until_complete(asyncio.wait([task], timeout=1))
    """
    assert python(code).returncode == 0


def test_locks_caches_and_values_that_are_built_once(worker):
    builds, inside = [], []

    async def build():
        builds.append(await asyncio.sleep(0.01))
        return len(builds)

    async def use(client):
        async with client.lock("l"):
            inside.append(None)
            await asyncio.sleep(0.01)
            assert inside.pop() is None and not inside
        return await client.get_or_put("x", build), await client.cache("c").get_or_put(1, build)

    async def main():
        async with bridge.aio.connect(worker.endpoint) as client:
            assert await asyncio.gather(*(use(client) for _ in range(4))) == [(1, 2)] * 4
            await (cache := client.cache("c")).put("k", 3)
            assert (await cache.pop("k"), await cache.get("k")) == (3, None)
            assert (await client.names(), (await cache.stats()).entries) == (["x"], 1)
            async with client.lock("l"):
                waiter = asyncio.create_task(use(client))
                await asyncio.to_thread(eventually, lambda: waiting_in(worker) == 1)
                waiter.cancel()
                await asyncio.wait([waiter])
            assert await use(client) == (1, 2)

    asyncio.run(main())
