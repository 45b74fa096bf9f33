"""Which entries a full cache keeps."""

from collections import OrderedDict

import numpy as np
import pytest

import bridge

SIZE = 1024


def hit_rate(cache, keys, size_bytes=SIZE, settle_every=1):
    """Asking for the totals has the worker evict, as it does by itself during a training step."""
    hits = 0
    for step, key in enumerate(map(int, keys)):
        if cache.get(key) is not None:
            hits += 1
            continue
        cache[key] = np.zeros(size_bytes, np.uint8)
        if step % settle_every == 0:
            cache.stats()
    cache.stats()
    return hits / len(keys)


def lru_hit_rate(keys, entries):
    kept, hits = OrderedDict(), 0
    for key in keys:
        hits += kept.pop(key, False)
        kept[key] = True
        if len(kept) > entries:
            kept.popitem(last=False)
    return hits / len(keys)


def orders(name, count, epochs):
    rng = np.random.default_rng(0)
    return [rng.permutation(count) if name == "shuffled" else range(count) for _ in range(epochs)]


@pytest.mark.parametrize("order", ["shuffled", "in order"])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_each_later_epoch_hits_as_often_as_there_is_room_for(client, order, share):
    cache = client.cache("c", max_bytes=int(200 * share) * SIZE)
    rates = [hit_rate(cache, keys) for keys in orders(order, 200, 4)]
    assert rates[1:] == pytest.approx([share] * 3, abs=0.03)


@pytest.mark.parametrize("order", ["shuffled", "in order"])
def test_so_does_a_cache_that_only_the_arena_limits(serve, stack, order):
    client = stack.enter_context(bridge.connect(serve(capacity="16MiB").endpoint))
    cache = client.cache("c")
    rates = [hit_rate(cache, keys, 32 << 10, 1000) for keys in orders(order, 1024, 4)]
    assert rates[1:] == pytest.approx([0.5] * 3, abs=0.05)


def test_so_does_a_memoized_function(attached):
    @bridge.memoize(client=attached, max_bytes=50 * SIZE)
    def decode(index):
        return np.full(SIZE, index, np.uint8)

    for keys in orders("shuffled", 100, 3):
        hits = decode.stats().hits
        for key in map(int, keys):
            assert decode(key)[0] == key
            decode.stats()
    assert decode.stats().hits - hits >= 45


@pytest.mark.slow
def test_so_does_one_with_more_keys_than_the_worker_remembers(attached):
    cache = attached.cache("c", max_bytes=20_000 * 64)
    rates = [hit_rate(cache, keys, 64, 50) for keys in orders("shuffled", 100_000, 3)]
    assert rates[1:] == pytest.approx([0.2] * 2, abs=0.02)


def test_a_busy_key_does_not_hide_the_epochs(attached):
    cache = attached.cache("c", max_bytes=101 * SIZE)
    epochs = [np.c_[keys, np.full(200, -1)].ravel() for keys in orders("shuffled", 200, 4)]
    assert [hit_rate(cache, keys) for keys in epochs][-1] > 0.72


def zipf(rng, count):
    weights = np.arange(1, 1001) ** -0.9
    return rng.choice(1000, count, p=weights / weights.sum())


def by_recency(rng):
    recent = list(range(1000))
    for depth in zipf(rng, 4000):
        recent.insert(0, recent.pop(depth))
        yield recent[0]


SKEWED = {
    "steady": lambda rng: zipf(rng, 4000),
    "shifting": lambda rng: np.concatenate(
        [rng.permutation(1000)[zipf(rng, 800)] for _ in "12345"]
    ),
    "drifting": lambda rng: (zipf(rng, 4000) + np.arange(4000) // 10) % 1000,
    "by recency": by_recency,
}


@pytest.mark.parametrize("workload", SKEWED)
def test_a_skewed_workload_does_as_well_as_under_lru(attached, workload):
    keys = list(SKEWED[workload](np.random.default_rng(0)))
    cache = attached.cache("c", max_bytes=100 * SIZE)
    assert hit_rate(cache, keys) > lru_hit_rate(keys, 100) - 0.02


@pytest.mark.parametrize(("working_set", "passes"), [(range(1000, 1080), 1), (range(20, 100), 4)])
def test_a_new_working_set_displaces_the_old_one(attached, working_set, passes):
    cache = attached.cache("c", max_bytes=100 * SIZE)
    for keys in orders("in order", 300, 3):
        hit_rate(cache, keys)
    for _ in range(passes):
        hit_rate(cache, working_set)
    assert hit_rate(cache, working_set) == 1


def test_an_entry_that_has_just_been_set_can_be_read(attached):
    cache = attached.cache("c", max_bytes=4 * SIZE)
    for key in [*range(10)] * 3:
        cache[key] = np.full(SIZE, key, np.uint8)
        assert cache.stats().entries <= 4 and key in cache


def test_a_cache_that_was_cleared_survives_epochs_again(attached):
    cache = attached.cache("c", max_bytes=100 * SIZE)
    for keys in orders("in order", 200, 2):
        hit_rate(cache, keys)
    cache.clear()
    assert [hit_rate(cache, keys) for keys in orders("in order", 200, 3)][-1] > 0.45


def test_an_entry_that_is_held_stays_when_the_arena_is_full(serve, stack):
    client = stack.enter_context(bridge.connect(serve(capacity="16MiB").endpoint))
    cache, size_bytes = client.cache("c"), 1 << 20
    hit_rate(cache, range(32), size_bytes)
    held = cache.setdefault(0, np.zeros(size_bytes, np.uint8))
    hit_rate(cache, range(1, 16), size_bytes)
    assert 0 in cache and not held.any()
