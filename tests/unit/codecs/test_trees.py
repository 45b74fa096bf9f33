"""`put` and `get`: any tensor, table, or tree of them."""

from collections import OrderedDict

import jax.numpy as jnp
import ml_dtypes
import msgpack
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import bridge
from bridge.wire.limits import MAX_BUFFERS
from bridge.wire.messages import Export, Import, Opened, Written
from tests.support.common import MiB
from tests.support.observe import address, churn, in_arena, is_empty
from tests.support.processes import crash
from tests.support.values import through


def assert_same(got, put):
    assert type(got) is type(put)
    if isinstance(put, dict):
        assert_same(list(got.items()), list(put.items()))
    elif isinstance(put, list | tuple):
        assert len(got) == len(put)
        for pair in zip(got, put, strict=True):
            assert_same(*pair)
    elif isinstance(put, torch.Tensor):
        assert got.dtype == put.dtype and torch.equal(got, put)
    elif hasattr(put, "equals"):
        assert got.equals(put) and getattr(got, "name", 0) == getattr(put, "name", 0)
    elif hasattr(put, "dtype"):
        assert (got.dtype, got.shape, got.tobytes()) == (put.dtype, put.shape, put.tobytes())
    else:
        assert repr(got) == repr(put)


COLUMNS = {"city": ["Oslo", "Lima"], "rain_mm": [763, 16]}
LEAVES = {
    "numpy": lambda: np.arange(6.0).reshape(2, 3),
    "fortran": lambda: np.asfortranarray(np.arange(6).reshape(2, 3)),
    "reversed": lambda: np.arange(12).reshape(3, 4)[::-1, ::2],
    "empty": lambda: np.zeros((0, 3), "int8"),
    "0-d": lambda: np.array(1.5),
    "scalar": lambda: np.float32(1.5),
    "structured": lambda: np.array([(1, 2.5)], [("a", "i2"), ("b", "f8")]),
    "text": lambda: np.array(["a", "bcd"]),
    "bfloat16": lambda: np.ones(3, ml_dtypes.bfloat16),
    "torch": lambda: torch.arange(6).reshape(2, 3),
    "torch bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "torch transposed": lambda: torch.arange(6.0).reshape(2, 3).T,
    "torch empty": lambda: torch.zeros(2, 0),
    "torch 0-d": lambda: torch.tensor(7),
    "jax": lambda: jnp.arange(6.0),
    "pyarrow": lambda: pa.table(COLUMNS),
    "batch": lambda: pa.record_batch(COLUMNS),
    "empty batch": lambda: pa.record_batch(COLUMNS)[:0],
    "arrow array": lambda: pa.array([1, None]),
    "chunked": lambda: pa.chunked_array([[1], [2, 3]]),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=["a", "b"]),
    "pandas series": lambda: pd.Series([1.5, 2], index=[7, 8], name="x"),
    "unnamed series": lambda: pd.Series([1.5, 2]),
    "numbered series": lambda: pd.Series([1.5, 2], name=3),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars series": lambda: pl.Series("x", [1, None]),
    "none": lambda: None,
    "bytes": lambda: b"\0\xff",
    "int": lambda: 7,
    "huge int": lambda: -(1 << 200),
    "complex": lambda: 1 + 2j,
    "nan": lambda: float("nan"),
}


@pytest.mark.parametrize("leaf", LEAVES)
def test_each_leaf_comes_back_as_it_was_put(any_client, leaf):
    value = LEAVES[leaf]()
    assert_same(through(any_client, value), value)
    tree = {"a": [value, 1], 2: (value,)}
    assert_same(through(any_client, tree), tree)


def test_all_leaves_make_one_handle(client):
    tree = {name: make() for name, make in LEAVES.items()}
    ref = client.put(tree, metadata={"step": 1}, owner="loader")
    assert (ref.kind, ref.metadata, ref.owner, ref.copy) == ("tree", {"step": 1}, "loader", True)
    assert client.stats().handles == 1
    got = client.get(ref.to_map(), take=True)
    churn(client, ref.bytes)
    assert_same(got, tree)
    del got
    assert is_empty(client)


_plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
_arrays = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
_keys = st.text() | st.integers() | st.tuples(st.integers(), st.text())
_trees = st.recursive(
    _plain | _arrays | _arrays.map(np.transpose),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_keys, inner),
    max_leaves=12,
)


@given(_trees)
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_tree(any_client, tree):
    assert_same(through(any_client, tree), tree)


