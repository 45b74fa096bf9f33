"""Locks, and the listing of names."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import bridge
from tests.support.observe import await_waiters
from tests.support.processes import crash, suspend


def test_a_lock_keeps_a_count_right(client, worker, peer, mode):
    count = """
        for _ in range(100):
            with client.lock("count"):
                client.put(client.get("n") + 1, name="n")
    """
    client.put(0, name="n")
    others = [peer(worker, own) for own in (mode, mode, "attached")]
    for other in others:
        other.send(count)
    assert [other.receive() for other in others] == [None] * 3 and client.get("n") == 300


def test_waiters_get_it_in_their_order_even_across_a_crash(client, worker, stack):
    pool, order = stack.enter_context(ThreadPoolExecutor(5)), []

    def take(number):
        with client.lock("l"):
            order.append(number)

    with client.lock("l"):
        for number in range(5):
            pool.submit(take, number)
            await_waiters(worker, number + 1)
        crash(worker)
        await_waiters(worker, 5)
        assert not order
    pool.shutdown()
    assert order == [0, 1, 2, 3, 4]


def test_a_death_releases_it_and_a_time_out_leaves_no_place(attached, worker, peer, mode):
    holder = peer(worker, mode)
    holder("held = client.lock('l'); held.__enter__(); None")
    with pytest.raises(TimeoutError, match=rf"'l'.*held by pid {holder.pid}"):
        with attached.lock("l", timeout_s=0):
            pass
    holder.kill()
    with attached.lock("l", timeout_s=20):
        pass
    assert peer(worker)("with client.lock('l', timeout_s=0): got = True\ngot")


def test_it_is_released_by_an_error_and_never_by_a_forked_child(client):
    with pytest.raises(KeyError), client.lock("l"):
        raise KeyError
    with (lock := client.lock("l", timeout_s=0)):
        with pytest.raises(bridge.BadRequest, match="wait for itself"), client.lock("l"):
            pass
        if not (pid := os.fork()):
            lock.__exit__(None)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        with ThreadPoolExecutor() as pool:
            assert isinstance(pool.submit(lock.__enter__).exception(), TimeoutError)


def test_a_holder_whose_lease_lapsed_is_told(attached, worker, peer):
    holder = peer(worker, "plain")
    holder("held = client.lock('l'); held.__enter__(); None")
    stopped = suspend(holder.pid)
    with attached.lock("l"):
        stopped.resume()
        assert "silent" in holder("""
            try: held.__exit__(None)
            except bridge.LockLost as error: said = str(error)
            said
        """)


def test_names(attached, client):
    for name in ("b/2", "a", "b/1", "b%", "gone"):
        client.put(1, name=name)
    client.close("gone")
    assert client.names() == ["a", "b%", "b/1", "b/2"] and client.names("b/") == ["b/1", "b/2"]


def test_names_beyond_one_reply(attached):
    names = [f"{n:05}" for n in range(8300)]
    for name in names:
        attached.put(1, name=name)
    assert attached.names() == names
