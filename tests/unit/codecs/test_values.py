"""Everyday Python comes back as it was put, with no pickle."""

import argparse
import dataclasses
import datetime as dt
import enum
import gc
import os
import time
import uuid
from collections import ChainMap, Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from zoneinfo import ZoneInfo

import dateutil.tz
import ml_dtypes
import msgpack
import numpy as np
import pandas as pd
import pytest
import pytz
import scipy.sparse
import torch
import xarray
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bridge
from bridge.wire.messages import Import, Opened
from tests.support import values as v
from tests.support.observe import address, in_arena, is_empty
from tests.support.values import assert_exact, through
from tests.unit.codecs.test_trees import put_bytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")

OSLO = ZoneInfo("Europe/Oslo")
EYE = np.eye(4, dtype="f4") * [1, 2, 3, 4]
ALIGNED = np.dtype([("a", "u1"), ("b", "f8")], align=True)
FORMATS = ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]
SPARSE = [f"{f}_{kind}" for f in FORMATS for kind in ("array", "matrix")]
VALUES = {
    "date": lambda: dt.date(2024, 2, 29),
    "times": lambda: [dt.time(1, 2, 3, 4), dt.time(1, fold=1, tzinfo=OSLO), dt.datetime.max],
    "second 02:30": lambda: dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=OSLO),
    "offsets": lambda: [dt.UTC, dt.timezone(dt.timedelta(seconds=-1), "odd")],
    "pytz": lambda: [
        pytz.timezone("Europe/Oslo").localize(dt.datetime(2024, 7, 1)),
        pytz.UTC,
        pytz.FixedOffset(90),
    ],
    "dateutil": lambda: [
        dateutil.tz.gettz("Asia/Tokyo"),
        dateutil.tz.UTC,
        dateutil.tz.tzoffset("x", 60),
    ],
    "durations": lambda: [dt.timedelta.max, dt.timedelta(microseconds=-1)],
    "numbers": lambda: [Decimal("1.50"), Decimal("-sNaN7"), Decimal("1E+400"), Fraction(1, 3)],
    "uuid": lambda: uuid.UUID(int=1 << 100),
    "paths": lambda: [Path("a/b"), Path("\udcff\n"), PurePosixPath("/"), PureWindowsPath("C:/x")],
    "sets": lambda: [{1, "a", (2, 3)}, frozenset([frozenset()]), set()],
    "bytearray": lambda: bytearray(b"\0a"),
    "indexers": lambda: (range(1, 9, 2), slice(None, 3), ...),
    "deque": lambda: deque([np.ones(2)], 3),
    "mappings": lambda: [Counter("aab"), ChainMap({1: 2}), MappingProxyType({1: 2}), v.Batch(a=1)],
    "defaultdict": lambda: defaultdict(list, a=[1]),
    "namespaces": lambda: [SimpleNamespace(a=1), argparse.Namespace(lr=0.1)],
    "keys": lambda: {dt.date.min: 1, v.Key("a"): 2, v.Colour.RED: 3, v.Pair(1, 2): 4},
    "ordered": lambda: [OrderedDict(a=dt.date.max), {1}],
    "dataclass": lambda: v.Sample(torch.ones(2), v.Box[int](v.Box.Inner())),
    "named tuples": lambda: [
        v.Pair(v.Step(np.ones(2)), 1),
        torch.ones(2, 2).max(0),
        time.gmtime(0),
    ],
    "enums": lambda: [*v.Colour, v.Level.LOW, v.Split.TRAIN, ~v.Access(0), v.Access(0)],
    "subclasses": lambda: [v.Tagged([1], "t"), v.Text("a"), v.Attributes(a=1)],
    "masked": lambda: np.ma.array([[1, 2]], mask=[[0, 1]], fill_value=9, hard_mask=True),
    "unmasked": lambda: [np.ma.array([1], "i1"), np.ma.array([1.0], mask=[False]), np.ma.masked],
    "matrix": lambda: np.matrix([[1, 2]]),
    "recarray": lambda: np.rec.fromarrays([[1, 2]], names="a"),
    "aligned": lambda: np.zeros(2, ALIGNED),
    "metadata": lambda: np.ones(2, np.dtype("i1", metadata={"enum": {"on": 1}})),
    "nested metadata": lambda: np.zeros(2, [("a", np.dtype("i1", metadata={"unit": "m"}), 2)]),
    "objects": lambda: np.array([["a", None], [(1, 2), 1 << 70]], object),
    "dtypes": lambda: [
        ALIGNED,
        *map(np.dtype, ["O", ">f4", "M8[s]", "(2,3)u1", ml_dtypes.bfloat16]),
    ],
    **{name: lambda name=name: getattr(scipy.sparse, name)(EYE) for name in SPARSE},
    "parameter": lambda: torch.nn.Parameter(torch.ones(2)),
    "frozen parameter": lambda: torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16), False),
    "leaf": lambda: torch.ones(2, requires_grad=True),
    "torch constants": lambda: [torch.bfloat16, torch.device("cuda:1"), torch.Size([1, 2])],
    "sparse coo": lambda: torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,)),
    "sparse csr": lambda: torch.tensor(EYE).to_sparse_csr(),
    "sparse bsc": lambda: torch.tensor(EYE).to_sparse_bsc((2, 2)),
    "quantized": lambda: torch.quantize_per_tensor(
        torch.tensor(EYE).float().T, 0.1, 3, torch.qint8
    ),
    "by channel": lambda: torch.quantize_per_channel(
        torch.ones(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8
    ),
    "pandas scalars": lambda: [
        pd.Timestamp("2024-10-27 01:30:00.000000001", tz="UTC").tz_convert("Europe/Oslo"),
        pd.Timestamp("2024").as_unit("s"),
        pd.Timedelta(1),
        pd.Period("2024Q1"),
        pd.Interval(0, 1, "both"),
        pd.NA,
        pd.NaT,
        pd.DateOffset(months=1),
        pd.offsets.CustomBusinessDay(holidays=["2024-01-01"]),
    ],
    "pandas parts": lambda: [
        pd.date_range("2024", periods=2, tz="Asia/Tokyo"),
        pd.Categorical(["a", None]),
        pd.array([1, None]),
        pd.Index([str(n) for n in range(99)]),
        pd.CategoricalDtype(),
        pd.Int8Dtype(),
    ],
}
if hasattr(np.dtypes, "StringDType"):
    VALUES["strings"] = lambda: np.array(["a", None], np.dtypes.StringDType(na_object=None))


