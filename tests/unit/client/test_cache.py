"""A mapping that all processes share, and that gives way."""

import multiprocessing
import pickle
import random
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import address, await_waiters, churn, in_arena, is_empty
from tests.support.processes import cli, crash, suspend


def block(value, size_bytes=MiB):
    return np.full(size_bytes, value % 251, np.uint8)


def test_it_behaves_as_a_dict(client):
    cache, plain, rng = client.cache("c"), {}, random.Random(0)
    keys = [*range(-9, 9), 1 << 63, *map(str, range(9)), "", "é" * 2000]
    for step in range(1500):
        key = rng.choice(keys)
        assert (key in cache, cache.get(key, "none")) == (key in plain, plain.get(key, "none"))
        if rng.random() < 0.6:
            cache[key] = plain[key] = rng.choice([step, None, {"a": [step]}])
        else:
            assert cache.pop(key, "none") == plain.pop(key, "none")
    assert dict(cache) == plain and len(cache) == len(plain) and not client.cache("other")
    cache[np.int64(3)] = "three"
    assert cache[3] == "three"
    cache.clear()
    for missing in (cache.__getitem__, cache.__delitem__, cache.pop):
        with pytest.raises(KeyError):
            missing(3)
    assert is_empty(client)


def test_keys_of_each_kind_stay_apart_and_come_back_as_they_were(client):
    keys = ["a", b"a", Path("a"), ("a",), (b"a",), (Path("a"),), (("a",),), (), b"", b"\xff"]
    keys += [("a", "bc"), ("ab", "c"), (1,), ("1",), (1, None), '\0["a"]', '["a"]']
    expected = {key: number for number, key in enumerate(keys)}
    (cache := client.cache("c")).update(expected)
    assert dict(cache) == expected and len(cache) == len(keys)


@pytest.mark.parametrize("key", [1.5, None, [1], (1.5,), 1 << 64, "\ud800", "x" * 5000], ids=type)
def test_a_bad_key_is_refused(any_client, key):
    with pytest.raises(bridge.BadRequest, match="key"):
        any_client.cache("c")[key] = 1


def test_entries_outlast_their_writer_and_a_crash(client, worker, peer):
    writer = peer(worker)
    writer("client.cache('c', max_bytes='8MiB')['k'] = np.arange(9)")
    writer.kill()
    crash(worker)
    cache = client.cache("c")
    assert cache["k"].tolist() == [*range(9)] and cache.get("other") is None
    stats = cache.stats()
    assert (stats.entries, stats.hits, stats.misses, stats.max_bytes) == (1, 1, 1, 8 * MiB)
    assert client.stats().handles == 0 and client.stats().cached_bytes == stats.used_bytes == 128
    assert "\nc " in cli("ls", "--endpoint", worker.endpoint).stdout


def test_a_hit_needs_no_worker_and_copies_nothing(attached, worker):
    (cache := attached.cache("c"))["k"] = block(7)
    stopped = suspend(worker.pid)
    try:
        assert all(cache["k"][-1] == 7 for _ in range(20_000))
        assert in_arena(address(cache.get_or_put("k", None)))
    finally:
        stopped.resume()


def test_the_least_recently_used_go_and_their_views_stay(client, worker, stack):
    cache, events = client.cache("c", max_bytes="8MiB"), bridge.subscribe(worker.endpoint)
    cache[0], cache[1] = block(0), block(1)
    view = cache[1]
    for n in range(2, 40):
        cache[n] = block(n)
        assert cache[0][0] == 0
    stats = cache.stats()
    assert (stats.entries, stats.used_bytes, stats.evictions) == (8, 8 * MiB, 32)
    assert sorted(cache) == [0, *range(33, 40)]
    churn(client)
    assert (view == 1).all()
    assert any(event.metadata.get("reason") == "evicted" for event in stack.enter_context(events))
    assert len(client.cache("c", max_bytes=2 * MiB)) == 2
    with pytest.raises(bridge.TooLarge, match="max_bytes of cache 'c'"):
        client.cache("c")["large"] = block(1, 3 * MiB)
    assert len(cache) == 2


def test_entries_give_way_and_nothing_else_does(serve, connect):
    client = connect(serve(capacity="32MiB"), timeout_s=0)
    cache, channel = client.cache("c"), client.channel("frames", depth=64)
    for n in range(100):
        cache[n] = block(n)
    refs = [client.put(block(n)) for n in range(16)]
    assert 99 in cache
    for n in range(16):
        channel.send(block(n))
    assert not cache
    with pytest.raises(bridge.CapacityExceeded):
        cache[0] = block(0)
    assert cache.get_or_put(0, lambda: 5) == 5 and not cache
    assert [client.get(ref)[0] for ref in refs] == [channel.receive()[0] for _ in refs]


