"""Sizes, waiting for room, and a worker that is not there."""

import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.common import MiB
from tests.support.observe import await_waiters, is_empty
from tests.support.processes import kill_service, suspend


def zeros(size):
    return np.zeros(size, np.uint8)


def test_max_bytes_is_exact_and_gives_both_sizes(serve, connect):
    client = connect(serve(max_bytes="1MiB"))
    client.close(client.to_dlpack(zeros(MiB)))
    for call in (lambda: client.to_dlpack(zeros(MiB + 1)), lambda: client.empty(MiB + 1, "u1")):
        with pytest.raises(bridge.TooLarge, match=r"1048577 bytes.*max_bytes is 1048576 bytes"):
            call()
    with pytest.raises(bridge.TooLarge, match="max_bytes is 1048576"):
        client.to_arrow(pa.table({"a": zeros(MiB)}))
    assert is_empty(client)


def test_limits_come_before_any_copy(serve, connect):
    client = connect(serve(capacity="1MiB", max_bytes="1TiB"), timeout_s=None)
    huge = np.broadcast_to(np.uint8(1), (1 << 21, 1 << 21))  # copying this would never end
    tracemalloc.start()
    with pytest.raises(bridge.TooLarge):
        client.to_dlpack(huge, shape=-1)
    with pytest.raises(bridge.CapacityExceeded, match="asked for 549755813888 bytes"):
        client.to_dlpack(huge[: 1 << 18])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < MiB


@pytest.mark.parametrize("capacity", [1000, MiB, MiB + 100])
def test_the_whole_capacity_can_be_used(serve, connect, capacity):
    client = connect(serve(capacity=capacity), timeout_s=0)
    for _ in range(3):
        client.close(client.to_dlpack(zeros(capacity)))
    with pytest.raises(bridge.TooLarge):
        client.to_dlpack(zeros(capacity + 1))


@pytest.mark.parametrize("timeout_s", [0, 0.3])
def test_a_full_arena_says_who_holds_it_and_evicts_nothing(serve, connect, peer, timeout_s):
    worker = serve(capacity="4MiB")
    client, other = connect(worker, timeout_s=timeout_s), peer(worker)
    other(f"out = client.empty({2 * MiB}, 'uint8')")
    ref = client.to_dlpack(np.ones(MiB, np.uint8))
    started = time.monotonic()
    with pytest.raises(bridge.CapacityExceeded) as caught:
        client.to_dlpack(zeros(2 * MiB))
    assert time.monotonic() - started >= timeout_s
    assert isinstance(caught.value, TimeoutError)
    for part in (
        "asked for 2097152 bytes (2 MiB), with 1048576 bytes (1 MiB) free",
        "capacity of 4194304 bytes",
        f"views and arrays in pid {other.pid}: 2 MiB",
        f"open handles from pid {os.getpid()}: 1 MiB",
    ):
        assert part in str(caught.value)
    assert client.from_dlpack(ref).numpy().all()


@pytest.mark.parametrize("how", ["close", "drop", "kill", "ttl"])
def test_an_export_waits_for_room(serve, connect, peer, how):
    worker = serve(capacity="1MiB")
    client, holder = connect(worker, timeout_s=None), peer(worker)
    holder(f"out = client.empty({MiB}, 'uint8')")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.to_dlpack, zeros(MiB))
        await_waiters(worker)
        assert not waiting.done()
        assert client.stats().handles == 0  # the waiting thread holds up no other
        if how == "kill":
            holder.kill()
        elif how == "drop":
            holder("del out")
        else:
            ref = holder(
                f"r = client.to_dlpack(out, ttl_s={0.1 if how == 'ttl' else None}); del out; r.ref"
            )
            if how == "close":
                client.close(ref)
        assert waiting.result(20).bytes == MiB