@pytest.mark.parametrize("name", VALUES)
def test_it_comes_back_exactly(any_client, name):
    value = VALUES[name]()
    assert_exact(through(any_client, value), value)
    tree = {"a": [value, 1], 2: v.Box(value)}
    assert_exact(through(any_client, tree), tree)


_zones = st.none() | st.timezones()
_keys = (
    st.dates()
    | st.datetimes(timezones=_zones)
    | st.times(timezones=_zones)
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.fractions()
    | st.sampled_from(v.Colour)
    | st.builds(v.Key, st.text())
)
_values = st.recursive(
    _keys | st.sets(_keys, max_size=3) | st.integers() | st.builds(np.ones, st.integers(0, 3)),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(_keys, inner).map(OrderedDict)
        | st.builds(v.Sample, inner, inner)
        | st.builds(v.Tagged, st.lists(inner), inner)
        | st.builds(v.Pair, inner, inner)
    ),
    max_leaves=10,
)


@given(_values)
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_mixture(any_client, value):
    assert_exact(through(any_client, value), value)


def test_attributes_come_too_and_no_code_of_the_class_runs(any_client):
    sent = [v.Sample(1), v.Tagged([], "t"), v.Attributes(a=1), defaultdict(int)]
    gc.collect()
    v.calls.clear()
    sample, tagged, attributes, counts = through(any_client, sent)
    attributes["b"] = 2
    assert (sample.note, tagged.tag, attributes.b, counts[0]) == ("not a field", "t", 2, 0)
    assert v.calls == []


@pytest.mark.parametrize("dtype", ["uint4", "uint1", "bits16", "int3"])
def test_narrow_torch_dtypes(any_client, dtype):
    if not hasattr(torch, dtype):
        pytest.skip("this PyTorch lacks it")
    sent = torch.ones(4, dtype=torch.uint8).view(getattr(torch, dtype))
    for got in (through(any_client, sent), through(any_client, [sent], framework="torch")[0]):
        assert got.dtype == sent.dtype and got.view(torch.uint8).tolist() == [1] * 4


