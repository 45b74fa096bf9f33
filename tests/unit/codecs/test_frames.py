"""pandas and Polars frames come back exactly, and pandas's with no copy."""

import datetime as dt
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from polars.testing import parametric

import bridge
from tests.support import values as v
from tests.support.observe import address, in_arena, is_empty
from tests.support.values import assert_exact, through

ROWS = 6
NUMBERS = np.array([3, -1, 4, 1, 5, 2**53 + 1])
DAYS = pd.date_range("2024-10-26", periods=ROWS, freq="12h")
TEXTS = ["a", None, "é", "", "a", "b"]
COLUMNS = {
    **{name: lambda name=name: NUMBERS.astype(name) for name in ("i1", "u8", "i8", "c16", "?")},
    **{
        name: lambda name=name: np.array([0.5, np.nan, -0.0] * 2, name)
        for name in ("f2", "f4", "f8")
    },
    **{name: lambda name=name: pd.array([1, None, 0] * 2, name) for name in ("UInt8", "boolean")},
    "Int64": lambda: pd.array([2**53 + 1, None] * 3, "Int64"),
    "Float64": lambda: pd.arrays.FloatingArray(np.array([np.nan, 1] * 3), np.arange(ROWS) == 3),
    "seconds": lambda: DAYS.as_unit("s").where(NUMBERS > 0),
    "zoned": lambda: DAYS.tz_localize("UTC").tz_convert("Europe/Oslo"),
    "offset": lambda: DAYS.tz_localize(dt.timezone(dt.timedelta(minutes=90))),
    "durations": lambda: (DAYS - DAYS[0]).where(NUMBERS > 0),
    "periods": lambda: DAYS.to_period("D"),
    "intervals": lambda: pd.interval_range(0, ROWS, closed="left"),
    "category": lambda: pd.Categorical(TEXTS, ["b", "unused", "a", "é", ""], True),
    "cut": lambda: pd.cut(NUMBERS, [0, 3, 9]),
    "sparse": lambda: pd.arrays.SparseArray([0, 1, 0, 0, 2, 0], kind="block"),
    "inferred text": lambda: TEXTS,
    **{s: lambda s=s: pd.array(TEXTS, f"string[{s}]") for s in ("python", "pyarrow")},
    "arrow text": lambda: pd.array(TEXTS, pd.ArrowDtype(pa.string())),
    "arrow decimal": lambda: pd.array([Decimal("1.50")] * ROWS, pd.ArrowDtype(pa.decimal128(5, 2))),
    "arrow list": lambda: pd.array([[1], None] * 3, pd.ArrowDtype(pa.list_(pa.int8()))),
    **{
        f"objects {n}": lambda cells=cells: pd.Series(cells * 3, dtype=object)
        for n, cells in enumerate(
            [
                ["a", None],
                ["a", np.nan],
                ["a", pd.NA],
                [2**53 + 1, None],
                [1, "a"],
                [{"w": 2**53 + 1}, {"h": 2}],
                [[1], (2,)],
                [{1}, v.Key("a")],
                [np.ones(2), np.ones((1, 2))],
                [pd.Timestamp("2024", tz="UTC"), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)],
                [Decimal("1.5"), Decimal("1.50")],
                [b"a", True],
            ]
        )
    },
}


def frame_of(names):
    frame = pd.DataFrame({n: COLUMNS[name]() for n, name in enumerate(names)}, pd.RangeIndex(ROWS))
    frame.columns = names
    return frame


def assert_same(got, put):
    assert type(got) is type(put)
    check = pd.testing.assert_frame_equal if put.ndim == 2 else pd.testing.assert_series_equal
    kinds = {"check_index_type": True} | ({"check_column_type": True} if put.ndim == 2 else {})
    check(got, put, check_exact=True, **kinds)
    assert_exact(got.attrs, put.attrs)
    for ours, theirs in zip(got.axes, put.axes, strict=True):
        assert repr(ours) == repr(theirs)
    for (_, ours), (_, theirs) in zip(*(pd.DataFrame(x).items() for x in (got, put)), strict=True):
        assert_exact(list(ours.array), list(theirs.array))


@pytest.mark.parametrize("name", COLUMNS)
def test_each_column(any_client, name):
    frame = frame_of([name, name])
    for value in (frame, frame.iloc[:0], frame.iloc[::-2, 0], frame.iloc[1:, 0].rename(None)):
        assert_same(through(any_client, value), value)
    assert_same(through(any_client, [frame])[0], frame)


def _base():
    columns = {"k": list("abaabc"), "g": NUMBERS > 2, "x": NUMBERS / 2, "n": NUMBERS, "t": DAYS}
    return pd.DataFrame(columns)