def test_values_at_the_edges_of_each_encoding(any_client):
    edges = [(1 << bits) + step for bits in (4, 5, 7, 8, 15, 16) for step in (-1, 0, 1)]
    wide = [(1 << bits) + step for bits in (31, 32, 63, 64) for step in (-1, 0, 1)]
    tree = [[n, -n] for n in edges + wide]
    tree += [["a" * n, "é" * n, b"b" * n, [None] * n, dict.fromkeys(range(n))] for n in edges]
    assert through(any_client, tree) == tree


def test_trees_of_one_structure_keep_their_own_values_shapes_and_dtypes(any_client):
    for n in [*range(40), *range(40)]:  # more structures than there are plans kept
        for action in (n, -n, str(n)):
            obs = np.full((n % 5, 2), n, ("f4", "i8", "u1", "f8")[n % 4])
            tree = {"obs": obs.T if n % 3 else obs, "action": action, "reward": np.float32(n)}
            assert_same(through(any_client, tree), tree)


def test_a_container_that_changes_while_it_is_read_is_put_as_it_was(any_client):
    class Meddling:
        pass

    bridge.register(Meddling, lambda _: (outer.clear(), inner.clear()), list)
    inner = [Meddling(), np.ones(2), "b" * 99]
    outer = {"inner": inner, "x" * 99: np.ones(3)}
    expected = {"inner": [[None, None], np.ones(2), "b" * 99], "x" * 99: np.ones(3)}
    assert_same(through(any_client, outer), expected)


def test_a_tensor_or_table_alone_is_an_ordinary_handle(any_client):
    tensor, table = any_client.put(torch.ones(3)), any_client.put(pl.DataFrame(COLUMNS))
    assert any_client.from_dlpack(tensor, take=True).shape == (3,)
    assert any_client.from_arrow(table, take=True).num_rows == 2
    assert_same(any_client.get(any_client.to_dlpack(torch.ones(1)), take=True), np.ones(1, "f4"))
    tree = any_client.put([1])
    for call in (any_client.from_dlpack, any_client.from_arrow):
        with pytest.raises(bridge.InvalidKind, match="import it with get") as caught:
            call(tree, take=True)
        assert caught.value.stored_kind == "tree"
    assert any_client.get(tree, take=True) == [1]


def test_framework_names_another(any_client):
    tree = [np.ones(2, "f4"), torch.ones(2), jnp.ones(2), pd.DataFrame(COLUMNS), np.int8(3)]
    for name, tensor in zip(("numpy", "torch", "jax"), tree, strict=False):
        assert_same(through(any_client, tree, framework=name), [tensor] * 3 + tree[3:])
        assert_same(through(any_client, tree[1], framework=name), tensor)
    got = through(any_client, tree, framework=("polars", "torch"))
    assert_same(got[2:4], [tree[1], pl.DataFrame(COLUMNS)])
    assert through(any_client, tree[3], framework="pyarrow").to_pydict() == COLUMNS


@pytest.mark.parametrize("framework", ["pytorch", ("numpy", "jax"), 3])
def test_a_bad_framework_is_named(any_client, framework):
    with pytest.raises(bridge.BadRequest, match="framework: expected one of numpy, torch"):
        through(any_client, [1], framework=framework)


@pytest.mark.parametrize(
    ("value", "package", "other"),
    [
        (torch.ones(2), "torch", "numpy"),
        ({"x": torch.ones(2)}, "torch", "numpy"),
        ([pl.DataFrame(COLUMNS)], "polars", "pyarrow"),
    ],
)
def test_a_missing_framework_is_named_and_loses_nothing(
    attached, worker, peer, mode, value, package, other
):
    ref, reader = attached.put(value).ref, peer(worker, mode)
    message = reader(f"""
        sys.modules[{package!r}] = None
        try:
            client.get({ref!r}, take=True)
        except bridge.UnsupportedType as error:
            message = isinstance(error, ImportError) and str(error)
        message
    """)
    assert f"needs the {package} package" in message and f"framework='{other}'" in message
    assert reader(f"len(client.get({ref!r}, take=True, framework={other!r}))") == len(value)
    assert attached.stats().handles == 0