def test_a_form_of_tensor_is_still_a_tensor_to_other_readers(any_client, tmp_path):
    mapped = np.memmap(tmp_path / "m", "f4", "w+", shape=2)
    for value in (torch.nn.Parameter(torch.zeros(2)), np.matrix([0, 0]), mapped):
        ref = any_client.put(value)
        assert type(any_client.get(ref)) is type(value)
        assert type(any_client.get(ref, framework="numpy")) is np.ndarray
        assert not any_client.get(ref, framework="torch").requires_grad
        assert not any_client.from_dlpack(ref, take=True).numpy().any()


def test_an_open_npz_file_stands_for_its_arrays(any_client, tmp_path):
    np.savez(tmp_path / "a.npz", x=EYE)
    with np.load(tmp_path / "a.npz") as file:
        assert_exact(through(any_client, file), {"x": EYE})


def test_the_arrays_inside_a_value_are_read_in_place_and_are_the_readers_to_change(attached):
    wide = scipy.sparse.csr_matrix(EYE)
    wide.indices, wide.indptr = wide.indices.astype("i8"), wide.indptr.astype("i8")
    ref = attached.put([wide, np.ma.array(EYE), VALUES["sparse csr"](), VALUES["quantized"]()])
    matrix, masked, sparse, quantized = attached.get(ref, framework="jax")
    assert all(map(in_arena, map(address, (matrix.data, matrix.indices, masked))))
    assert in_arena(sparse.values().data_ptr()) and in_arena(quantized.data_ptr())
    matrix *= 2
    masked[0] = np.ma.masked
    assert_exact(attached.get(ref)[:2], [wide, np.ma.array(EYE)])


def test_a_tensordict(any_client):
    tensordict = pytest.importorskip("tensordict")
    sent = tensordict.TensorDict({"obs": torch.ones(3, 2), "next": {"r": torch.ones(3)}}, [3])
    got = through(any_client, sent.lock_())
    assert repr(got) == repr(sent) and got.is_locked and (got == sent).all()


def _local_dataclass():
    return dataclasses.make_dataclass("Local", ["a"])(1)


def _cycle():
    box = v.Box(None)
    box.item = box
    return box


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: v.Box([v.Plain()]),
            r"value\['item'\]\[0\]: Plain .* bridge.register.* pickle=True",
        ),
        (_local_dataclass, "define it at the top level"),
        (lambda: enum.Enum("Local", "A").A, "define it at the top level"),
        (lambda: v.Closing("x"), "Closing is no"),
        (lambda: defaultdict(lambda: 0), r"put dict\(x\)"),
        (lambda: os.environ, "is no"),
        (lambda: np.ones(1).view(type("Unit", (np.ndarray,), {})), r"put numpy.asarray\(x\)"),
        (lambda: torch.ones(1).as_subclass(type("Image", (torch.Tensor,), {})), "as_subclass"),
        (lambda: type("Geo", (pd.DataFrame,), {})(), "a plain DataFrame"),
        (lambda: xarray.DataArray(EYE), "DataArray is no"),
        (lambda: pytest.importorskip("PIL.Image").new("L", (2, 2)), "Image is no"),
        (_cycle, "in itself"),
    ],
)
def test_what_could_not_come_back_is_refused_with_advice(attached, make, message):
    with pytest.raises((bridge.UnsupportedType, bridge.BadRequest), match=message):
        attached.put(make())
    assert is_empty(attached)


def test_data_causes_no_import_and_a_missing_class_loses_nothing(attached, worker, peer, mode):
    local = namedtuple("Local", "a")(3)
    plain = attached.put([v.Pair(1, 2), v.Level.LOW, v.Batch(a=1), local, torch.Size([4])])
    channel, reader = attached.channel("c"), peer(worker, mode)
    channel.send(v.Key("first"))
    channel.send("second")
    assert reader(f"repr(client.get({plain.ref!r}))") == "[(1, 2), 1, {'a': 1}, (3,), (4,)]"
    message = reader("""
        channel = client.channel("c")
        try:
            channel.receive()
        except bridge.UnsupportedType as error:
            message = str(error)
        "tests.support.values" not in sys.modules and message
    """)
    assert "import 'tests.support.values' first" in message
    reader("import tests.support.values")
    assert reader("channel.receive().name, channel.receive()") == ("first", "second")


