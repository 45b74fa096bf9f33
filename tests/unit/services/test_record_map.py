import copy
import ctypes
import ctypes.util
import enum
import multiprocessing
import pickle
import struct
import warnings
from collections.abc import Mapping
from decimal import Decimal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import address, in_arena, is_empty
from tests.support.values import through


@pytest.fixture(autouse=True)
def _unattached_clients_may_copy(_no_unexpected_fallbacks):
    warnings.filterwarnings("ignore", ".*(switched off|not attached)", bridge.FallbackWarning)


def entries(count):
    return ((f"key{n}", {"id": n, "text": f"{n:099}"}) for n in range(count))


def test_it_is_a_read_only_mapping(any_client):
    expected = dict(entries(20_000))
    table = through(any_client, bridge.RecordMap(entries(20_000)))
    assert isinstance(table, Mapping) and len(table._stored.chunks.regions) > 1
    assert table == expected and expected == table and table != expected | {"key0": 1}
    assert list(table.items()) == list(expected.items()) and len(table.values()) == 20_000
    assert list(reversed(table)) == list(reversed(expected))
    assert "key7" in table and "key" not in table and table.get("key", 5) == 5
    assert table.get_many(iter(["key1", 1, "key1"]), 0) == [expected["key1"], 0, expected["key1"]]
    with pytest.raises(KeyError) as raised:
        table["a", 1]
    assert raised.value.args == (("a", 1),)
    with pytest.raises(TypeError):
        table["key0"] = 1
    table["key0"]["id"] = "changed"
    assert table["key0"]["id"] == 0 and through(any_client, bridge.RecordMap()) == {}


KEYS = st.recursive(
    st.integers()
    | st.integers(-3, 3)
    | st.binary(max_size=3)
    | st.text(st.characters(), max_size=9),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=4,
)


def test_it_agrees_with_a_dict(own):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(KEYS, st.integers()), max_size=20), st.lists(KEYS, max_size=5))
    def check(pairs, others):
        pairs += [(key, "again") for key, _ in pairs[::3]]
        expected = dict(pairs)
        table = through(own, bridge.RecordMap(pairs))
        assert list(table.items()) == list(expected.items())
        keys = [*expected, *others]
        assert table.get_many(keys) == [expected.get(key) for key in keys]

    check()


def test_keys_that_a_dict_would_find(own):
    class Colour(enum.StrEnum):
        RED = "red"

    expected = {1: "one", "red": 2, (1, "red"): 3, 1 << 80: 4, -(1 << 63): 5, "\udc80": 6, b"1": 7}
    table = through(own, bridge.RecordMap(expected))
    probes = [True, 1.0, np.int64(1), np.float32(1), Decimal(1), 1.5, float("nan"), None, 1j, "1"]
    probes += [Colour.RED, np.str_("red"), (1.0, Colour.RED), float(1 << 80), *expected]
    assert [table.get(key) for key in probes] == [expected.get(key) for key in probes]
    assert table.get_many(np.array([1, -1])) == ["one", None]
    for unhashable in ([1], (1, {}), np.ones(2)):
        with pytest.raises(TypeError):
            table[unhashable]
    for keys in ("red", np.ones((1, 2), int)):
        with pytest.raises(bridge.BadRequest, match="keys: expected"):
            table.get_many(keys)
    assert through(own, bridge.RecordMap(zip(np.arange(2), "ab", strict=True))) == {0: "a", 1: "b"}
    assert through(own, bridge.RecordMap(pd.Series([5], ["a"]))) == {"a": 5}


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ([(1.5, 0)], "keys are .* got 1.5"),
        ([((1, None), 0)], r"keys are .* got \(1, None\)"),
        ([(True, 0)], "keys are .* got True"),
        ([(np.ones(2), 0)], "keys are .* got array"),
        ([(1, 2), 3], "entry 1: expected a key and a value"),
        ([("lock", object())], "the entry of 'lock'"),
    ],
)
def test_a_bad_entry_is_named_and_nothing_is_kept(attached, pairs, cause):
    with pytest.raises(bridge.BridgeError, match=cause):
        attached.put(bridge.RecordMap(pairs))
    eventually(lambda: is_empty(attached))


def test_an_iterator_is_never_silently_read_twice(own):
    table = bridge.RecordMap(entries(3))
    assert through(own, table) == through(own, table) == table == dict(entries(3))
    broken = bridge.RecordMap(iter([(1, 2), (1.5, 3), (2, 4)]))
    for cause in ("keys are", "an earlier put failed.*keys are"):
        with pytest.raises(bridge.BadRequest, match=cause):
            own.put(broken)


def test_it_nests_and_its_arrays_stay_in_place(own):
    inner = bridge.RecordMap({"a": np.ones(1000), "rows": bridge.Records([1, 2])})
    for extra in (None, object()):  # the second has the whole value pickled
        value = through(own, [bridge.RecordMap({1: inner}), extra])
        assert value[0][1]["rows"] == [1, 2] and in_arena(address(value[0][1]["a"]))


