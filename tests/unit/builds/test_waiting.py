"""One caller builds, and the others wait for it."""

import os
import pty
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from tests.support.observe import address, await_waiters, in_arena
from tests.support.processes import Peer, crash, suspend

BUILD = """
    def build():
        client.put(os.getpid(), name="begun")
        client.lookup("go", timeout_s=None)
        return np.full(100_000, os.getpid())
    def call(**options):
        return int(client.get_or_put("x", build, **options)[-1])
"""


@pytest.fixture
def callers(worker, peer, attached):
    """Starts processes, of which the first builds and the rest wait until there is a `go`."""

    def start(count, mode="attached"):
        others = [peer(worker, mode) for _ in range(count)]
        for other in others:
            other(BUILD)
            other.send("call()")
            attached.lookup("begun")
        await_waiters(worker, count, *others)
        return others

    return start


def test_of_many_callers_one_builds_and_all_share(attached, callers, mode):
    others = callers(4, mode)
    attached.put(1, name="go")
    assert {other.receive() for other in others} == {others[0].pid}


def test_the_builder_gets_the_shared_copy(attached):
    first, second = (attached.get_or_put("x", lambda: {"w": np.ones(9)}) for _ in range(2))
    assert in_arena(address(first["w"]))
    assert address(second["w"]) == address(first["w"])


def test_a_paused_waiter_holds_up_nobody(attached, callers):
    builder, paused, last = callers(3)
    stopped = suspend(paused.pid)
    attached.put(1, name="go")
    assert builder.receive() == last.receive() == builder.pid
    stopped.resume()
    assert paused.receive() == builder.pid


def test_when_the_builder_dies_a_waiter_that_is_awake_builds(attached, callers, mode):
    builder, paused, last = callers(3, mode)
    stopped = suspend(paused.pid)
    builder.kill()
    attached.put(1, name="go")
    assert last.receive() == last.pid
    stopped.resume()
    assert paused.receive() == last.pid


def test_the_next_builds_when_one_raises(client, worker):
    def call(fails):
        def build():
            if fails:
                await_waiters(worker, 1)
                raise KeyError
            return 2

        return client.get_or_put("x", lambda: (begun.set(), build())[1], ignore=["fails", "worker"])

    begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(call, True)
        begun.wait()
        assert call(False) == 2
        assert isinstance(first.exception(), KeyError)


def test_a_build_goes_on_across_a_crash_of_the_worker(attached, worker, callers):
    others = callers(3)
    crash(worker)
    attached.put(1, name="go")
    assert {other.receive() for other in others} == {others[0].pid}


def test_waiters_open_the_value_together(attached, worker, peer):
    """Each opening waits for all the others to have begun."""
    others = [peer(worker, pickle=True) for _ in range(3)]
    for other in others:
        other.send("""
            class Slow:
                def __reduce__(self):
                    return meet, ()
            def meet():
                client.put(1, name=f"opening/{os.getpid()}")
                while len(client.names("opening/")) < 3:
                    time.sleep(0.01)
                return "met"
            client.get_or_put("x", lambda: client.lookup("go") and Slow())
        """)
    await_waiters(worker, 3, *others)
    attached.put(1, name="go")
    assert [other.receive() for other in others] == ["met"] * 3


def test_a_wait_can_run_out_and_holds_up_nothing_else(worker, peer, callers, mode):
    (builder,) = callers(1)
    late = peer(worker, mode)
    late(BUILD)
    assert f"'x', and process {builder.pid} is building it" in late("""
        try: call(timeout_s=0)
        except TimeoutError as error: said = str(error)
        said
    """)
    assert late("with client.lock('x'): y = client.get_or_put('y', lambda: 1)\ny") == 1
    assert late("client.get_or_put('x', lambda: 'another program')") == "another program"


def test_a_build_that_needs_itself_is_an_error(client):
    @bridge.memoize(client=client)
    def load():
        return load()

    with pytest.raises(bridge.BadRequest, match="in a circle"):
        load()


@pytest.mark.parametrize("count", [2, 3])
def test_processes_whose_builds_wait_in_a_circle_get_an_error(worker, peer, count):
    others = [peer(worker) for _ in range(count)]
    for number, other in enumerate(others):
        other.send(f"""
            @bridge.memoize(client=client)
            def step(number):
                client.put(1, name=f"begun/{{number}}")
                while len(client.names("begun/")) < {count}:
                    time.sleep(0.01)
                return step((number + 1) % {count})
            try: step({number})
            except bridge.BadRequest as error: said = str(error)
            said
        """)
    assert all("in a circle" in other.receive() for other in others)


def test_a_terminal_is_told_who_is_building(attached, worker, callers, stack):
    (builder,) = callers(1)
    screen, terminal = pty.openpty()
    stack.callback(os.close, screen)
    waiter = stack.enter_context(Peer(stderr=terminal))
    os.close(terminal)
    waiter(f"client = bridge.connect({worker.endpoint!r})")
    waiter(BUILD)
    waiter.send("call()")
    assert (
        f"waiting for process {builder.pid}, which is building x" in os.read(screen, 999).decode()
    )
    attached.put(1, name="go")
    assert waiter.receive() == builder.pid