def test_a_class_that_has_changed_is_noticed(attached, monkeypatch):
    ref = attached.put(v.Key("a"))
    monkeypatch.setattr(v, "Key", dataclasses.make_dataclass("Key", ["name"]))
    with pytest.raises(bridge.UnsupportedType, match=r"fields \('name', 'number'\)"):
        attached.get(ref)


class Money:
    def __init__(self, cents):
        self.cents = cents


def test_a_registered_type(client, worker, peer):
    with pytest.raises(bridge.UnsupportedType):
        client.put(type("Money", (Money,), {})(1))
    bridge.register(Money, lambda x: v.Box(x.cents), lambda box: Money(box.item))
    ref = client.put([Money(np.arange(3))])
    assert client.get(ref)[0].cents.tolist() == [0, 1, 2] and through(client, Money(2)).cents == 2
    (reader := peer(worker))("import tests.support.values")
    assert "call bridge.register" in reader(f"""
        try:
            client.get({ref.ref!r})
        except bridge.UnsupportedType as error:
            message = str(error)
        message
    """)


def test_registering_comes_before_what_bridge_would_do(attached):
    Unit = type("Unit", (np.ndarray,), {})
    with pytest.raises(bridge.UnsupportedType):
        attached.put(np.ones(1).view(Unit))
    bridge.register(Unit, np.asarray, lambda x: x.view(Unit))
    assert type(through(attached, np.ones(1).view(Unit))) is Unit
    bridge.register(Unit, lambda x: x, np.asarray)
    with pytest.raises(bridge.BadRequest, match="in itself"):
        attached.put(np.ones(1).view(Unit))


@pytest.mark.parametrize("arguments", [(dict, id, id), (3, id, id), (Money, None, id)])
def test_a_bad_registration_is_refused(arguments):
    with pytest.raises(bridge.BadRequest, match=r"^(cls|flatten): "):
        bridge.register(*arguments)


def test_a_reader_that_knows_no_annotations_sees_plain_values(attached):
    ref = attached.put([v.Pair(dt.date.min, {1.5}), v.Box("a")])
    data = bytes(attached._connection.transport.fetch(Import(ref.ref), Opened)[1])
    assert msgpack.unpackb(data[:-8])["root"] == [
        "list",
        [["tuple", ["0001-01-01", ["list", [1.5]]]], ["dict", ["item"], ["a"]]],
    ]


def _annotated(root, *annotations):
    encoded = msgpack.packb({"annotations": annotations, "root": root})
    return encoded + len(encoded).to_bytes(8, "little")


def _class(name, fields=None):
    return ["tuple", [name, fields, ["dict", ["path"], ["/tmp/x"]]]]


@pytest.mark.parametrize(
    "data",
    [
        _annotated("x", [0, "date", [], None]),
        _annotated("x", [1, "uuid", [], None]),
        _annotated("x", [0, "no such kind", [], None]),
        _annotated("x", [0, "date"]),
        _annotated(["int", 1 << 40], [0, "bytearray", [], None]),
        _annotated(["dict", [], []], [0, "defaultdict", [], "exit"]),
        _annotated(["dict", [], []], [0, "class.dataclass", [], _class("subprocess:Popen")]),
        _annotated(["dict", [], []], [0, "class.dataclass", [], _class("antigravity:Fly")]),
        _annotated(
            ["dict", [], []],
            [0, "class.dataclass", [], _class("tests.support.values:Closing", ["tuple", ["path"]])],
        ),
        _annotated("x", [0, "class.enum", [], ["tuple", ["builtins:int", "a", False]]]),
        _annotated("../../etc/passwd", [0, "dateutil.zone", [], None]),
    ],
    ids=lambda _: "",
)
def test_a_made_up_annotation_is_refused(attached, data):
    gc.collect()
    v.calls.clear()
    with pytest.raises((bridge.BadRequest, bridge.UnsupportedType)):
        attached.get(put_bytes(attached, data))
    assert v.calls == []


def test_a_peers_indices_are_checked(attached):
    matrix = scipy.sparse.csr_array(EYE)
    matrix.indices[0] = 1 << 20
    sparse = torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False)
    codes = pd.Categorical.from_codes([7], ["a"], validate=False)
    for value in (matrix, sparse, codes):
        data = attached._connection.transport.fetch(Import(attached.put(value).ref), Opened)[1]
        with pytest.raises(bridge.BadRequest, match="cannot be made from its parts"):
            attached.get(put_bytes(attached, bytes(data)))
