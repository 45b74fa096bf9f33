"""A peer with nothing but pyzmq and msgpack."""

import random

import msgpack
import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import is_empty


def test_export_import_and_close(ask, attached):
    data = np.arange(6, dtype=np.float32)
    reply = ask({"op": "export", "dtype": "float32", "shape": [2, 3], "id": 9, "new": 1}, data)
    assert (reply["id"], reply["ok"]) == (9, True)
    ref = reply["result"]["ref"]
    assert (ref["route"], ref["owner"], ref["bytes"]) == ("inline", "external", 24)
    assert attached.from_dlpack(ref).numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert ask({"op": "import", "ref": ref["ref"]})["data"] == data.tobytes()
    assert ask({"op": "close", "ref": ref["ref"]})["ok"]
    error = ask({"op": "import", "ref": ref["ref"]})["error"]
    assert error["code"] == "zero_copy_handle_not_found"


def test_an_empty_piece_is_not_an_envelope(ask):
    ref = ask({"op": "export"}, b"")["result"]["ref"]
    assert ref["shape"] == [0]
    assert ask({"op": "import", "ref": ref["ref"], "take": True})["data"] == b""


def test_a_strided_handle_arrives_packed(ask, attached):
    out = attached.empty((3, 4), "uint8")
    out[:] = np.arange(12).reshape(3, 4)
    ref = attached.to_dlpack(out[::-1, 1:3])
    assert list(ask({"op": "import", "ref": ref.ref})["data"]) == [9, 10, 5, 6, 1, 2]


def test_pieces_must_come_in_order_and_seal_only_when_whole(ask, attached):
    transfer = ask({"op": "export", "size_bytes": 6}, b"ab")["result"]["transfer"]
    write = {"op": "write", "transfer": transfer}
    assert "expected 2, got 4" in ask(write | {"offset": 4}, b"ef")["error"]["message"]
    assert "ends at byte 7" in ask(write | {"offset": 2}, b"cdefg")["error"]["message"]
    assert attached.stats().handles == 0
    ref = ask(write | {"offset": 2}, b"cdef")["result"]["ref"]
    first = ask({"op": "import", "ref": ref["ref"], "piece_bytes": 4, "take": True})
    assert attached.stats().handles == 1
    rest = ask({"op": "read", "transfer": first["result"]["transfer"], "offset": 4})
    assert first["data"] + rest["data"] == b"abcdef"
    assert is_empty(attached)


def test_a_lapsed_lease_frees_transfers_and_loses_no_handle(ask, attached):
    ref = attached.to_dlpack(np.zeros(MiB, np.uint8))
    ask({"op": "import", "ref": ref.ref, "piece_bytes": 10, "take": True})
    ask({"op": "export", "size_bytes": MiB})
    assert attached.stats() == bridge.Stats(1, 2 * MiB, 256 * MiB, 2)
    eventually(lambda: attached.stats() == bridge.Stats(1, MiB, 256 * MiB, 1))
    attached.close(ref)
    assert is_empty(attached)


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"strict": True}, "zero_copy_unavailable"),
        ({"allow_fallback": False}, "zero_copy_unavailable"),
        ({"max_bytes": 1999}, "max_bytes_exceeded"),
        ({"max_frame_bytes": 1999}, "bad_request"),
        ({"capacity": 1024, "max_bytes": 4096}, "capacity_exceeded"),
    ],
)
def test_the_worker_enforces_its_own_settings(serve, dial, settings, code):
    assert dial(serve(**settings))({"op": "export"}, bytes(2000))["error"]["code"] == code


def nested(depth):
    return b"\x82\xa2op\xa6export\xa8metadata\x81\xa1a" + b"\x91" * depth + b"\0"


def structured(**field):
    return {"op": "export", "dtype": "|V4", "fields": [{"name": "a", "offset": 0, **field}]}


