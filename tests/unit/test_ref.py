import pickle

import msgpack
import pytest

import bridge

MAP = {
    "kind": "dlpack",
    "device": "cpu",
    "dtype": "float32",
    "shape": [2, 3],
    "owner": "python",
    "ref": "0123456789abcdef0000010000000001",
    "copy": True,
    "bytes": 24,
    "metadata": {"tags": ["a"]},
    "route": "staged",
}
REF = bridge.Ref.from_map(MAP)


def test_a_ref_is_a_frozen_value():
    assert REF.shape == (2, 3)
    assert len({REF, pickle.loads(pickle.dumps(REF))}) == 1
    with pytest.raises(AttributeError):
        REF.owner = "me"
    REF.to_map()["metadata"]["tags"].clear()
    assert REF.to_map() == MAP


def test_the_packed_form_is_the_fields_in_order():
    assert REF.pack() == msgpack.packb(list(MAP.values()))


def test_what_a_later_release_adds_is_ignored():
    assert bridge.Ref.unpack(msgpack.packb([*MAP.values(), "new"])) == REF
    assert bridge.Ref.from_map(MAP | {"new": 1}) == REF


def test_damaged_refs():
    for data in (b"", REF.pack()[:-1], b"\x90", "text"):
        with pytest.raises(bridge.BadRequest, match="not a packed ref"):
            bridge.Ref.unpack(data)
    with pytest.raises(bridge.BadRequest, match=r"\$\.shape"):
        bridge.Ref.from_map(MAP | {"shape": "2x3"})


def test_errors_keep_their_fields_between_processes():
    kind = pickle.loads(pickle.dumps(bridge.InvalidKind("text", "arrow")))
    copy = pickle.loads(pickle.dumps(bridge.ZeroCopyUnavailable("text", "strict")))
    assert (str(kind), kind.stored_kind, copy.reason) == ("text", "arrow", "strict")


def test_every_public_name_loads():
    names = [getattr(bridge, name).__name__.removeprefix("bridge.") for name in bridge.__all__]
    assert names == bridge.__all__
