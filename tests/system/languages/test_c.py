import ctypes
import os
import random
import re
import signal
import subprocess
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import zmq

import bridge
from bridge.wire import dtypes
from bridge.wire.limits import MAX_ERROR_CHARACTERS
from bridge.wire.messages import Export, Import, Opened, Written
from tests.support.common import ROOT, MiB, eventually, snippets
from tests.support.disk import flip_byte, is_noise, noise
from tests.support.observe import churn, groups_of, is_empty
from tests.support.processes import cli, crash, kill_service, suspend
from tests.support.samples import IN_SEVERAL_BLOCKS, OWN, TABLE, TENSORS, assert_equal
from tests.support.toolchains import build, dlpack_header, fixed_addresses, sanitized
from tests.support.values import with_repeats
from tests.unit.codecs.test_trees import assert_same

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]


def compiled(prefix, source, target, *flags):
    environ = os.environ | {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    found = build("pkg-config", "--cflags", "--libs", "bridge", env=environ).split()
    build("cc", *flags, source, *found, f"-Wl,-rpath,{prefix}/lib", "-o", target)
    return target


@pytest.fixture(scope="module", params=["installed", "sanitized"])
def program(request, builds, tmp_path_factory):
    """The command that starts `peer.c`."""
    if request.param == "sanitized":
        return [*fixed_addresses(), sanitized(builds, "address", "peer") / "peer"]
    prefix, target = request.getfixturevalue("prefix"), tmp_path_factory.mktemp("c") / "peer"
    return [compiled(prefix, Path(__file__).with_name("peer.c"), target, *STRICT)]


@pytest.fixture
def start(program, stack):
    def end(process):
        """A sanitizer reports on standard error, and looks for leaks at a normal exit."""
        process.stdin.close()
        assert process.wait(20) in (0, -signal.SIGKILL) and process.stderr.read() == ""

    def peer(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
        process = stack.enter_context(subprocess.Popen([*program, *arguments], **pipes, **options))
        stack.callback(process.kill), stack.callback(end, process)

        def ask(command):
            print(command, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        ask.process, ask.connected = process, process.stdout.readline().strip()
        return ask

    return peer


@pytest.fixture
def c(start, worker, mode):
    peer = start(worker.endpoint, mode)
    assert peer.connected == "ok"
    return peer


def test_c_exports_and_python_imports(c, attached, mode):
    assert (c("o own"), c("b reversed")) == ("ok", "ok")
    routes = [attached.lookup(name).route for name in ("own", "reversed")]
    assert routes == (["shared", "staged"] if mode == "attached" else ["inline"] * 2)
    assert attached.lookup("own").owner == "c"
    for name in ("own", "reversed"):
        assert_equal(attached.get(name, take=True), OWN)
    c.process.stdin.close()
    assert c.process.wait(20) == 0
    eventually(lambda: is_empty(attached))


def test_tensors_go_through_dlpack_with_no_copy_and_a_kill_frees_them(c, attached, mode):
    for tensor in TENSORS.values():
        attached.put(tensor, name="in")
        assert c("t in") == ("flags=1 ok" if mode == "attached" else "flags=2 ok")
        assert attached.lookup("out").route == ("shared" if mode == "attached" else "inline")
        assert_equal(attached.get("out", take=True), tensor)
    assert attached.stats().handles == 0 and is_empty(attached) == (mode == "plain")
    c.process.kill()
    eventually(lambda: is_empty(attached) and attached.stats().clients == 1)


def test_a_spilled_value_comes_back_and_a_damaged_one_is_named(serve, start, mode, stack, tmp_path):
    worker = serve(capacity="16MiB", data_dir=tmp_path)
    client, c = stack.enter_context(bridge.connect(worker.endpoint)), start(worker.endpoint, mode)
    client.put(noise(2), name="bad", persist=True), client.put(noise(1), name="in")
    for _ in range(80):
        client.to_dlpack(noise(0))
    flip_byte(next(tmp_path.glob("values/*.value")), 9)
    assert c("c in") == "ok" and is_noise(client.get("out"), 1)
    assert c("c bad").startswith("storage_error")


def test_every_kind_is_copied_whole(c, attached):
    (backwards := attached.empty(6, "int32"))[:] = range(6)
    others = [
        TABLE,
        pa.array([1, None]),
        {"a": [OWN, TABLE]},
        IN_SEVERAL_BLOCKS,
        np.array(["né", ""]),
        backwards[::-2],
    ]
    for value in (*TENSORS.values(), *others):
        attached.put(value, name="in", metadata=(metadata := {"a": [-300, 1.5, "é" * 900, None]}))
        assert c("c in") == "ok" and attached.lookup("out").metadata == metadata
        assert_same(attached.get("out"), value)


def test_a_table_that_shares_its_columns_is_one_stream(c, attached):
    table = attached.get(attached.put(pa.table({"a": np.arange(9999), "b": np.ones(9999)})))
    table = table.add_column(1, "new", table["a"].cast(pa.int16()))
    attached.put(table, name="in", share=True)
    assert c("c in") == "ok" and attached.get("out").equals(table)


def test_a_tree_is_read_and_built_by_key(c, attached):
    plain = [None, True, -7, 2.0, "é", "", b"\xff", {}, [[]]]
    square = np.arange(9.0).reshape(3, 3)
    leaves = {**TENSORS, "turned": square.T, "table": TABLE, "column": pa.array([1])}
    for tree in ({}, {"plain": plain, "a.b/c": leaves}, {"large": IN_SEVERAL_BLOCKS}):
        attached.put(tree, name="in")
        assert c("R in") == "ok"
        found = attached.get("out")
        assert_same(found, tree)
    attached.put(OrderedDict(day=date(2024, 2, 29), pair=(1, 2), w=torch.ones(2)), name="in")
    assert c("R in") == "ok"
    found = attached.get("out")
    assert torch.equal(found.pop("w"), torch.ones(2))
    assert found == {"day": "2024-02-29", "pair": [1, 2]}
    attached.put(OWN, name="in")
    assert c("R in").startswith("invalid_zero_copy_kind (dlpack)")


def test_what_a_tree_has_twice_is_in_both_places(c, attached):
    value, plain = with_repeats()
    attached.put(value, name="in")
    assert c("R in") == "ok"
    assert_same(attached.get("out"), plain)


def test_a_misused_builder_refuses_and_adds_nothing(c, attached):
    assert c("B out") == "77777777 ok" and attached.get("out") == {"a": 1, "b": []}


def test_a_damaged_tree_is_refused_or_read_within_its_bounds(c, attached):
    transport, chance = attached._connection.transport, random.Random(0)
    ref = attached.put({"x": OWN.T, "t": TABLE, "l": (twice := [1, "a"]), "m": twice})
    whole = bytes(transport.fetch(Import(ref.ref), Opened)[1])
    index_bytes, outcomes = int.from_bytes(whole[-8:], "little") + 8, set()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[-chance.randint(1, index_bytes)] = chance.choice([0, 0x7F, 0x90, 0xCF, 0xDD, 0xFF])
        transport.ask(Export(kind="tree", name="in"), Written, damaged)
        outcomes.add(c("R in").split()[0])
    assert {"ok", "bad_request"} <= outcomes <= {"ok", "bad_request", "unsupported_type"}


def test_a_readers_arrow_data_from_c_is_validated(c, attached):
    damaged = pa.array([b"\xff"]).view(pa.string())
    for value in (damaged, [damaged]):
        attached.put(value, name="in")
        assert c("c in") == "ok"
        with pytest.raises(bridge.BadRequest, match="UTF8"):
            attached.get("out")


def test_errors(c, attached):
    assert c("t nothing").startswith("zero_copy_handle_not_found () no open handle 'nothing'")
    attached.put(np.zeros(1, "datetime64[s]"), name="in")
    assert c("a in").startswith("invalid_zero_copy_kind (dlpack)")
    assert c("t in").startswith("unsupported_type") and attached.stats().handles == 1
    assert c("o " + "a" * 32).startswith("bad_request () name:")
    assert c("o " + "é" * 255) == "ok" != c("o " + "x" * 256)
    assert c("? ").endswith("a required argument is NULL")
    assert c("r empty").startswith("timed_out")
    attached.channel("empty").finish()
    assert c("r empty").startswith("channel_closed (finished)")
    assert c("f ").startswith("worker_unavailable") and c("o after") == "ok"


def test_a_forked_child_keeps_its_parents_views(c, attached):
    attached.put(np.full(MiB, 7, "u1"), name="in")
    assert c("F in") == "ok"
    for _ in range(5):
        churn(attached)
    assert c("") == "7 ok"
    eventually(lambda: is_empty(attached))


def test_names_channels_and_requests_across_a_restart(c, attached, worker):
    channel, model = attached.channel("c"), attached.channel("model")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(c, "l later")
        crash(worker)
        assert attached.put(1, name="later").ref + " ok" == waiting.result(20)
        channel.send(OWN)
        waiting = pool.submit(c, "r c")
        request = next(model.requests())
        crash(worker)
        request.reply(request.value.T * 2)
        assert waiting.result(20) == "ok"
        assert_equal(channel.receive(), OWN.T * 2)
        channel.send(OWN)
        waiting = pool.submit(c, "r c")
        next(model.requests()).fail("no")
        assert waiting.result(20) == "request_failed (failed) no"
    del request
    eventually(lambda: is_empty(attached))
    kill_service(worker)
    assert c("o late").startswith("worker_unavailable")


def test_an_item_in_several_blocks_is_one_run_of_bytes(c, attached):
    channel, model = attached.channel("c"), attached.channel("model")
    channel.send(IN_SEVERAL_BLOCKS)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(c, "r c")
        (request := next(model.requests())).reply(request.value)
        assert waiting.result(20) == "ok"
    assert_same(channel.receive(), IN_SEVERAL_BLOCKS)


def test_a_failures_text_is_cut_and_made_valid_as_in_python(c, attached):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(c, "x model")
        with pytest.raises(bridge.RequestFailed) as caught:
            attached.channel("model").request(1)
        assert waiting.result(20) == "ok"
    assert str(caught.value) == ("\\xff" + "é" * 5000)[:MAX_ERROR_CHARACTERS]


def test_a_name_is_looked_up_only_once(start, worker, attached):
    peer = start(worker.endpoint, "attached")
    attached.put(np.ones(1, "u1"), name="n")
    assert peer("p n") == "1 ok"
    attached.put(np.full(1, 2, "u1"), name="n")
    stopped = suspend(worker.pid)
    assert peer("p n") == "2 ok"
    stopped.resume()


def test_a_socket_path_is_found_as_in_python(start, serve, short_dir, tmp_path, monkeypatch):
    serve(f"{short_dir}/b")
    at_home = os.environ | {"HOME": short_dir}
    assert start("ipc://~/no/../b", "attached", env=at_home).connected == "ok"

    (long := tmp_path / ("d" * 200)).mkdir()
    monkeypatch.setenv("BRIDGE_RUNTIME_DIR", str(long))
    with bridge.connect() as default:
        try:
            assert start("default", "attached")("o own") == "ok"
            assert default.lookup("own").route == "shared"
        finally:
            cli("stop")
    os.rmdir(os.path.dirname(default.endpoint.removeprefix("ipc://")))


def test_a_tcp_connection_is_kept_alive(start, serve):
    worker = serve(listen="tcp://127.0.0.1:0", insecure=True)
    peer, port = start(worker.listen, "attached"), int(worker.listen.rpartition(":")[2])
    assert peer.connected == "ok"

    def timers():
        """The kind of each one that is running on a connection to the worker: 2 is keep-alive."""
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        return set(re.findall(rf":{port:04X} 01 \S+ (\d\d):", tables))

    eventually(lambda: timers() == {"02"})


def test_the_workers_settings_hold(start, serve):
    assert start(serve(strict=True).endpoint, "attached")("b x").startswith("zero_copy_unavailable")
    assert start(serve(max_bytes=23).endpoint, "attached")("b x").startswith("max_bytes_exceeded")
    assert "no worker is running" in start("/nowhere", "attached").connected


def test_over_tcp_with_keys(start, serve, tmp_path):
    (public, secret), (_, stranger) = zmq.curve_keypair(), zmq.curve_keypair()
    (file := tmp_path / "both").write_bytes(b"%s\nsecret-key = %s" % (public, secret))
    worker = serve(listen="tcp://127.0.0.1:0", secret_key=file, authorized_keys=file)
    assert start(worker.listen, "attached", stranger, public).connected.startswith("not_authorized")
    assert start(worker.listen, "attached", secret, public)("o own") == "ok"
    assert_equal(bridge.connect(worker.endpoint).get("own"), OWN)


def test_both_clients_know_the_same_dtypes(prefix):
    library, size = ctypes.CDLL(prefix / "lib/libbridge.so"), ctypes.c_size_t()
    others = "float128 bcomplex32 datetime64 timedelta64[25as] >M8[D] >c16 >u2 |S0 |V12 <U3"
    for name in (*dtypes.DLPACK_TYPES, *others.split()):
        assert library.bridge_item_size(name.encode(), ctypes.byref(size)) == 0
        assert size.value == dtypes.item_bytes(name)
    for name in (b"object", b">f3", b"datetime64[x]", b"", b"<U" + b"9" * 100_000):
        assert library.bridge_item_size(name, ctypes.byref(size)) != 0


def test_the_peer_works_with_dlpacks_own_header(prefix, attached, worker, tmp_path):
    header = dlpack_header()
    target = compiled(
        prefix, Path(__file__).with_name("peer.c"), tmp_path / "p", "-include", header
    )
    attached.put(TENSORS["transposed"], name="in")
    assert build(target, worker.endpoint, "attached", input="t in\n") == "ok\nflags=1 ok\n"
    assert_equal(attached.get("out"), TENSORS["transposed"])


def test_the_example_built_through_cmakes_package(prefix, client, worker, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(example C)
        find_package(Bridge 0.1 REQUIRED)
        add_executable(doubler {ROOT}/examples/c/doubler.c)
        target_compile_options(doubler PRIVATE {" ".join(STRICT)})
        target_link_libraries(doubler Bridge::bridge)
    """)
    build("cmake", ".", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    build("cmake", "--build", tmp_path)
    channel = client.channel("double")
    with subprocess.Popen(tmp_path / "doubler", env={"BRIDGE_ENDPOINT": worker.endpoint}) as server:
        try:
            (kept := client.empty((2, 3), "float32"))[:] = OWN
            for x in (OWN, OWN.T, kept):
                assert_equal(channel.request(x), 2 * x)
            with pytest.raises(bridge.RequestFailed, match="expected a tensor of float32"):
                channel.request("text")
        finally:
            channel.finish()
    assert server.returncode == 0 and (kept == OWN).all()


def test_a_receiver_whose_lease_lapsed_is_told_what_it_lost(start, worker, attached):
    peer, sender = start(worker.endpoint, "plain"), attached.channel("c", overflow="drop_oldest")
    assert peer("g c").startswith("timed_out")
    sender.send(np.ones(1, "u1"))
    stopped = suspend(peer.process.pid)
    eventually(lambda: "g" not in groups_of(worker, "c"))
    stopped.resume()
    assert (told := peer("g c")).startswith("channel_closed (lapsed)") and "the 1 items" in told
    sender.send(np.full(1, 2, "u1"))
    assert peer("g c") == "2 ok"


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_claim_is_acknowledged_returned_or_ended_by_death(c, attached, worker, size):
    sender = attached.channel("c")
    for number in (1, 2, 3):
        sender.send(np.full(size, number, "u1"))
    assert [c(f"{ending} c") for ending in "nknnnh"] == [f"{n} ok" for n in (1, 1, 2, 2, 2, 3)]
    assert c("s ") == "0 1 0 3 1 ok"
    c.process.kill()
    with attached.channel("c", group="g").claim(20) as item:
        assert (item == 3).all()


def test_a_claim_that_outlasts_its_lease_cannot_be_acknowledged(start, worker, attached):
    peer, channel = start(worker.endpoint, "plain"), attached.channel("c", group="g")
    channel.send(np.ones(1, "u1"))
    assert peer("h c") == "1 ok"
    stopped = suspend(peer.process.pid)
    assert channel.receive(20) == 1
    stopped.resume()
    assert peer("K ").startswith("channel_closed (lapsed)")


def test_a_full_group_is_named_and_can_be_deleted(c, attached):
    attached.channel("c", group="g", depth=1, durable=True).close()
    assert c("k c").startswith("timed_out") and c("w c") == "ok"
    assert (told := c("w c")).startswith("timed_out") and "group 'g'" in told
    assert c("d ") == c("d ") == c("w c") == "ok"


def test_batches_of_items_and_of_requests(c, attached):
    channel = attached.channel("c")
    for number in range(4):
        channel.send(np.full(1, number, "u1"))
    assert (c("m c"), c("m c")) == ("0 1 2 ok", "3 ok")
    channel.finish()  # one of two senders
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(channel.request, [np.full(1, 7, "u1")] * 2)
        eventually(lambda: channel.stats().queued == 2)
        assert c("M c") == "7 7 ok" and list(replies) == [7, 7]
    attached.channel("c").finish()
    assert c("m c").startswith("channel_closed (finished)")


def test_the_manuals_program(prefix, worker, attached, tmp_path):
    (source := tmp_path / "main.c").write_text(*snippets(ROOT / "docs/c.md", "c"))
    attached.put({"image": OWN, "id": 7}, name="frame")
    program = compiled(prefix, source, tmp_path / "main", *STRICT)
    build(program, env={"BRIDGE_ENDPOINT": worker.endpoint})
    assert_same(attached.get("result"), {"id": 7, "sum": np.array([21], "float32")})
    attached.put({"id": 7}, name="frame")
    result = subprocess.run(program, env={"BRIDGE_ENDPOINT": worker.endpoint}, capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"key: the dict has no 'image'\n")
