"""The memory of built values comes back."""

import asyncio
import gc
import os
import time
import weakref

import numpy as np
import psutil
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.disk import bytes_on_disk
from tests.support.observe import churn
from tests.support.processes import Peer, cli, is_running, kill_service, python

WAYS = {
    "memoize": lambda client, key, build: bridge.memoize(lambda key: build(), client=client)(key),
    "name": lambda client, key, build: client.get_or_put(key, build),
    "cache": lambda client, key, build: client.cache("c").get_or_put(key, build),
}


@pytest.fixture(params=WAYS)
def load(request):
    """Gives an array, whose first element shows which build it came from."""

    def load(client, key, size_bytes=8 * MiB):
        def build():
            return np.full(size_bytes // 8, time.monotonic_ns())

        return WAYS[request.param](client, key, build)

    return load


@pytest.fixture
def start(serve, stack):
    return lambda **own: stack.enter_context(bridge.connect(serve(**own).endpoint))


def in_sitecustomize(code, folder):
    """The environment of a program whose processes all run that code first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_a_rolling_deploy_holds_two_copies(attached, worker, peer):
    servers = [peer(worker) for _ in range(6)]
    for _ in range(2):
        for number, server in enumerate(servers):
            build = f"lambda: np.full(1 << 20, {number % 2})"
            assert (
                server(f"model = client.get_or_put('model', {build}); int(model[0])") == number % 2
            )
    assert 16 * MiB <= attached.stats().used_bytes < 17 * MiB


def test_in_a_full_arena_what_nobody_holds_gives_way(start, load):
    client = start(capacity="36MiB")
    held = load(client, "held")
    firsts = [load(client, str(number))[0] for number in range(8)]
    assert load(client, "7")[0] == firsts[7]
    assert load(client, "held")[0] == held[0]
    assert load(client, "0")[0] != firsts[0]
    client.put(np.zeros(26 * MiB, "u1"), timeout_s=5)
    assert load(client, "held")[-1] == held[0]


def test_what_lies_unused_goes_and_what_is_held_or_published_stays(start, load):
    client = start(unused_ttl_s=2)
    client.put(1, name="published")
    held = load(client, "held")
    unused = load(client, "unused")[0]
    client.cache("set")["k"] = 1
    eventually(lambda: client.stats().used_bytes < 9 * MiB and not client.cache("set"))
    churn(client)
    assert load(client, "held")[0] == held[-1]
    assert load(client, "unused")[0] != unused
    assert client.get("published") == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_task_that_a_build_leaves_running_keeps_nothing_that_it_captured(attached, way):
    tasks = set()

    def load(table):
        def build():
            tasks.add(asyncio.create_task(asyncio.Event().wait()))
            return table.sum()

        assert WAYS[way](attached, "sum", build) == 3
        return weakref.ref(table)

    async def serve():
        table = load(np.ones(3))
        gc.collect()
        assert tasks and table() is None

    asyncio.run(serve())


def test_they_go_when_the_machine_is_short(start, load, tmp_path, monkeypatch):
    code = f"""
import os, sys
if "bridge.supervisor" in sys.orig_argv:
    from bridge.worker.store.memory_limits import HostMemory
    HostMemory.headroom = lambda self: 0 if os.path.exists("{tmp_path}/short") else 1 << 40
"""
    monkeypatch.setenv(*in_sitecustomize(code, tmp_path).popitem())
    monkeypatch.syspath_prepend(tmp_path)
    client = start()
    held = load(client, "held")
    load(client, "unused")
    (tmp_path / "short").touch()
    eventually(lambda: client.stats().used_bytes < 9 * MiB)
    assert load(client, "held")[0] == held[0]


def test_a_persisted_one_leaves_memory_and_stays_on_disk(start, tmp_path):
    def build():
        return np.full(MiB, time.monotonic_ns())

    client = start(unused_ttl_s=0.3, data_dir=tmp_path)
    first = client.get_or_put("x", build, persist=True)[0]
    eventually(lambda: client.stats().used_bytes < MiB)
    assert client.get_or_put("x", build, persist=True)[0] == first


def test_superseded_versions_do_not_pile_up_on_disk(serve, stack, tmp_path):
    def load(client, edit):
        def build():
            return np.full(MiB // 8, edit), os.urandom(8)

        return client.get_or_put("x", build, persist=True)[1]

    client = stack.enter_context(bridge.connect((worker := serve(data_dir=tmp_path)).endpoint))
    tokens = [load(client, edit) for edit in range(6)]
    for edit in range(6):
        bridge.memoize(lambda: np.ones(MiB // 8), client=client, persist=True, version=edit)()
    eventually(lambda: client.stats().disk.persisted == 2)
    eventually(lambda: bytes_on_disk(tmp_path / "values") < 3 * MiB)
    kill_service(worker)
    client = stack.enter_context(bridge.connect(serve(data_dir=tmp_path).endpoint))
    assert load(client, 5) == tokens[5]


@pytest.mark.parametrize("threads", [0, 3])
def test_the_builder_gives_its_own_copy_back(worker, peer, threads):
    """The pieces are small, so they come from the heap of the thread that makes them."""
    builder = peer(worker)
    builder(f"""
        from concurrent.futures import ThreadPoolExecutor
        np.ones(30 << 20, "u1")  # after which the C library keeps what is freed
        stay = []
        def make(count):
            return [np.ones(1 << 15) for _ in range(count)]
        @bridge.memoize(client=client)
        def load(count):
            with ThreadPoolExecutor(3) as pool:
                parts = list((pool.map if {threads} else map)(make, [count] * 3))
            parts.append(parts)
            stay.append(bytearray(1 << 18))
            return {{"weights": parts[:-1]}}
        load(1) and None
    """)
    process = psutil.Process(builder.pid)

    def private_bytes():
        info = process.memory_info()
        return info.rss - info.shared

    before = private_bytes()
    assert builder("model = load(200); len(model['weights'][2])") == 200
    assert private_bytes() - before < 16 * MiB


# The default worker

PROGRAM = """
    import bridge, os
    from bridge.common.endpoint import Endpoint
    load = bridge.memoize(lambda: os.urandom(4).hex())
    print(load(), Endpoint.resolve(None).worker_pid())
"""


@pytest.fixture
def environ(short_dir):
    own = os.environ | {"BRIDGE_RUNTIME_DIR": short_dir, "BRIDGE_CAPACITY": "64MiB"}
    yield own
    cli("stop", env=own)


@pytest.fixture
def earlier(environ, tmp_path):
    """The environment of a program that has another build of Bridge."""
    code = "from bridge.common import version; version.__version__ = '0.0.1'"
    return environ | in_sitecustomize(code, tmp_path)


def run(environ):
    ran = python(PROGRAM, env=environ)
    assert ran.stderr == ""
    value, pid = ran.stdout.split()
    return value, int(pid)


def test_the_default_worker_keeps_a_result_for_the_next_run(environ):
    assert run(environ) == run(environ)


def test_it_exits_once_its_values_have_lain_unused(environ):
    _, pid = run(environ | {"BRIDGE_UNUSED_TTL_S": "0.5", "BRIDGE_IDLE_EXIT_S": "0.5"})
    eventually(lambda: not is_running(pid))


def test_one_of_another_build_is_replaced(environ, earlier):
    _, old_pid = run(earlier)
    _, new_pid = run(environ)
    assert new_pid != old_pid and not is_running(old_pid)


@pytest.mark.parametrize(
    "keep", ["put(1, name='x')", "cache('c')['k'] = 1", "channel('c', durable=True).send(1)"]
)
def test_it_stays_if_it_has_what_cannot_be_built_again(environ, earlier, keep, stack):
    stack.callback(cli, "stop", "--force", env=environ)
    _, pid = run(earlier)
    python(f"import bridge; bridge.connect().{keep}", env=earlier, check=True)
    assert run(environ)[1] == pid


def test_it_stays_while_it_has_a_client(environ, earlier, stack):
    _, pid = run(earlier)
    stack.enter_context(Peer(env=earlier))("client = bridge.connect()")
    assert run(environ)[1] == pid
