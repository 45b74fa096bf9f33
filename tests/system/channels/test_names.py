import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.common import eventually
from tests.support.observe import await_waiters, churn, is_empty


def test_an_export_replaces_the_name_and_old_views_stay_valid(client):
    first = client.to_dlpack(np.full(1000, 1), name="wëights")
    view = client.from_dlpack("wëights")
    assert view.ref == first == client.lookup("wëights")
    client.to_arrow(pa.table({"a": [2]}), name="wëights")
    assert client.from_arrow("wëights").to_pydict() == {"a": [2]}
    client.put({"v": 3}, name="wëights")
    churn(client, 8000)
    assert (client.get("wëights"), client.stats().handles, view.numpy().sum()) == (
        {"v": 3},
        1,
        1000,
    )
    with pytest.raises(bridge.HandleNotFound, match="replaced"):
        client.get(first)


@pytest.mark.parametrize("how", ["close the name", "close the ref", "take", "ttl"])
def test_a_name_ends_with_its_handle(client, how):
    ref = client.put(np.ones(3), name="x", ttl_s=0.2 if how == "ttl" else None)
    if how == "take":
        assert client.get("x", take=True).sum() == 3
    elif how != "ttl":
        client.close("x" if how == "close the name" else ref)
    eventually(lambda: is_empty(client))
    client.close("x")
    with pytest.raises(bridge.HandleNotFound, match="'x'"):
        client.get("x")
    client.put(7, name="x")
    assert client.get("x") == 7


def test_a_named_handle_is_no_orphan(serve, connect, peer, mode):
    worker = serve(orphan_ttl_s=0)
    producer = peer(worker, mode)
    producer("client.put(1, name='kept'); client.put(2); None")
    producer.exit()
    client = connect(worker)
    eventually(lambda: client.stats().handles == 1)
    assert client.get("kept") == 1


def test_lookup_sleeps_until_there_is_a_newer_version(worker, client, other, pool):
    waiting = pool.submit(client.lookup, "w", timeout_s=None)
    await_waiters(worker)
    assert not waiting.done()
    assert other("client.put(1, name='w').ref") == waiting.result(10).ref
    first = waiting.result()
    for timeout_s in (0, 0.1):
        with pytest.raises(TimeoutError, match="no newer handle got the name 'w'"):
            client.lookup("w", newer_than=first, timeout_s=timeout_s)
    waiting = pool.submit(client.lookup, "w", newer_than=first.to_map())
    assert other("client.put(2, name='w').ref") == waiting.result(10).ref
    latest = other("[client.put(v, name='w') for v in (3, 4)][-1].ref")
    assert client.lookup("w", newer_than=first).ref == latest


@pytest.mark.slow
def test_a_thousand_replacements_fail_no_reader_and_leak_nothing(client, worker, peer):
    client.put(np.zeros(4096), name="w")
    readers = [peer(worker, mode) for mode in ("attached", "plain") * 2]
    for reader in readers:
        reader.send("""
            version = 0
            while version < 1000:
                weights = client.get("w")
                assert weights[0] >= version and (weights == weights[0]).all()
                version = weights[0]
            del weights
        """)
    for version in range(1, 1001):
        client.put(np.full(4096, float(version)), name="w")
        assert client.get("w")[0] == version
    assert [reader.receive() for reader in readers] == [None] * 4
    assert (client.stats().handles, client.stats().used_bytes) == (1, 8 * 4096)


def test_names_that_have_ended_are_forgotten_and_never_confused(attached):
    attached.put("old", name="first")
    assert attached.get("first", take=True) == "old"
    for number in range(2500):
        attached.close(attached.put(number, name=f"short {number}"))
    for number in range(1100):
        attached.put(number, name=f"long {number}")
    with pytest.raises(bridge.HandleNotFound):
        attached.get("first")
    assert [attached.get(f"long {number}") for number in range(1100)] == list(range(1100))


@pytest.mark.parametrize("name", ["", "x" * 256, 3, b"x", "\ud800", "0" * 32])
def test_a_bad_name_is_refused_before_any_copy(client, name):
    with pytest.raises(bridge.BadRequest, match=r"^name: "):
        client.put(np.ones(3), name=name)
    assert is_empty(client)