CALLS = {
    "put": lambda client, **limit: client.put(zeros(MiB), **limit),
    "tree": lambda client, **limit: client.put([zeros(MiB)], name="n", **limit),
    "to_dlpack": lambda client, **limit: client.to_dlpack(bytes(MiB), **limit),
    "to_arrow": lambda client, **limit: client.to_arrow(pa.array(zeros(MiB)), **limit),
    "send": lambda client, **limit: client.channel("c").send(zeros(MiB), **limit),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_calls_own_time_limit_covers_the_wait_for_room(serve, connect, call):
    worker = serve(capacity="2MiB")
    patient, hasty = connect(worker, timeout_s=None), connect(worker, timeout_s=0)
    filler = hasty.put(zeros(2 * MiB - 4096))
    with pytest.raises(bridge.CapacityExceeded, match=r"Waited 0\.05 s"):
        CALLS[call](patient, timeout_s=0.05)
    with pytest.raises(bridge.BadRequest, match=r"^timeout_s"):
        CALLS[call](patient, timeout_s=-1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(CALLS[call], hasty, timeout_s=None)
        await_waiters(worker)
        patient.close(filler)
        waiting.result(20)
    assert patient.stats().handles == 1


def test_so_does_that_of_a_request_a_reply_and_empty(serve, stack):
    client = stack.enter_context(bridge.connect(serve(capacity="2MiB").endpoint, timeout_s=None))
    client.put(zeros(2 * MiB - 4096), name="filler")
    model = client.channel("m")
    with ThreadPoolExecutor(1) as pool:
        waiting, request = pool.submit(model.request, 1), next(model.requests())
        for call, value in (
            (model.request, zeros(MiB)),
            (request.reply, zeros(MiB)),
            (client.empty, MiB // 8),
        ):
            with pytest.raises(bridge.CapacityExceeded, match="no room"):
                call(value, timeout_s=0)
        request.reply(2)
        assert waiting.result(20) == 2


def test_a_large_export_is_not_starved_by_smaller_ones(serve, connect):
    worker = serve(capacity="8MiB")
    small, large = (connect(worker, timeout_s=60) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        for _ in range(6):
            small.put(zeros(MiB), ttl_s=0.3)
        waiting = pool.submit(large.put, zeros(7 * MiB), ttl_s=0)
        while not waiting.done():
            small.put(zeros(MiB), ttl_s=0.3)
        assert waiting.result().bytes == 7 * MiB


def test_nor_does_it_stop_the_export_that_would_make_its_room(serve, connect):
    worker = serve(capacity="8MiB")
    holder, large = (connect(worker, timeout_s=None) for _ in range(2))
    held = holder.put(zeros(4 * MiB))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(large.put, zeros(7 * MiB))
        await_waiters(worker)
        holder.close(holder.put(zeros(MiB), timeout_s=0))
        holder.close(holder.put(zeros(MiB))), holder.close(held)
        assert waiting.result(20).bytes == 7 * MiB


def test_own_holdings_fail_at_once(serve):
    with bridge.connect(serve(capacity="3MiB").endpoint, timeout_s=None) as client:
        arrays = [client.empty(MiB, "uint8") for _ in range(3)]
        del arrays[0], arrays[-1]  # leaves room on either side of the one kept
        assert client.empty(2 * MiB, "uint8").size == 2 * MiB
        with pytest.raises(bridge.CapacityExceeded, match="own views"):
            client.empty(2 * MiB + 1, "uint8")
        arrays.clear()
        assert client.empty(3 * MiB, "uint8").size == 3 * MiB


def test_another_threads_export_is_no_holding(serve, connect):
    client = connect(serve(capacity="32MiB"))
    data = zeros(32 * MiB)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.close(client.to_dlpack(data)), range(16)))
    assert is_empty(client)


@pytest.mark.parametrize("size", [4096, MiB])
def test_own_views_fail_at_once(serve, size):
    with bridge.connect(serve(capacity=40 * size).endpoint, timeout_s=None) as client:
        views = [client.from_dlpack(client.to_dlpack(zeros(size)), take=True) for _ in range(40)]
        with pytest.raises(bridge.CapacityExceeded, match="own views"):
            client.to_dlpack(zeros(size))
        views.pop()
        assert client.to_dlpack(zeros(size)).bytes == size


def test_blocks_lent_in_advance_never_stand_in_the_way(serve, connect, peer):
    worker = serve(capacity="1MiB")
    client, steady = connect(worker, timeout_s=0), peer(worker)
    burst = "for i in range(20): client.close(client.to_dlpack(np.full(4096, i, 'u1')))"
    steady(burst)
    stopped = suspend(steady.pid)
    whole = client.to_dlpack(np.full(MiB, 255, np.uint8))
    stopped.resume()
    steady.send(burst)  # must not write into the blocks that it was lent
    await_waiters(worker)
    assert (client.from_dlpack(whole, take=True).numpy() == 255).all()
    steady.receive()
    assert is_empty(client)


def test_a_missing_worker(short_dir, mode):
    with pytest.raises(
        bridge.WorkerUnavailable, match=f"no worker is running at ipc://{short_dir}"
    ):
        bridge.connect(f"ipc://{short_dir}/none", timeout_s=None, enabled=mode == "attached")


def test_a_dead_worker_fails_every_call(serve, connect):
    worker = serve()
    client = connect(worker, timeout_s=None)
    ref = client.to_dlpack(b"x")
    kill_service(worker)
    with pytest.raises(bridge.WorkerUnavailable):
        client.from_dlpack(ref)
    for call in (lambda: client.close(ref), lambda: client.to_dlpack(b"x"), client.stats):
        with pytest.raises(bridge.WorkerUnavailable):
            call()


@pytest.mark.parametrize("end", ["kill", "stop", "disconnect"])
def test_a_wait_ends_with_its_worker_or_client(serve, connect, end):
    worker = serve(capacity="1MiB")
    client = connect(worker, timeout_s=None)
    client.to_dlpack(zeros(MiB))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.to_dlpack, zeros(MiB))
        await_waiters(worker)
        {
            "kill": lambda: kill_service(worker),
            "stop": worker.stop,
            "disconnect": client.disconnect,
        }[end]()
        with pytest.raises(bridge.WorkerUnavailable):
            waiting.result(20)


def test_a_stopped_worker_times_out_and_nothing_is_left(worker, connect):
    client = connect(worker, timeout_s=0.1)
    stopped = suspend(worker.pid)
    for call in (lambda: client.to_dlpack(b"x"), lambda: connect(worker, timeout_s=0.1)):
        with pytest.raises(bridge.WorkerUnavailable, match="did not answer"):
            call()
    stopped.resume()
    client.stats()
    assert is_empty(client)


FAR_TOO_LARGE = {
    "strings": "[text + str(n) for n in range(80)]",
    "short strings": "[text[:1000]] * 1_000_000",
    "bytes": "{n: raw + bytes(n) for n in range(80)}",
    "bytearrays": "[bytearray(raw) for _ in range(80)]",
    "objects": "np.array([text + str(n) for n in range(80)], object)",
    "broadcast": "[np.broadcast_to(np.ones(1), 1 << 30)]",
    "frame": "pd.DataFrame({'a': pd.Series([text] * 1000, dtype=object)})",
    "chunks": "pa.chunked_array([pa.array([text])] * 1000)",
    "stream": "pa.RecordBatchReader.from_batches(batch.schema, itertools.repeat(batch))",
    "records": "bridge.Records([text] * 1000)",
    "polars": "pl.concat([pl.from_arrow(batch)] * 1000, rechunk=False)",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAR_TOO_LARGE)
def test_input_past_a_limit_is_refused_before_it_has_been_copied(serve, peer, mode, kind):
    process = peer(serve(capacity="64MiB"), mode)
    process("""
        import itertools, resource, pandas as pd, polars as pl, pyarrow as pa
        text, raw = "x" * (4 << 20), bytes(4 << 20)
        batch = pa.record_batch({"a": np.arange(1 << 17)})
    """)
    grown_kib = process(f"""
        value = {FAR_TOO_LARGE[kind]}
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            client.put(value)
        except bridge.TooLarge:
            grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        grown
    """)
    assert grown_kib < 200 << 10


def test_an_out_of_room_error_names_every_holder(serve, connect, peer):
    worker = serve(capacity="16MiB")
    holders = [peer(worker) for _ in range(7)]
    for holder in holders[1:]:
        holder("kept = client.empty(2 << 20, 'u1')")
    holders[0]("client.put(np.zeros(2 << 20, 'u1')).ref; client.disconnect()")
    with pytest.raises(bridge.CapacityExceeded) as caught:
        connect(worker).put(zeros(8 * MiB), timeout_s=0)
    assert [f"pid {holder.pid}:" in str(caught.value) for holder in holders] == [True] * 7
