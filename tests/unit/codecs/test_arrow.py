"""Arrow data comes back equal, at the cost of its own size, attached or not."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import bridge
from tests.support.common import ROOT, MiB
from tests.support.observe import in_arena

GOLD = ROOT.parent / "shared" / "arrow-gold"
GOLD_FILES = sorted(GOLD.rglob("*.stream")) or [
    pytest.param(None, marks=pytest.mark.skip(reason=f"no Arrow integration files in {GOLD}"))
]
ROWS = 100_000
IS_OLDEST = pa.__version__.startswith("19.")


def round_trip(client, x):
    back = client.from_arrow(client.to_arrow(x), take=True)
    back.validate(full=True)
    return back


@pytest.mark.parametrize("path", GOLD_FILES, ids=lambda path: path and path.stem)
def test_gold_files(any_client, path):
    table = pa.ipc.open_stream(path).read_all()
    for source in (table, pa.ipc.open_stream(path), Stream(table)):
        expected = pa.table(Stream(table)) if isinstance(source, Stream) else table
        assert round_trip(any_client, source).equals(expected, check_metadata=True)
    many = pa.concat_tables([table] * 60)
    joined = round_trip(any_client, many)
    assert joined.equals(many, check_metadata=True)
    for start, length in ((0, 0), (0, 2), (3, 0), (5, 3), (max(len(joined) - 2, 0), 2)):
        part = joined.slice(start, length)
        assert round_trip(any_client, part).equals(part, check_metadata=True)
    for column in table.columns:
        assert round_trip(any_client, column).equals(column)
        for chunk in first_chunks(column):
            assert round_trip(any_client, chunk).equals(chunk)


def first_chunks(column):
    try:
        return column.chunks[:1]
    except KeyError:  # some releases of pyarrow have no array class for these
        assert str(column.type) in ("month_interval", "day_time_interval")
        return []


class Stream:
    def __init__(self, x):
        self.__arrow_c_stream__ = x.__arrow_c_stream__


class OneArray:
    def __init__(self, x):
        self.__arrow_c_array__ = x.__arrow_c_array__


def test_pandas(any_client):
    frame = pd.DataFrame(
        {"x": [1.5, None], "kind": pd.Categorical(["a", "b"], ["a", "b", "c"]), "s": ["é", None]},
        index=pd.Index([10, 20], name="key"),
    )
    pd.testing.assert_frame_equal(round_trip(any_client, frame).to_pandas(), frame)
    assert round_trip(any_client, frame["x"]).to_pylist() == [1.5, None]


def test_polars(any_client):
    frame = pl.DataFrame({"s": ["a long string, not inline", None], "p": [{"x": 1}, {"x": 2}]})
    assert pl.from_arrow(round_trip(any_client, frame)).equals(frame)
    series = round_trip(any_client, frame["p"])
    assert isinstance(series, pa.ChunkedArray)
    assert series.to_pylist() == [{"x": 1}, {"x": 2}]


def test_duckdb(any_client):
    relation = duckdb.sql("select range as n, range::varchar as s from range(300000)")
    table = round_trip(any_client, relation)
    assert duckdb.from_arrow(table).aggregate("count(*), max(s)").fetchall() == [(300000, "99999")]


def test_each_form_comes_back_as_itself(any_client):
    array = pa.array([1, None, 3])
    structs = pa.array([{"a": 1}, None])
    batch = pa.record_batch({"a": array}, metadata={"k": "v"})
    table = pa.Table.from_batches([batch])
    for source, expected in [
        (array, array),
        (array[:0], array[:0]),
        (structs, structs),
        (OneArray(array), array),
        (OneArray(structs), structs),
        (pa.chunked_array([array, array]), pa.chunked_array([array, array])),
        (pa.chunked_array([], pa.int8()), pa.chunked_array([], pa.int8())),
        (Stream(pa.chunked_array([array])), pa.chunked_array([array])),
        (batch, table),
        (OneArray(batch), table),
        (table.select([]), table.select([])),
    ]:
        back = round_trip(any_client, source)
        assert type(back) is type(expected)
        assert back.equals(expected)
        assert len(back) == len(expected)
    assert round_trip(any_client, OneArray(batch)).schema.metadata == {b"k": b"v"}


def test_refs_describe_the_data(any_client):
    ref = any_client.to_arrow(pa.table({"a": [1, 2, 3], "b": [4, 5, 6]}), metadata={"n": 1})
    assert (ref.kind, ref.dtype, ref.shape, ref.metadata) == ("arrow", None, (3, 2), {"n": 1})
    ref = any_client.to_arrow(pa.array([1.5]))
    assert (ref.dtype, ref.shape) == ("double", (1,))


@pytest.mark.skipif(IS_OLDEST, reason="pyarrow 19 does not count its allocations")
def test_no_memory_is_allocated_either_way(attached):
    table = pa.table({"n": np.arange(4 * MiB), "s": pa.repeat("text", 4 * MiB)})
    pool = pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    ref = attached.to_arrow(table)
    exported = pool.total_bytes_allocated()
    back = attached.from_arrow(ref)
    assert exported - before < 64 << 10
    assert pool.total_bytes_allocated() - exported < 4096
    buffers = [b for column in back.columns for b in column.chunk(0).buffers() if b]
    assert len(buffers) == 3
    assert all(in_arena(b.address) and not b.is_mutable for b in buffers)
    assert back.equals(table)


def test_passing_an_import_on_copies_nothing(attached):
    table = attached.from_arrow(attached.to_arrow(pa.table({"n": np.arange(1000)})), take=True)
    used = attached.stats().used_bytes
    ref = attached.to_arrow(table)
    assert (ref.route, ref.copy, attached.stats().used_bytes) == ("shared", False, used)
    assert attached.from_arrow(ref).equals(table)
    attached.close(ref)
    del table
    assert attached.stats().used_bytes == 0


def large_columns():
    text = pa.array(
        [None if i % 7 == 0 else f"a string too long to inline {i}" for i in range(ROWS)]
    )
    views = text.cast(pa.string_view())
    offsets = np.arange(ROWS + 1, dtype=np.int32)
    ones, zeros = np.ones(ROWS, np.int32), pa.array(np.zeros(ROWS, np.int8))
    nulls = pa.array(np.arange(ROWS) % 5 == 1)
    for name, leaf in (("string", text), ("view", views)):
        yield name, leaf
        yield f"list of {name}", pa.ListArray.from_arrays(offsets, leaf, mask=nulls)
        yield f"mostly empty lists of {name}", pa.ListArray.from_arrays(offsets & ~1023, leaf)
        yield f"fixed list of {name}", pa.FixedSizeListArray.from_arrays(leaf, 1)
        yield f"struct of {name}", pa.StructArray.from_arrays([leaf], ["a"], mask=nulls)
        yield f"map of {name}", pa.MapArray.from_arrays(offsets, pa.array(ones), leaf)
        yield f"run ends of {name}", pa.RunEndEncodedArray.from_arrays(offsets[1:], leaf)
        yield f"sparse union of {name}", pa.UnionArray.from_sparse(zeros, [leaf])
        yield (
            f"dense union of {name}",
            pa.UnionArray.from_dense(zeros, pa.array(offsets[:-1]), [leaf]),
        )
        yield (
            f"list view of {name}",
            pa.ListViewArray.from_arrays(offsets[:-1], ones, leaf, mask=nulls),
        )
        yield f"extension of {name}", pa.ExtensionArray.from_storage(pa.json_(leaf.type), leaf)
    yield "binary view", text.cast(pa.binary_view())
    yield "few categories", pa.array(["a", "b"] * (ROWS // 2)).dictionary_encode()
    yield "numbers", pa.array(np.arange(ROWS))


LARGE = dict(large_columns())


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize(("start", "length"), [(0, 2), (50_001, 2), (ROWS - 2, 2), (9, 0)])
def test_a_small_slice_costs_the_slice(any_client, name, start, length):
    part = pa.table({"c": LARGE[name]}).slice(start, length)
    ref = any_client.to_arrow(part)
    assert ref.bytes < 2048
    assert any_client.from_arrow(ref, take=True).equals(part)
    array = LARGE[name].slice(start, length)
    ref = any_client.to_arrow(array)
    assert ref.bytes < 2048
    assert any_client.from_arrow(ref, take=True).equals(array)


def test_a_polars_slice_costs_the_slice(any_client):
    frame = pl.from_arrow(pa.table({"s": LARGE["string"]})).slice(500, 2)
    ref = any_client.to_arrow(frame)
    assert ref.bytes < 2048
    assert pl.from_arrow(any_client.from_arrow(ref)).equals(frame)


def test_a_large_dictionary_is_kept_because_equality_needs_it(any_client):
    part = pa.table({"c": LARGE["string"].dictionary_encode()}).slice(5, 2)
    pruned = pa.table({"c": part["c"].cast(pa.string()).dictionary_encode()})
    assert not pruned.equals(part)
    assert round_trip(any_client, part).equals(part)


@pytest.mark.parametrize("nested", [False, True])
def test_chunks_with_different_dictionaries(any_client, nested):
    chunks = [pa.array(values).dictionary_encode() for values in (["a", "b"], ["c"], ["c"], ["a"])]
    if nested:
        chunks = [pa.ListArray.from_arrays([0, len(chunk)], chunk) for chunk in chunks]
    table = pa.table({"c": pa.chunked_array(chunks)})
    back = round_trip(any_client, table)
    assert back.equals(table)
    assert back["c"].num_chunks == 3


def test_small_chunks_are_joined(any_client):
    batch = pa.record_batch({f"c{i}": np.arange(10) + i for i in range(100)})
    table = pa.Table.from_batches([batch] * 1000)
    back = round_trip(any_client, table)
    assert back.equals(table)
    assert {column.num_chunks for column in back.columns} == {1}


def test_joined_views_share_one_buffer(any_client):
    column = pa.chunked_array([pa.array([f"{i:020}"], pa.string_view()) for i in range(500)])
    back = round_trip(any_client, column)
    assert back.equals(column)
    assert len(back.chunk(0).buffers()) == 3


def test_chunks_that_cannot_be_joined_are_kept(any_client):
    chunk = pa.RunEndEncodedArray.from_arrays(pa.array([30000], pa.int16()), pa.array([1]))
    column = pa.chunked_array([chunk, chunk])
    assert round_trip(any_client, column).equals(column)


def test_an_endless_stream_stops_at_max_bytes(serve, connect):
    batch = pa.record_batch({"n": np.arange(10_000)})
    reader = pa.RecordBatchReader.from_batches(batch.schema, iter(lambda: batch, None))
    with pytest.raises(bridge.TooLarge, match="at least"):
        connect(serve(max_bytes="1MiB")).to_arrow(reader)


def test_small_chunks_are_measured_as_joined(serve, connect):
    batch = pa.record_batch({name: ["x"] for name in "abcdefgh"})
    table = pa.Table.from_batches([batch] * 2000)
    size = connect(serve()).to_arrow(table).bytes
    assert connect(serve(max_bytes=size)).to_arrow(table).bytes == size


def test_a_failing_stream_leaves_nothing(client):
    def batches():
        yield pa.record_batch({"n": [1]})
        raise OSError("the disk went away")

    with pytest.raises(OSError, match="the disk went away"):
        client.to_arrow(pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches()))
    assert client.stats().used_bytes == 0


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (np.zeros(2), "use to_dlpack"),
        ({"a": [1]}, "pyarrow.table"),
        (pd.DataFrame({"a": [object()]}), "gave no Arrow data"),
    ],
)
def test_refusals_say_what_to_do(any_client, x, text):
    with pytest.raises(bridge.UnsupportedType, match=text):
        any_client.to_arrow(x)