def test_leaves_are_read_in_place_and_writes_stay_private(attached):
    ref = attached.put({"a": np.ones(999), "t": torch.ones(9), "r": pa.table({"n": np.ones(9)})})
    tree = attached.get(ref)
    assert in_arena(address(tree["a"])) and address(tree["a"]) % 64 == 0
    assert in_arena(tree["t"].data_ptr()) and in_arena(tree["r"]["n"].chunk(0).buffers()[1].address)
    assert not tree["a"].flags.writeable
    tree["t"].add_(1)
    assert (tree["t"].sum(), attached.get(ref)["t"].sum()) == (18, 9)
    assert attached.put(tree["a"][10:]).route == "shared"
    assert through(attached, tree["t"]).sum() == 18


def test_what_overlaps_is_stored_once_and_stays_tied(any_client):
    base = torch.arange(MiB // 4, dtype=torch.float32).reshape(512, -1)
    table = pa.table({"a": np.zeros(MiB, "u1")})
    tree = [base, base, base.T, base[1:], base.view(-1)[3:9], table, table]
    ref = any_client.put(tree)
    assert ref.bytes < 2.01 * MiB
    got = any_client.get(ref, take=True)
    assert_same(got, tree)
    got[0].zero_()
    assert not any(tensor.any() for tensor in got[:5])


def _episode():
    frames = np.random.default_rng(0).integers(0, 255, (3, 9 * MiB + 1), np.uint8)
    small = {"rewards": np.arange(3200.0), "none": np.zeros((0, 2))}
    return small | {"obs": frames[0], "next": frames[1], "log": pa.table({"a": frames[2]})}


@pytest.mark.parametrize(
    ("kept", "most_bytes"),
    [("rewards", MiB / 4), ("none", 0), ("obs", 9.1 * MiB), ("log", 9.1 * MiB)],
)
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_leaf_that_is_kept_pins_only_its_own_block(client, attached, kept, most_bytes, framework):
    episode = _episode()
    leaf = attached.get(client.put(episode), take=True, framework=framework)[kept]
    churn(attached, 9 * MiB)
    assert attached.stats().used_bytes <= most_bytes
    assert np.array_equal(leaf, episode[kept])


def test_so_does_a_leaf_of_an_item_and_all_are_writable(attached):
    (channel := attached.channel("c")).send(episode := _episode())
    item = channel.receive()
    item["obs"][:], rewards = 0, item["rewards"]
    del item
    rewards += 1
    assert attached.stats().used_bytes < MiB / 4 and (rewards == episode["rewards"] + 1).all()


def test_a_tree_in_several_blocks_is_the_same_by_either_route_and_after_a_restart(
    client, attached, worker
):
    refs = [each.put(episode := _episode()) for each in (client, attached)]
    crash(worker)
    for ref in refs:
        assert_same(attached.get(ref), episode)
        assert_same(client.get(ref, take=True), episode)
    assert is_empty(attached)


@pytest.mark.slow
def test_more_large_leaves_than_a_handle_has_buffers(any_client):
    tree = list(np.arange(MAX_BUFFERS + 9, dtype="i8")[:, None].repeat(32 << 10, 1))
    got = through(any_client, tree)
    assert [(x[0], x[-1]) for x in got] == [(n, n) for n in range(len(tree))]


def test_a_tree_gets_all_of_its_blocks_or_none(serve, connect):
    client = connect(serve(capacity="8MiB"), timeout_s=0)
    filler, tree = client.put(np.zeros(3 * MiB, "u1")), [np.ones(2 * MiB, "u1") for _ in range(3)]
    with pytest.raises(bridge.CapacityExceeded, match=r"asked for 629\d{4} bytes"):
        client.put(tree)
    assert client.stats().used_bytes == 3 * MiB
    client.close(filler)
    assert_same(through(client, tree), tree)


@pytest.mark.parametrize("fields", [{"kind": "dlpack", "buffers": [4, 4]}, {"buffers": [4, 5]}])
def test_buffers_that_do_not_fit_the_export_are_refused(client, fields):
    with pytest.raises(bridge.BadRequest, match=r"^buffers: "):
        client._connection.transport.ask(Export(**{"kind": "tree"} | fields), Written, bytes(8))
    assert is_empty(client)


def test_a_slice_costs_its_own_bytes(any_client):
    base = np.zeros((1024, 1024))
    assert any_client.put([base[:2], base[:, 0], base[-1]]).bytes < 40_000


def test_the_gaps_show_nothing_of_the_blocks_last_tenant(attached):
    tree = [np.ones(1, "u1"), pa.table({"a": [1]}), np.ones(3, "u1")]
    churn(attached, attached.put(tree, ttl_s=0).bytes)
    transport = attached._connection.transport
    _, data = transport.fetch(Import(attached.put(tree).ref), Opened)
    assert b"\xee" not in bytes(data)


def _cycle():
    (value := []).append(value)
    return value


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"a": [1, int]}, bridge.UnsupportedType, r"value\['a'\]\[1\]: type is no tensor"),
        ([np.zeros(1, "O,i1")], bridge.UnsupportedType, r"value\[0\]: a structured array"),
        ({torch.ones(1): 1}, bridge.UnsupportedType, "cannot be a key"),
        (object(), bridge.UnsupportedType, "pickle=True"),
        (["\ud800"], bridge.BadRequest, "valid Unicode"),
        (_cycle(), bridge.BadRequest, "nested over 64 levels"),
    ],
)
def test_a_refusal_gives_the_path(client, value, error, message):
    with pytest.raises(error, match=message):
        client.put(value)
    assert is_empty(client)