@pytest.mark.parametrize(
    ("request_", "code", "text"),
    [
        (b"\xc1", "bad_request", "malformed"),
        (b"\xdd\xff\xff\xff\xff", "bad_request", "malformed"),
        (nested(0)[:-1] + b"\xdd\xff\xff\xff\xff", "bad_request", "malformed"),
        (nested(40), "bad_request", "deeper than 32"),
        (nested(200_000), "bad_request", "malformed"),
        (bytes(2 * MiB), "bad_request", "limit"),
        ([1], "bad_request", "Expected `object`"),
        ({"op": "launch"}, "bad_request", "launch"),
        ({"op": "launch", "v": 2}, "bad_request", "version 1"),
        ({"op": "hello", "v": 2}, "bad_request", "version 1"),
        ({"op": "close", "ref": 3}, "bad_request", "$.ref"),
        ({"op": "export", "shape": [3]}, "bad_request", "takes 3 bytes, not 4"),
        ({"op": "export", "shape": [-4]}, "bad_request", "$.shape[0]"),
        ({"op": "export", "shape": [1 << 62] * 9}, "bad_request", "not 4"),
        ({"op": "export", "metadata": {"a": b"raw"}}, "bad_request", "JSON"),
        ({"op": "export", "ttl_s": float("nan")}, "bad_request", "ttl_s"),
        ({"op": "export", "dtype": "O"}, "unsupported_type", "'O'"),
        (structured(dtype="object"), "unsupported_type", "object"),
        (structured(dtype="int64"), "bad_request", "outside"),
        ({"op": "write", "transfer": 1, "offset": 0}, "bad_request", "not in progress"),
        ({"op": "loan", "kind": "dlpack", "size_bytes": 1}, "not_authorized", "attached"),
        ({"op": "reserve", "slots": 1}, "not_authorized", "attached"),
        ({"op": "stats", "token": "guess"}, "not_authorized", "token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_name_their_fault(dial, module_worker, request_, code, text):
    ask = dial(module_worker)
    error = ask(request_, b"data")["error"]
    assert error["code"] == code
    assert text in error["message"]
    assert ask({"op": "stats"})["result"]["used_bytes"] == 0


def test_a_refusal_carries_the_requests_id(ask):
    assert ask({"op": "launch", "id": 5})["id"] == 5
    assert ask({"op": "export", "id": 6}, *[b"x"] * 1000)["id"] == 6


def test_damaged_requests_never_break_the_worker(ask, attached):
    chance = random.Random(0)
    ref = attached.to_dlpack(np.zeros((4, 4)).T)
    seeds = [
        structured(dtype="int16", shape=[2]) | {"metadata": {"a": [1.5, None]}, "ttl_s": 60},
        {"op": "export", "kind": "arrow", "form": "array", "shape": [4], "size_bytes": 4},
        {"op": "import", "ref": ref.ref, "piece_bytes": 9, "kind": "dlpack"},
        {"op": "read", "transfer": 1, "offset": 9},
        {"op": "list", "after": ref.ref, "limit": 3},
        {"op": "cancel", "request": 0, "transfer": 2},
    ]
    for _ in range(3000):
        data = bytearray(msgpack.packb(chance.choice(seeds)))
        for _ in range(chance.randrange(3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        reply = ask(bytes(data), b"data")
        assert reply["ok"] or reply["error"]["code"] != "internal_error"


def test_damaged_arrow_data_is_a_bad_request(ask, attached):
    sink = pa.BufferOutputStream()
    table = pa.table({"s": ["abc", "defg", "hi"]})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    good = sink.getvalue().to_pybytes()
    offsets = np.array([0, 3, 7, 9], np.int32)
    bad = good.replace(offsets.tobytes(), (offsets * [1, 9999, 1, 1]).astype(np.int32).tobytes())

    def through(data):
        return attached.from_arrow(ask({"op": "export", "kind": "arrow"}, data)["result"]["ref"])

    assert through(good).equals(table)
    for data in (bad, good[:-30], b"not arrow"):
        with pytest.raises(bridge.BadRequest, match="valid Arrow"):
            through(data)
