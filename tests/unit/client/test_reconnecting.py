"""Clients wait for a service that is starting, and follow one that is restarted."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from tests.support.observe import await_call
from tests.support.processes import cli, kill_service


def test_connect_waits_for_a_worker(serve, short_dir):
    path = f"{short_dir}/later/b"
    with pytest.raises(TimeoutError, match=r"Waited 0\.1 s"):
        bridge.connect(path, wait_s=0.1)
    assert "Waited 0.1 s" in cli("ls", "--endpoint", path, "--wait-s", "0.1").stderr
    with ThreadPoolExecutor() as pool:
        early = pool.submit(bridge.connect, path, wait_s=60)
        await_call("once_started")
        serve(path)
        with early.result() as client:
            assert client.get(client.put(1)) == 1


@pytest.mark.parametrize("end", [bridge.Worker.stop, kill_service])
def test_the_next_call_reaches_the_new_service(serve, connect, end):
    client = connect(worker := serve())
    view = client.get(old := client.put(np.arange(9)))
    channel, cache = client.channel("c"), client.cache("c", max_bytes=4096)
    cache["k"] = 1
    with pytest.raises(bridge.LockLost), client.lock("l"):
        end(worker)
    with pytest.raises(bridge.WorkerUnavailable):
        client.put(1)
    serve(worker.endpoint)
    assert client.get(client.put(bridge.Records(n for n in range(3))))[2] == 2
    with pytest.raises(bridge.HandleNotFound):
        client.get(old)
    client.close(old)
    assert view.tolist() == [*range(9)] and client.get(client.put(view))[8] == 8
    assert cache.get_or_put("k", lambda: 2) == 2 and cache.stats().max_bytes == 4096
    with pytest.raises(bridge.WorkerUnavailable, match="open them again"):
        channel.send(1)
    client.disconnect()
    with pytest.raises(bridge.WorkerUnavailable, match="disconnected"):
        client.stats()


def test_threads_wait_for_it_and_end_up_as_one_client(serve, connect):
    client = connect(worker := serve(), wait_s=60)
    worker.stop()
    with ThreadPoolExecutor(4) as pool:
        refs = pool.map(client.put, range(4))
        await_call("once_started")
        serve(worker.endpoint)
        assert [*map(client.get, refs)] == [0, 1, 2, 3]
    assert client.stats().clients == 1


def test_so_does_an_asyncio_client(serve):
    async def main():
        async with bridge.aio.connect((worker := serve()).endpoint) as client:
            for _ in range(2):
                for _ in range(9):
                    assert (await client.get(await client.put(np.ones(3)))).sum() == 3
                worker.stop()
                worker = serve(worker.endpoint)

    asyncio.run(main())
