"""What is in `protocol/` agrees with the worker."""

import hashlib
import json
import os
import re
import subprocess
import sys
import types

import jsonschema
import msgpack
import msgspec
import numpy as np
import pytest
import zmq

import bridge
from bridge.common import keys
from bridge.common.endpoint import Endpoint
from bridge.telemetry import events
from bridge.wire.messages import Export, Import, Opened, Written
from bridge.wire.operations import BY_NAME
from codegen import schema
from protocol import conformance
from tests.support.common import ROOT, snippets
from tests.support.observe import is_empty
from tests.support.processes import crash, python

FOLDER = ROOT / "protocol"
SCHEMA = json.loads((FOLDER / "schema.json").read_text())
VECTORS = conformance.VECTORS
TEXT = "".join(page.read_text() for page in FOLDER.glob("*.md"))


def fits(value, reference):
    """The schema spells binary fields as JSON would, in base64."""
    validator = jsonschema.Draft202012Validator({"$defs": SCHEMA["$defs"], **reference})
    return validator.is_valid(msgspec.to_builtins(value))


def named(name):
    return {"$ref": f"#/$defs/{name}"}


def peer_of(worker):
    return conformance.Peer(types.SimpleNamespace(endpoint=worker.endpoint, client_key=None))


def run_conformance(*arguments):
    code = f"""
        import runpy, sys
        sys.modules["bridge"] = sys.modules["numpy"] = sys.modules["msgspec"] = None
        sys.argv[1:] = {arguments!r}
        runpy.run_path({str(FOLDER / "conformance.py")!r}, run_name="__main__")
    """
    return python(code)


def test_the_schema_is_the_generated_one():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(schema.generate()) == SCHEMA


def test_the_text_names_every_operation_field_and_code():
    fields = {field for kind in SCHEMA["$defs"].values() for field in kind.get("properties", ())}
    codes = {error.code for error in (bridge.BridgeError, *bridge.BridgeError.__subclasses__())}
    words = {*BY_NAME, *fields, *codes}
    assert {word for word in words if not re.search(f'[`"]{word}[`":]', TEXT)} == set()


def test_the_worker_gives_the_vectors_exact_bytes(worker):
    replies = conformance.replay(peer_of(worker))
    assert len(replies) == len(VECTORS["exchanges"])
    for exchange, header in replies:
        request, reply = exchange["request"], exchange["reply"]
        assert msgpack.packb(request).hex() == exchange["request_frames"][0]
        assert header.hex() == exchange["reply_frames"][0] == msgpack.packb(reply).hex()
        assert fits(request, SCHEMA) == (request["op"] != "launch") and fits(reply, named("Reply"))


@pytest.mark.parametrize("name", VECTORS["dialogues"])
def test_and_those_of_each_dialogue(worker, name):
    exchanges = VECTORS["dialogues"][name]
    replies = conformance.replay_dialogue(peer_of(worker), exchanges)
    for exchange, reply in zip(exchanges, replies, strict=True):
        assert msgpack.packb(exchange["request"]).hex() == exchange["request_frames"][0]
        assert msgpack.packb(reply).hex() == exchange["reply_frames"][0]
        assert reply == exchange["reply"] and fits(exchange["request"], SCHEMA)


@pytest.mark.parametrize("is_whole", [False, True])
def test_an_interrupted_export_is_retried_as_the_text_says(worker, attached, is_whole):
    peer, begin = peer_of(worker), {"id": 1, "size_bytes": 6, "name": "x"}
    arena, transfer = peer.ask("hello")["arena"], peer.ask("export", b"ab", **begin)["transfer"]
    peer.ask("write", b"cdef"[: 2 + 2 * is_whole], id=2, transfer=transfer, offset=2)
    crash(worker)
    peer.socket = peer.dial(zmq.DEALER, worker.endpoint)
    peer.refused("bad_request", "write", b"ef", id=3, retry=arena, transfer=transfer, offset=4)
    result = peer.ask("export", b"ab", retry=arena, **begin)
    assert ("ref" in result) == is_whole
    if not is_whole:
        peer.ask("write", b"cdef", id=4, transfer=result["transfer"], offset=2)
    assert bytes(attached.get("x")) == b"abcdef" and attached.stats().handles == 1