OPERATIONS = {
    "groupby": lambda f: f.groupby([f.iloc[:, 0], f.iloc[:, -1]], observed=True).agg(
        ["count", "first"]
    ),
    "pivot": lambda f: _base().pivot_table("x", "k", "g", margins=len(f) > 3),
    "cut": lambda f: f.groupby(pd.cut(np.arange(len(f)), 3), observed=False).count(),
    "describe": lambda f: f.describe(include="all"),
    "get_dummies": lambda f: pd.get_dummies(f.iloc[:, 0]),
    "resample": lambda f: (
        f.set_axis(DAYS[: len(f)].tz_localize("Asia/Tokyo")).resample("D").first()
    ),
    "business days": lambda f: f.set_axis(
        pd.bdate_range("2024", periods=len(f), freq="C", holidays=["2024-01-02"])
    ),
    "slice": lambda f: f.iloc[1::2, ::-1],
    "no rows": lambda f: f.iloc[:0],
    "no columns": lambda f: f.iloc[:, :0],
    "index": lambda f: f.set_axis(pd.Index(f.iloc[:, 0])),
    "transpose": lambda f: f.T,
    "concat": lambda f: pd.concat([f, f], keys=[1, "b"], names=[("a", 1), None]),
    "dtypes": lambda f: f.dtypes,
    "row": lambda f: f.iloc[0],
    "column": lambda f: f.iloc[:, -1],
    "counts": lambda f: f.iloc[:, 0].value_counts(dropna=False),
}


@given(
    st.lists(st.sampled_from(sorted(COLUMNS)), min_size=1, max_size=4),
    st.lists(st.sampled_from(sorted(OPERATIONS)), max_size=3),
    st.dictionaries(st.text(max_size=2), st.dates() | st.tuples(st.integers()), max_size=1),
)
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_the_results_of_everyday_operations(attached, names, operations, attrs):
    value = frame_of(names)
    with warnings.catch_warnings(action="ignore"):
        for name in operations:
            try:
                result = OPERATIONS[name](value)
                assert_same(result.copy(), result)
            except Exception:  # pandas cannot do that to these columns, or compare the result
                continue
            value = result
    value.attrs = attrs
    with warnings.catch_warnings(action="error"):
        got = through(attached, value)
    assert_same(got, value)


def test_flags_and_a_frame_in_a_cell(any_client):
    frame = pd.DataFrame({"a": pd.Series([None], dtype=object)})
    frame.iat[0, 0] = {"inner": _base()}
    got = through(any_client, frame.set_flags(allows_duplicate_labels=False))
    assert not got.flags.allows_duplicate_labels
    assert_same(got.iat[0, 0]["inner"], _base())


def test_a_refusal_names_the_column(attached):
    with pytest.raises(bridge.UnsupportedType, match=r"column 'odd': Plain .*pickle=True"):
        attached.put(_base().assign(odd=[v.Plain()] * ROWS))
    cycle = []
    cycle.append(cycle)
    with pytest.raises(bridge.BadRequest, match=r"column 'odd': .* in itself"):
        attached.put(pd.DataFrame({"odd": np.fromiter([cycle], object)}))
    assert is_empty(attached)


def _large(rows=50_000):
    floats = np.random.default_rng(0).random((rows, 5))
    floats[::7, 2] = np.nan
    frame = pd.DataFrame(floats, pd.date_range("2024", periods=rows, freq="s"), list("abcde"))
    numbers = np.arange(rows)
    return frame.assign(
        n=numbers,
        single=floats[:, 2].astype("f4"),
        flag=numbers % 2 == 0,
        when=frame.index.tz_localize("Europe/Oslo"),
        some=pd.array(np.where(numbers % 3, numbers, None), "Int64"),
        kind=pd.Categorical.from_codes(numbers % 3 - 1, ["x", "y"]),
        text=pd.array(numbers.astype(str), "string[pyarrow]"),
    )


@pytest.mark.parametrize(
    "make",
    [
        _base,
        _large,
        lambda: _large().set_index("a", drop=False),
        lambda: _large().set_index(["n", "kind"]).iloc[:, ::-1],
        lambda: _large().iloc[:, :5].reset_index(drop=True),
        lambda: pd.DataFrame(np.tile([np.inf, np.nan, 1], (50_000, 1))),
    ],
)
def test_other_readers_see_what_pyarrow_makes_of_it(any_client, make):
    frame = make()
    for got in (
        any_client.from_arrow(ref := any_client.put(frame)),
        any_client.get(ref, framework="pyarrow"),
    ):
        assert got.equals(expected := pa.table(frame))
        assert got.schema.pandas_metadata == expected.schema.pandas_metadata
    pd.testing.assert_frame_equal(any_client.get(ref, take=True), frame, check_exact=True)