def test_the_deepest_tree(any_client):
    tree = 1
    for _ in range(64):
        tree = OrderedDict(a=tree)
    assert through(any_client, tree) == tree


def test_limits_and_switches_hold(serve, connect):
    worker = serve(max_bytes="1MiB")
    with pytest.raises(bridge.TooLarge):
        connect(worker).put([np.zeros(MiB // 2, "u1") for _ in range(3)])
    with pytest.raises(bridge.TooLarge):
        connect(worker).put([np.broadcast_to(np.uint8(1), (1 << 21, 1 << 21))])
    with pytest.raises(bridge.ZeroCopyUnavailable, match="strict=true"):
        connect(worker, strict=True).put([np.zeros(1)])


def _made_up(root=0, is_root_last=True, data_bytes=64, after=b"", **index):
    tensor = {"types": [{"dtype": "float64"}], "type_of": [0], "shapes": [[2]], "offsets": [0]}
    index = tensor | index | {"root": root} if is_root_last else {"root": root} | tensor | index
    encoded = msgpack.packb(index) + after
    return bytes(data_bytes) + encoded + len(encoded).to_bytes(8, "little")


def put_bytes(client, data):
    return client._connection.transport.ask(Export(kind="tree"), Written, data).ref


@pytest.mark.parametrize("is_root_last", [False, True])
def test_a_peer_can_write_a_tree(any_client, is_root_last):
    for n in (7, 8):
        ref = put_bytes(any_client, _made_up(["dict", ["x", "n"], [0, ["int", n]]], is_root_last))
        assert_same(any_client.get(ref, take=True), {"x": np.zeros(2), "n": n})


@pytest.mark.parametrize("fault", [{"root": 1}, {"after": b"\0"}, {"data_bytes": 0}])
def test_a_tree_is_checked_even_if_its_plan_is_known(any_client, fault):
    sound = {"shapes": [[512]], "data_bytes": 4096}
    assert len(any_client.get(put_bytes(any_client, _made_up(**sound)), take=True)) == 512
    with pytest.raises(bridge.BadRequest, match="not hold a valid tree"):
        any_client.get(ref := put_bytes(any_client, _made_up(**sound | fault)))
    any_client.close(ref)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff" * 64,
        _made_up(root=1),
        _made_up(root=-1),
        _made_up(root={"a": 1}),
        _made_up(root=["set", []]),
        _made_up(root=["dict", [["list", []]], [None]]),
        _made_up(root=["table", 0]),
        _made_up(offsets=[1 << 40]),
        _made_up(offsets=[]),
        _made_up(type_of=[1]),
        _made_up(shapes=[[1 << 20]]),
        _made_up(shapes=[[1 << 62, 1 << 62]]),
        _made_up(strides={0: [1 << 40]}),
        _made_up(strides={0: [1 << 62]}, shapes=[[5]]),
        _made_up(strides={0: [8, 8]}),
        _made_up(types=[{"dtype": "object"}]),
        _made_up(types=[{"dtype": "|V8", "fields": [{"name": "a", "dtype": "O", "offset": 0}]}]),
        _made_up(tables=[{"offset": 0, "size_bytes": 1 << 30}]),
        _made_up(tables=[{"offset": 0, "size_bytes": 64}]),
    ],
    ids=lambda _: "",
)
def test_a_made_up_tree_is_refused(any_client, data):
    ref = put_bytes(any_client, data)
    with pytest.raises((bridge.BadRequest, bridge.UnsupportedType)):
        any_client.get(ref, take=True)
    any_client.close(ref)
