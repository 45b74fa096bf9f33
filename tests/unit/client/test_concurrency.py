"""Threads, finalizers, signals, fork, and processes racing or killed in mid-call."""

import gc
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import await_waiters, churn, is_empty
from tests.support.processes import kill, suspend

# `child(code)` runs code in a forked child of the peer, and returns the value of `result`.
FORK = """
import multiprocessing
here, there = multiprocessing.Pipe()
if (child_pid := os.fork()) == 0:
    here.close()
    try:
        while True:
            exec(there.recv()); there.send(result)
    finally:
        time.sleep(60 if globals().get("linger") else 0)
        os._exit(0)
there.close()
def child(code):
    here.send(code); return here.recv()
child_pid
"""
TAKE_SEVENS = (
    f"x = client.from_dlpack(client.to_dlpack(np.full({MiB}, 7, 'u1')), take=True).numpy()"
)


def test_threads_share_a_client(client):
    def work(seed):
        sizes = np.random.default_rng(seed).choice([64, 64, 64, 5000, 200_000], 200)
        for size in [*sizes, *[64] * 200]:
            view = client.from_dlpack(client.to_dlpack(np.full(size, seed, np.uint8)), take=True)
            assert (view.numpy() == seed).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert is_empty(client)


def test_finalizers_may_call_in_the_middle_of_a_call(client):
    finalized = []

    class Owner:
        def __init__(self):
            self.cycle, self.ref = self, client.to_dlpack(np.arange(3))

        def __del__(self):
            finalized.append(
                client.from_dlpack(self.ref).numpy().sum() + 0 * client.stats().handles
            )
            client.close(self.ref)

    thresholds = gc.get_threshold()
    gc.set_threshold(3, 1, 1)
    try:
        for _ in range(200):
            Owner()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert finalized == [3] * 200
    assert is_empty(client)


def test_both_sides_of_a_fork_keep_working(worker, peer, mode, attached):
    parent = peer(worker, mode)
    parent("for _ in range(40): client.close(client.to_dlpack(np.arange(9)))")
    parent(FORK)
    echo = "int(client.from_dlpack(client.to_dlpack(np.full(9, i)), take=True).numpy()[8])"
    loop = "[" + echo + " for i in range({}, {})]"
    parent(f"here.send('result = {loop.format(1000, 1300)}')")
    assert parent(loop.format(0, 300)) == list(range(300))
    assert parent("here.recv()") == list(range(1000, 1300))
    assert attached.stats().clients == 3
    assert is_empty(attached)


@pytest.mark.parametrize("before", ["pass", "client.disconnect(); del client"])
def test_a_child_keeps_the_views_that_its_parent_drops(worker, peer, attached, before):
    parent = peer(worker)
    parent(f"{TAKE_SEVENS}; {before}")
    parent(FORK)
    parent("del x")
    churn(attached)
    assert parent("child('result = bool((x == 7).all())')")
    parent("child('del x; result = None')")
    eventually(lambda: is_empty(attached))


def test_a_parent_keeps_the_views_that_its_child_drops(worker, peer, attached):
    parent = peer(worker)
    parent(TAKE_SEVENS)
    parent(FORK)
    parent("child('del x; client.disconnect(); result = None'); here.close(); os.wait()")
    churn(attached)
    assert parent("bool((x == 7).all()), client.stats().clients") == (True, 2)


def test_a_living_child_does_not_hide_its_parents_death(worker, peer, attached):
    parent = peer(worker)
    parent(f"linger = True; {TAKE_SEVENS}")
    child_pid = parent(FORK)
    try:
        assert parent("child('result = True')")  # it has run, and closed its parent's socket
        parent(f"later = client.empty({2 * MiB}, 'uint8')")
        assert attached.stats().used_bytes == 3 * MiB
        parent.kill()
        assert attached.stats().used_bytes == MiB
    finally:
        kill(child_pid)
    eventually(lambda: is_empty(attached))


CTRL_C_IN_THE_HOOK = """
def interrupt(*_): raise KeyboardInterrupt
usual, bridge.client.attach._ask_for_grant = bridge.client.attach._ask_for_grant, interrupt
sys.unraisablehook = id
os.register_at_fork(after_in_child=lambda: setattr(bridge.client.attach, "_ask_for_grant", usual))
"""


@pytest.mark.parametrize("then", ["calls", "exits", "outlives its parent"])
@pytest.mark.parametrize("cause", ["a paused worker", "Ctrl-C"])
def test_a_child_that_gets_no_seat_still_has_its_views(worker, peer, attached, cause, then):
    parent = peer(worker)
    parent(f"linger = {then != 'exits'}; {TAKE_SEVENS}")
    if cause == "Ctrl-C":
        parent(CTRL_C_IN_THE_HOOK)
        child_pid = parent(FORK)
    else:
        stopped = suspend(worker.pid)
        child_pid = parent(FORK)
        stopped.resume()
    parent("del x")
    churn(attached)
    assert parent("child('result = bool((x == 7).all())')")
    if then == "calls":
        assert parent("child('result = client.put(1).route')") == "staged"
        churn(attached)
        assert parent("child('result = bool((x == 7).all()); del x')")
        eventually(lambda: attached.stats().used_bytes < MiB)
    elif then == "outlives its parent":
        parent.kill()
        assert attached.stats().used_bytes == MiB
    kill(child_pid)
    eventually(lambda: attached.stats().used_bytes < MiB)