def test_so_they_do_of_a_frame_that_pyarrow_refuses(any_client):
    frame = pd.DataFrame([[1, 1, "a"], [2, "b", None]], ["x", "y"], ["a", "a", 3])
    table = through(any_client, frame, framework="pyarrow")
    assert table.column_names == ["a", "a", "3", "__index_level_0__"]
    assert [c.to_pylist() for c in table] == [[1, 2], ["1", "b"], ["a", None], ["x", "y"]]


def test_intervals_as_categories(any_client):
    frame = frame_of(["cut"])
    assert through(any_client, frame, framework="pyarrow")[0][0].as_py() == {"left": 0, "right": 3}
    with pytest.raises(bridge.UnsupportedType, match="dictionary of an extension"):
        any_client.put(pa.table(frame))


def test_a_frame_is_stored_once_and_read_in_place(attached, worker, stack):
    ref = attached.put(frame := _large())
    assert ref.bytes < 1.05 * frame.memory_usage(deep=True).sum()
    got = stack.enter_context(bridge.connect(worker.endpoint, strict=True)).get(ref)
    pd.testing.assert_frame_equal(got, frame, check_exact=True)
    arrays = [got[name].to_numpy() for name in ("a", "c", "e", "n", "single", "flag")]
    arrays += [got.index.asi8, got.when.array.asi8, got.some.array._data, got.kind.array.codes]
    assert all(in_arena(address(array)) for array in arrays)
    assert in_arena(got.text.array.__arrow_array__().chunk(0).buffers()[2].address)


@pytest.mark.parametrize("how", ["alone", "in a tree", "by a channel"])
def test_a_reader_may_change_its_own_frame(client, how):
    frame = _large().assign(twin=lambda f: f.n, other_flag=lambda f: f.flag)
    ref, channel = client.put(frame if how == "alone" else [frame]), client.channel("c")
    channel.send(frame)
    got = channel.receive() if how == "by a channel" else client.get(ref)
    got, expected = got[0] if how == "in a tree" else got, frame.copy()
    for own in (got, expected):
        for name in frame.columns[:-2]:
            own.iloc[1, own.columns.get_loc(name)] = frame[name].iloc[2]
        own.fillna({"c": -1.0}, inplace=True)
    pd.testing.assert_frame_equal(got, expected, check_exact=True)
    again = client.get(ref)
    pd.testing.assert_frame_equal(again if how == "alone" else again[0], frame, check_exact=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: frame_of(["objects 0"]),
        lambda: frame_of(["objects 4"]),
        lambda: frame_of(["python"]),
        lambda: pa.table({"a": [1]}),
    ],
)
def test_strict_refuses_what_would_be_copied(attached, worker, stack, make):
    strict = stack.enter_context(bridge.connect(worker.endpoint, strict=True))
    with pytest.raises(bridge.ZeroCopyUnavailable, match=r"would be copied.*'pyarrow'"):
        strict.get(ref := attached.put(make()), framework="pandas", take=True)
    assert strict.get(ref, framework="pyarrow").num_columns == 1


@given(parametric.dataframes(max_cols=4, max_size=6, excluded_dtypes=[pl.Object]))
@settings(max_examples=200, suppress_health_check=list(HealthCheck))
def test_any_polars_frame(attached, frame):
    polars.testing.assert_frame_equal(through(attached, frame), frame, check_exact=True)
    for column in frame.get_columns()[:1]:
        column = column.rename("")
        polars.testing.assert_series_equal(through(attached, column), column, check_exact=True)


def test_what_arrow_lacks_of_polars(any_client):
    frame = pl.DataFrame({"^.*$": [[2**100]], "": [1]}, {"^.*$": pl.List(pl.Int128), "": pl.Int8})
    got = any_client.get(ref := any_client.put(frame))
    assert (got.schema, got.rows()) == (frame.schema, frame.rows())
    assert any_client.from_arrow(ref, take=True)[0].to_pylist() == [[str(2**100)]]
    with pytest.raises(bridge.UnsupportedType, match=r"Object .* column.to_list"):
        any_client.put(pl.Series(["north"], dtype=pl.Object))


def test_polars_strings_open_in_pandas(any_client):
    frame = pl.DataFrame({"words": [["to", "be"]], "s": [{"a": "x"}], "c": ["k"]})
    got = through(any_client, frame.cast({"c": pl.Categorical}), framework="pandas")
    assert (list(got.words[0]), got.s[0], got.c[0]) == (["to", "be"], {"a": "x"}, "k")


def test_a_table_that_the_chosen_framework_cannot_open_is_not_lost(any_client):
    ref = any_client.put(pa.table({"a": [1]}, metadata={"pandas": b"\xd8"}))
    with pytest.raises(bridge.UnsupportedType, match="pandas cannot open this table"):
        any_client.get(ref, framework="pandas", take=True)
    assert any_client.get(ref, take=True).num_rows == 1
