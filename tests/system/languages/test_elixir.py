import os
import subprocess
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import bridge
from benchmarks.elixir import import_and_port
from protocol import conformance
from tests.support.common import ROOT, eventually, snippets
from tests.support.disk import is_noise, noise
from tests.support.observe import is_empty
from tests.support.samples import IN_SEVERAL_BLOCKS, OWN, TABLE, TENSORS, assert_equal
from tests.support.values import Colour, Key, Pair, with_repeats
from tests.unit.codecs.test_trees import assert_same

START_NX = "{:ok, _} = Application.ensure_all_started(:nx)\n"  # as Mix does for a dependency


def output(command):
    result = subprocess.run(**command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def elixir(mix, worker, stack):
    command = mix(worker.endpoint, "run", "--no-compile", Path(__file__).with_name("peer.exs"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(**command, **pipes))
    stack.callback(process.kill)

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return next(s for s in process.stdout if s.startswith(("ok", "{"))).strip()

    ask.process = process
    return ask


def test_its_own_suite(mix, worker, attached):
    assert " 0 failures" in output(mix(worker.endpoint, "test", "--no-compile"))
    eventually(lambda: is_empty(attached))


def test_and_with_nx(mix_with_nx, worker):
    printed = output(mix_with_nx(worker.endpoint, "test", "--no-compile", "test/nx_test.exs"))
    assert "11 tests, 0 failures, 1 excluded" in printed


def test_tensors_pass_between_nx_and_python(mix_with_nx, worker, attached):
    attached.put({"x": torch.arange(6.0).reshape(2, 3).T.bfloat16()}, name="in")
    code = """
        {:ok, conn} = Bridge.start_link()
        {:ok, %{"x" => x}} = Bridge.get(conn, "in", framework: :nx)
        {:ok, _} = Bridge.put(conn, %{sum: Nx.sum(Nx.as_type(x, :f32), axes: [1])}, name: "tree")
        {:ok, _} = Bridge.put(conn, Nx.iota({2, 2}, type: :s16), name: "tensor")
    """
    output(mix_with_nx(worker.endpoint, "run", "--no-compile", "-e", START_NX + code))
    assert_same(attached.get("tree"), {"sum": np.array([3, 5, 7], "float32")})
    assert_same(attached.get("tensor"), np.array([[0, 1], [2, 3]], "int16"))


class TestWithADataDir:
    @pytest.fixture
    def worker(self, serve, tmp_path):
        return serve(capacity="16MiB", data_dir=tmp_path)

    def test_a_spilled_value_comes_back(self, elixir, attached):
        attached.put(noise(1), name="in")
        for _ in range(80):
            attached.put(noise(0))
        assert elixir("pass") == "ok" and is_noise(attached.get("out"), 1)


def test_values_cross_both_ways_and_pins_end_with_their_binaries(elixir, attached):
    assert elixir("own") == "ok" and attached.lookup("out").owner == "elixir"
    assert_equal(attached.get("out"), OWN)
    plain = [None, True, -1.5, float("inf"), "é", b"\xff", -(1 << 70), 1 << 63, ("t", {1: 2})]
    for value in (
        *TENSORS.values(),
        TABLE,
        pa.array([1]),
        IN_SEVERAL_BLOCKS,
        {"all": [TENSORS, TABLE, plain]},
    ):
        attached.put(value, name="in")
        assert elixir("pass") == "ok"
        found = attached.get("out", take=True)
        if isinstance(value, dict):  # Elixir's maps have no order
            found["all"][0] = {key: found["all"][0][key] for key in TENSORS}
        assert_same(found, value)
    del found
    assert attached.stats().used_bytes > 2 * TENSORS["in pieces"].nbytes
    assert elixir("forget") == "ok"
    eventually(lambda: is_empty(attached))

    attached.put(TENSORS["in pieces"], name="in")
    assert elixir("pass") == "ok" and attached.lookup("out").route == "shared"
    attached.close("out")
    assert not is_empty(attached)
    elixir.process.kill()
    eventually(lambda: is_empty(attached) and attached.stats().clients == 1)


def test_other_types_arrive_as_plain_values(elixir, attached):
    frame = pd.DataFrame({"x": [0.5]})
    masked = np.ma.array([1], mask=[True])
    attached.put([date(2024, 2, 29), {1}, Key("a"), Pair(Colour.RED, 2), masked, frame], name="in")
    assert elixir("pass") == "ok"
    parts = {"data": masked.data, "mask": masked.mask}
    expected = ["2024-02-29", [1], {"name": "a", "number": 1}, (1, 2), parts, pa.table(frame)]
    assert_same(attached.get("out"), expected)


@pytest.mark.parametrize("mutable", [False, True])
def test_so_does_a_tree_that_shares(elixir, attached, mutable):
    leaves = attached.get(attached.put([np.ones(1 << 16), np.ones(1 << 17)], mutable=mutable))
    for tree in (leaves, [leaves[0][:3], np.arange(5)]):
        attached.put(tree, name="in", share=True, mutable=mutable)
        assert elixir("pass") == "ok"
        assert_same(attached.get("out"), tree)


def test_what_a_tree_has_twice_is_in_both_places(elixir, attached):
    value, plain = with_repeats()
    attached.put(value, name="in")
    assert elixir("pass") == "ok"
    assert_same(dict(sorted(attached.get("out").items())), plain)


def test_a_mutable_handle_is_copied_and_a_new_worker_is_found(elixir, attached, worker, serve):
    attached.to_dlpack(np.zeros(999), name="in", mutable=True)
    assert elixir("pass") == "ok" and attached.lookup("out").route == "staged"
    worker.stop()
    assert elixir("own").startswith("{:error, {:worker_unavailable")
    client = bridge.connect(serve(worker.endpoint).endpoint)
    assert elixir("own") == "ok" and client.get("out").sum() == 21


@pytest.mark.parametrize(
    ("with_mix", "script", "expected"),
    [
        ("mix", "call_model.exs", "{[4.0, 5.0, 10.0, 9.0], [2, 2], [1, 0]}\n"),
        ("mix_with_nx", "serving.exs", "[[4.0, 5.0]]\n[[10.0, 9.0]]\n"),
    ],
)
def test_the_examples(request, worker, attached, with_mix, script, expected):
    mix = request.getfixturevalue(with_mix)
    folder, channel = ROOT / "examples/elixir", attached.channel("model")
    environ = os.environ | {"BRIDGE_ENDPOINT": worker.endpoint}
    with subprocess.Popen([sys.executable, folder / "model.py"], env=environ):
        try:
            printed = output(mix(worker.endpoint, "run", "--no-compile", folder / script))
        finally:
            channel.finish()
    assert printed == expected


@pytest.mark.parametrize(("with_mix", "count"), [("mix", 1), ("mix_with_nx", 2)])
def test_the_manuals_snippets(request, worker, with_mix, count):
    mix = request.getfixturevalue(with_mix)
    code = "\n".join(snippets(ROOT / "docs/elixir.md", "elixir")[:count])
    code = START_NX * (with_mix == "mix_with_nx") + code
    assert output(mix(worker.endpoint, "run", "--no-compile", "-e", code)) == ""


@pytest.mark.parametrize("enabled", ["true", "false"])
def test_an_item_that_will_not_open_is_set_aside(mix, worker, attached, enabled):
    sender = conformance.Peer(SimpleNamespace(endpoint=worker.endpoint, client_key=None))
    with sender.socket:
        channel = sender.ask("open", name="c")["channel"]
        sender.ask(
            "send", channel=channel, ref=sender.export(b"no tree", kind="tree", transient=True)
        )
        attached.channel("c").send(2)
        code = f"""
        Logger.configure(level: :error)
        {{:ok, conn}} = Bridge.start_link(enabled: {enabled})
        {{:ok, channel}} = Bridge.Channel.open(conn, "c")
        {{:error, _}} = Bridge.Channel.recv(channel)
        {{:ok, 2}} = Bridge.Channel.recv(channel)
        """
        assert output(mix(worker.endpoint, "run", "--no-compile", "-e", code)) == ""
        (name,) = attached.names("set-aside/c/")
        sender.read("import", b"no tree", ref=name)


@pytest.mark.release
def test_the_benchmark_runs(mix, monkeypatch):
    for name in ("MIX_BUILD_PATH", "MIX_ENV"):
        monkeypatch.setenv(name, str(mix("")["env"][name]))
    assert min(import_and_port(1)) > 0
