"""Locks, and the values that are built under them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from tests.support.observe import address, await_waiters, in_arena
from tests.support.processes import crash, suspend


def never():
    raise AssertionError("it was built again")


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


def test_of_many_callers_one_builds_and_all_share(attached, worker, peer, mode, tmp_path):
    others = [peer(worker, mode) for _ in range(4)]
    for other in others:
        other.send(f"""
            def build():
                print(file=open({str(tmp_path / "builds")!r}, "a"), flush=True)
                client.lookup("go")
                return np.full(100_000, os.getpid())
            int(client.get_or_put("x", build)[-1])
        """)
    await_waiters(worker, 4, *others)
    attached.put(1, name="go")
    assert len({other.receive() for other in others}) == 1
    assert (tmp_path / "builds").read_text() == "\n"


def test_the_builder_gets_the_shared_copy(attached):
    value = attached.get_or_put("x", lambda: {"w": np.ones(9)})
    assert in_arena(address(value["w"]))
    assert address(attached.get_or_put("x", never)["w"]) == address(value["w"])


@pytest.mark.parametrize("end", ["raise KeyError", "os.kill(os.getpid(), 9)"])
def test_the_next_builds_when_one_fails(client, worker, peer, mode, end):
    first = peer(worker, mode)
    first.send(f"""
        def build():
            client.put(1, name="begun"), client.lookup("go")
            {end}
        try: client.get_or_put("x", build)
        except KeyError: pass
    """)
    client.lookup("begun")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(client.get_or_put, "x", lambda: 2)
        await_waiters(worker, 2, first)
        client.put(1, name="go")
        assert second.result() == 2


def test_another_version_is_rebuilt(client):
    assert client.get_or_put("x", lambda: None, version="1") is None
    assert client.get_or_put("x", never, version="1") is None
    assert client.get_or_put("x", lambda: 2, version=1) == 2
    assert client.get_or_put("x", never) == 2 and client.stats().handles == 1


def test_a_wait_for_a_builder_can_run_out_and_holds_up_no_other_name(client):
    begun, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.get_or_put, "x", lambda: (begun.set(), done.wait()))
        begun.wait()
        with pytest.raises(TimeoutError, match="'x'"):
            client.get_or_put("x", never, timeout_s=0)
        with client.lock("x"):
            assert client.get_or_put("y", lambda: 1) == 1
        done.set()
        assert slow.result() == (None, True)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (("x", 5), {}, "build"),
        ((None, never), {}, "name"),
        (("x", never), {"persist": True}, "data_dir"),
        (("x", never), {"version": object()}, "version"),
        (("x", never), {"framework": "none"}, "framework"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_built(any_client, arguments, options, cause):
    with pytest.raises(bridge.BadRequest, match=cause):
        any_client.get_or_put(*arguments, **options)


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