def test_a_memoized_map_has_tensors_and_counts_in_other_builds(own):
    @bridge.memoize(client=own)
    def load(count):
        return bridge.RecordMap((n, torch.full([5000], n)) for n in range(count))

    @bridge.memoize(client=own)
    def total(table):
        return sum(int(row[0]) for row in table.values())

    table = load(3)
    table[2].zero_()
    assert table[2][0] == 2
    equal = through(own, bridge.RecordMap(table))
    assert [total(table), total(load(4)), total(equal)] == [3, 6, 3] and total.stats().hits == 1


def look_up(table):
    return table["key7"]["id"], table._stored is not None


def test_another_process_gets_a_reference_and_a_file_the_entries(own):
    table = through(own, bridge.RecordMap(entries(1000)))
    assert len(ForkingPickler.dumps(table)) < 1000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(look_up, [table]) == (7, True)
    assert pickle.loads(pickle.dumps(table)) == table and copy.deepcopy(table) is table


def test_it_persists(serve, tmp_path):
    with serve(data_dir=str(tmp_path)) as worker, bridge.connect(worker.endpoint) as client:
        client.put(bridge.RecordMap([*entries(100), ("key0", 0)]), name="table", persist=True)
    with bridge.connect(serve(data_dir=str(tmp_path)).endpoint) as client:
        assert client.get("table") == dict(entries(100)) | {"key0": 0}


def test_building_and_reading_take_little_private_memory(module_worker, peer):
    built, read = peer(module_worker)("""
        from tests.support.observe import private_bytes
        client.get(client.put(bridge.RecordMap({1: 2})))[1]
        before = private_bytes()
        gains = []
        def pairs():
            for n in range(100_000):
                yield f"{n:0200}", {"id": n}
            gains.append(private_bytes() - before)
        table = client.get(client.put(bridge.RecordMap(pairs())))
        assert all(table[key] == value for key, value in table.items())
        gains[0], private_bytes() - before
    """)
    assert built < 5 * MiB and read < MiB


def slots_of(table):
    data = bytes(table._index.table)
    return data[:16], np.frombuffer(data, "<u8", offset=16)


def test_keys_that_collide_in_a_dict_are_spread_out(own):
    keys = [n * ((1 << 61) - 1) for n in range(3000)]
    first, second = (through(own, bridge.RecordMap((key, 0) for key in keys)) for _ in range(2))
    (secret, slots), (other_secret, _) = slots_of(first), slots_of(second)
    assert len({hash(key) for key in keys}) == 1 and secret != other_secret
    assert np.diff(np.flatnonzero(slots == 0)).max() < 500


def test_a_reader_written_from_the_specification_finds_each_key(own):
    if not (library := ctypes.util.find_library("sodium")):
        pytest.skip("libsodium, whose SipHash is the reference here, is not installed")

    def encoded(key):
        if type(key) is tuple:
            return struct.pack("<cI", b"t", len(key)) + b"".join(map(encoded, key))
        if type(key) is int and abs(key) < 1 << 63:
            return struct.pack("<cq", b"i", key)
        tag = {str: b"s", bytes: b"b", int: b"n"}[type(key)]
        data = key if tag == b"b" else (hex(key) if tag == b"n" else key).encode()
        return struct.pack("<cI", tag, len(data)) + data

    keys = ["", "é", b"\0", -5, -(1 << 70), (1, ("a",)), *("x" * n for n in range(1, 20))]
    table = through(own, bridge.RecordMap((key, None) for key in keys))
    secret, slots = slots_of(table)
    chunk = bytes(table._stored.chunks.regions[0])
    ends = np.frombuffer(chunk[-8 * len(keys) :], "<u8").tolist()
    for position, key in enumerate(keys):
        data, digest = encoded(key), ctypes.create_string_buffer(8)
        ctypes.CDLL(library).crypto_shorthash(digest, data, ctypes.c_uint64(len(data)), secret)
        tag, low = divmod(int.from_bytes(digest.raw, "little"), 1 << 40)
        tried = np.roll(slots, -(low % len(slots))).tolist()
        assert (tag << 40 | position + 1) in tried[: tried.index(0)]
        assert chunk[: ends[position]].endswith(data + struct.pack("<I", len(data)))


def test_damaged_bytes_from_a_peer_never_crash_a_reader(module_worker):
    from bridge.client.lowlevel import LowLevel
    from bridge.codecs.copies.account import Account
    from bridge.codecs.tree_reader import Reading
    from bridge.frameworks.known import Choice

    pairs = [*entries(5), ((1, b"x"), 1 << 70), (1 << 70, 0), ("key0", 1)]
    with bridge.connect(module_worker.endpoint) as client:
        ref = client.put(bridge.RecordMap(pairs))
        stored = LowLevel(client).load(ref, lambda data: data)
        flat = b"".join(map(bytes, stored.buffers))
        rng, refusals = np.random.default_rng(0), 0
        for _ in range(2000):
            region = bridge._native.Region.allocate(len(flat))
            memoryview(region)[:] = flat
            for place in rng.integers(len(flat), size=3):
                memoryview(region)[place] = rng.integers(256)
            try:
                table = Reading.of(stored, Choice(), Account()).inner(Choice(), True, False)
                table = table.unpack(region.as_read_only())
                if isinstance(table, bridge.RecordMap):
                    table.get_many([key for key, _ in pairs])
                    list(table.items())
            except bridge.BridgeError:
                refusals += 1
    assert 500 < refusals < 2000