def test_of_many_callers_one_builds_an_entry(attached, worker, peer, mode):
    others = [peer(worker, mode) for _ in range(3)]
    for other in others:
        other.send("client.cache('c').get_or_put(1, lambda: client.lookup('go') and os.getpid())")
    await_waiters(worker, 3, *others)
    attached.put(1, name="go")
    assert len({other.receive() for other in others}) == 1


def test_writers_that_race_and_die_leave_one_entry_for_each_key(attached, worker, peer):
    others = [peer(worker) for _ in range(3)]
    for seed, other in enumerate(others):
        other.send(f"""
            import random
            cache, rng = client.cache("c"), random.Random({seed})
            while True:
                key = rng.randrange(20)
                assert (cache.get(key, np.array([key])) == key).all()
                cache[key] = np.full(99, key)
                cache.pop(rng.randrange(3), None)
        """)
    cache = attached.cache("c")
    eventually(lambda: cache.stats().hits > 100_000, 60)
    crash(worker)
    eventually(lambda: cache.stats().hits > 150_000, 60)
    for other in others:
        assert other.process.poll() is None
        other.kill()
    for key in range(20):
        cache[key] = key
    eventually(lambda: len(cache) == 20)
    assert dict(cache) == {key: key for key in range(20)}
    cache.clear()
    eventually(lambda: is_empty(attached))


def race(others, client, code):
    """Gives what each process makes of the code, once all have begun it together."""
    for other in others:
        other.send(f"cache = client.cache('c'); client.lookup('go')\n{code}")
    client.put(1, name="go")
    return [other.receive() for other in others]


def test_of_those_who_pop_an_entry_one_gets_it(attached, worker, peer, mode):
    attached.cache("c").update({key: key for key in range(600)})
    others = [peer(worker, own) for own in (mode, mode, "attached")]
    popped = race(others, attached, "[cache.pop(key, None) for key in range(600)]")
    assert sorted(key for own in popped for key in own if key is not None) == list(range(600))


def test_popitem_gives_each_entry_once(attached, worker, peer, mode):
    attached.cache("c").update({key: -key for key in range(600)})
    others = [peer(worker, own) for own in (mode, mode, "attached")]
    code = "got = []\ntry:\n  while True: got.append(cache.popitem())\nexcept KeyError: pass\ngot"
    popped = [item for own in race(others, attached, code) for item in own]
    assert sorted(popped) == [(key, -key) for key in range(600)]


def test_all_who_set_a_default_get_the_same_one(attached, worker, peer, mode):
    others = [peer(worker, own) for own in (mode, mode, "attached")]
    got = race(others, attached, "[cache.setdefault(key, os.getpid()) for key in range(300)]")
    assert got == [[attached.cache("c")[key] for key in range(300)]] * 3


def test_a_loop_over_it_skips_what_goes_meanwhile(client):
    cache = client.cache("c")
    for view in (cache.items(), cache.values()):
        cache.update({key: key for key in range(9)})
        assert len([cache.clear() for _ in view]) == 1


def test_unpickling_one_changes_no_limit(attached):
    pickled = pickle.dumps(attached.cache("c", max_bytes="1MiB", ttl_s=5))
    attached.cache("c", max_bytes="9MiB", ttl_s=50)
    stats = pickle.loads(pickled).stats()
    assert (stats.max_bytes, stats.ttl_s) == (9 * MiB, 50)


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_result_is_the_same_with_room_for_it_and_without(client, framework):
    def build():
        return {"image": np.arange(9999), "pair": (1, np.float32(2))}

    roomy, tight = (
        client.cache(size, max_bytes=size, framework=framework) for size in ("1MiB", "1KiB")
    )
    stored, unstored = (cache.get_or_put(1, build) for cache in (roomy, tight))
    assert (len(roomy), len(tight)) == (1, 0)
    assert repr(stored) == repr(unstored)
    assert framework or stored["image"].flags.writeable == unstored["image"].flags.writeable


def test_entries_end_after_the_ttl_even_across_a_crash(client, worker):
    client.cache("other")["k"] = 1
    cache = client.cache("c", ttl_s=1)
    cache["early"] = 1
    cache.get_or_put("built", lambda: 2)
    crash(worker)
    cache["late"] = 3
    eventually(lambda: not any(key in cache for key in ("early", "built", "late")))
    assert "k" in client.cache("other")


def test_it_can_be_sent_to_a_process(attached):
    (cache := attached.cache("c"))["k"] = 5
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(getitem, (cache, "k")) == 5


@pytest.mark.slow
def test_millions_of_keys_leave_the_table_room_for_others(serve, stack):
    client = stack.enter_context(bridge.connect(serve().endpoint, timeout_s=0))
    cache, value, count = client.cache("c"), np.zeros(1, int), 2_200_000
    for key in range(count):
        value[0] = key
        cache[key] = value
    kept = len(cache)
    assert 1_800_000 < kept < count and 0 not in cache
    assert all(cache[key][0] == key for key in range(count - kept, count, 7))
    assert len([client.put(value) for _ in range(300_000)]) == client.stats().handles