@pytest.mark.parametrize("length", [90, 91])
def test_the_default_endpoint_is_where_the_text_says(monkeypatch, short_dir, length):
    own = f"/bridge-{os.geteuid()}"
    os.mkdir(base := f"{short_dir}/".ljust(length - len(own), "x"))
    monkeypatch.setenv("BRIDGE_RUNTIME_DIR", base)
    short = f"/tmp{own}-{hashlib.sha256((base + own).encode()).hexdigest()[:10]}"
    assert Endpoint.resolve(None).path == f"{base + own if length <= 90 else short}/default"
    os.rmdir(os.path.dirname(Endpoint.resolve(None).path))


def test_every_reply_of_a_conformance_run_fits_the_schema(worker, monkeypatch):
    ask, seen = conformance.Peer.ask, set()

    def checked(self, op, *piece, **fields):
        result = ask(self, op, *piece, **fields)
        assert fits({"op": op, **fields}, SCHEMA) and fits(result, SCHEMA["results"][op])
        seen.add(op)
        return result

    monkeypatch.setattr(conformance.Peer, "ask", checked)
    monkeypatch.setattr(sys, "argv", ["conformance", worker.endpoint])
    assert conformance.main() == 0
    attached_only = {"loan", "reserve", "segment", "download", "publish", "join", "restore"}
    attached_only.add("rebuilt")
    assert set(BY_NAME) - seen - attached_only == {"ping", "stop", "retire", "marks"}
    assert not fits({"op": "close", "ref": 5}, SCHEMA) and not fits({}, named("Welcome"))


def test_the_data_vectors(worker, attached):
    ref = bridge.Ref.from_map(VECTORS["exchanges"][0]["reply"]["result"]["ref"])
    assert ref.pack().hex() == VECTORS["packed_ref"]["bytes"]
    for name, kind in (("event", events.Event), ("sync", events.Position)):
        assert events.pack(kind(**VECTORS[name]["value"])).hex() == VECTORS[name]["bytes"]
        assert fits(VECTORS[name]["value"], named(kind.__name__))
    tree = VECTORS["tree"]
    ref = attached.put(tree["value"] | {"x": np.array(tree["value"]["x"], "int16")})
    # A map's keys have no set order, and Python writes the root last.
    transport, vector = attached._connection.transport, bytes.fromhex(tree["bytes"])
    written, start = bytes(transport.fetch(Import(ref.ref), Opened)[1]), 64
    assert (written[:start], written[-8:]) == (vector[:start], vector[-8:])
    assert msgpack.unpackb(written[start:-8]) == tree["index"]
    read = attached.get(transport.ask(Export(kind="tree"), Written, vector).ref)
    assert read | {"x": read["x"].tolist()} == tree["value"]
    assert msgpack.packb(tree["index"]).hex() in tree["bytes"] and fits(
        tree["index"], named("Index")
    )


def test_the_runner_passes_with_keys_and_leaves_nothing(serve, tmp_path):
    public, secret = keys.create(f"{tmp_path}/both")
    worker = serve(listen="tcp://127.0.0.1:0", secret_key=secret, authorized_keys=public)
    result = run_conformance(worker.listen, "--client-key", secret, "--worker-key", public)
    assert (result.returncode, result.stderr, result.stdout.count("ok  ")) == (0, "", 25)
    assert is_empty(bridge.connect(worker.endpoint))


def test_the_longest_check_passes_however_slowly_it_runs(clock, serve):
    worker = serve(lease_s=1, orphan_ttl_s=1)
    peer, other = peer_of(worker), peer_of(worker)
    send = other.send

    def send_late(op, **fields):
        if fields["id"] == 1500:
            clock.advance(10, steps=40)  # past both leases
            clock.advance(600)
        send(op, **fields)

    other.send = send_late
    conformance.check_every_request_gets_its_reply(peer, other)
    assert is_empty(bridge.connect(worker.endpoint))


def test_the_runner_can_fail(serve):
    result = run_conformance(serve(allow_fallback=False).endpoint)
    assert result.returncode == 1 and "FAILED  pieces" in result.stdout


@pytest.mark.parametrize(
    "code", [code for page in FOLDER.glob("*.md") for code in snippets(page, "python")]
)
def test_the_first_client(worker, code):
    environ = os.environ | {"BRIDGE_ENDPOINT": worker.endpoint}
    assert subprocess.run([sys.executable, "-c", code], env=environ).returncode == 0