def test_a_fork_waits_once_for_a_paused_worker_however_many_clients_it_has(worker, peer):
    parent = peer(worker)
    parent("""
        clients, asked = [bridge.connect(client.endpoint) for _ in range(5)], []
        usual = bridge.client.attach._ask_for_grant
        bridge.client.attach._ask_for_grant = lambda *given: asked.append(given[1]) or usual(*given)
    """)
    stopped = suspend(worker.pid)
    parent("os.fork() or os._exit(0)")
    stopped.resume()
    assert parent("asked") == [0.25]


def test_a_subprocess_inherits_nothing(attached):
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], close_fds=False, capture_output=True)
    assert b"/proc/" in listing.stdout
    assert b"bridge-" not in listing.stdout


def test_forking_while_other_threads_work(worker, peer, attached):
    parent = peer(worker)
    assert (
        parent(
            """
        stop, latest = False, {}
        def work(n):
            while not stop:
                latest[n] = client.from_dlpack(client.to_dlpack(np.full(70000, n, 'u1')), take=True)
        threads = [threading.Thread(target=work, args=(n,)) for n in range(1, 4)]
        for thread in threads: thread.start()
        codes = []
        for _ in range(30):
            if (pid := os.fork()) == 0:
                client.stats(); time.sleep(0.01)
                os._exit(not all((view.numpy() == n).all() for n, view in latest.items()))
            codes.append(os.waitpid(pid, 0)[1])
        stop = True
        for thread in threads: thread.join()
        latest.clear()
        codes
        """
        )
        == [0] * 30
    )
    assert is_empty(attached)


# Passes handles round through a shared list of ids: publishing, re-exporting and closing at random.
# A block's bytes are all equal, so one that is reused under a reader shows at once.
RACE = """
import random
board = client.from_dlpack({board!r}).numpy()
def race(seconds):
    read, held, end = 0, [], time.monotonic() + seconds
    while time.monotonic() < end:
        place, choice = random.randrange(len(board)), random.random()
        old = board[place].decode()
        try:
            if choice < 0.3:
                stamp = random.randrange(256)
                data = np.full(random.choice([256, 256, 70000]), stamp, 'u1')
                board[place] = client.to_dlpack(data, metadata={{'stamp': stamp}}, ttl_s=1).ref
                client.close(old)
            else:
                view = client.from_dlpack(old, take=choice < 0.7)
                if choice < 0.7:
                    board[place] = client.to_dlpack(view, metadata=view.ref.metadata, ttl_s=1).ref
                held = [view, *held[:random.randrange(3)]]
        except bridge.HandleNotFound:
            continue
        for view in held:
            assert (view.numpy() == view.ref.metadata['stamp']).all()
            read += 1
    return read
"""


@pytest.mark.slow
def test_racing_processes_killed_and_stopped_at_random(serve, peer, stack):
    worker = serve(capacity="64MiB")
    client = stack.enter_context(bridge.connect(worker.endpoint))
    board = client.to_dlpack(np.zeros(4, "S32"), mutable=True)

    def racer(seconds):
        process = peer(worker)
        process(RACE.format(board=board.ref))
        process.send(f"race({seconds})")
        return process

    steady, chance = [racer(6), racer(6)], random.Random(0)
    for _ in range(8):
        victim = racer(60)
        time.sleep(chance.uniform(0.01, 0.1))
        stopped = suspend(chance.choice([victim.pid, worker.pid]))
        time.sleep(0.02)
        stopped.resume()
        assert victim.process.poll() is None
        victim.kill()
    for process in steady:
        assert process.receive() > 1000
        process.exit()
    client.close(board)
    eventually(lambda: is_empty(client))


def test_ctrl_c_interrupts_a_wait_and_leaks_nothing(serve, peer, mode, connect):
    worker = serve(capacity="1MiB")
    client, waiter = connect(worker), peer(worker, mode, timeout_s=None)
    waiter("import signal; _ = signal.signal(signal.SIGINT, signal.default_int_handler)")
    export = f"""
        print(None, flush=True)
        try: result = client.to_dlpack(np.zeros({MiB}, 'u1')).ref
        except KeyboardInterrupt: result = 'interrupted'
        result
    """

    def interrupt(await_it):
        waiter(export)
        await_it()
        os.kill(waiter.pid, signal.SIGINT)
        assert waiter.receive() == "interrupted"

    filler = client.to_dlpack(np.zeros(MiB, np.uint8))
    interrupt(lambda: await_waiters(worker))  # while it waits for room
    client.close(filler)
    eventually(lambda: is_empty(client))
    stopped = suspend(worker.pid)
    # While it waits for a worker that goes on to grant the request
    interrupt(lambda: eventually(lambda: psutil.Process(waiter.pid).status() == "sleeping"))
    stopped.resume()
    assert waiter("client.stats().used_bytes") == 0
    waiter(export)
    assert client.from_dlpack(waiter.receive()).shape == (MiB,)
