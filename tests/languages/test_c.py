import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zmq

import bridge
from bridge import dtypes
from tests.formats.test_trees import assert_same
from tests.languages.conftest import build
from tests.languages.samples import OWN, TABLE, TENSORS, assert_equal
from tests.support import ROOT, crash, eventually, groups_of, is_empty, kill_service, suspend

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]


def compiled(prefix, source, target, *flags):
    environ = os.environ | {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    found = build("pkg-config", "--cflags", "--libs", "bridge", env=environ).split()
    build("cc", *flags, source, *found, f"-Wl,-rpath,{prefix}/lib", "-o", target)
    return target


@pytest.fixture(scope="module")
def program(prefix, tmp_path_factory):
    target = tmp_path_factory.mktemp("c") / "peer"
    return compiled(prefix, Path(__file__).with_name("peer.c"), target, *STRICT)


@pytest.fixture
def start(program, stack):
    def peer(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(subprocess.Popen([program, *arguments], **pipes))
        stack.callback(process.kill)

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


def test_every_kind_is_copied_whole(c, attached):
    (backwards := attached.empty(6, "int32"))[:] = range(6)
    others = [
        TABLE,
        pa.array([1, None]),
        {"a": [OWN, TABLE]},
        np.array(["né", ""]),
        backwards[::-2],
    ]
    for value in (*TENSORS.values(), *others):
        attached.put(value, name="in", metadata=(metadata := {"a": [-300, 1.5, "é" * 900, None]}))
        assert c("c in") == "ok" and attached.lookup("out").metadata == metadata
        assert_same(attached.get("out"), value)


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
    header = Path(pytest.importorskip("torch").__file__).parent / "include/ATen/dlpack.h"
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
    peer, sender = start(worker.endpoint, "plain"), attached.channel("c")
    assert peer("g c").startswith("timed_out")
    sender.send(np.ones(1, "u1"))
    stopped = suspend(peer.process.pid)
    eventually(lambda: "g" not in groups_of(worker, "c"))
    stopped.resume()
    assert (told := peer("g c")).startswith("channel_closed (lapsed)") and "the 1 items" in told
    sender.send(np.full(1, 2, "u1"))
    assert peer("g c") == "2 ok"
