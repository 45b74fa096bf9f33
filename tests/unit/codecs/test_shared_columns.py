"""With `share=True`, a table costs only the columns that are not in the arena yet."""

import gc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal as assert_polars_equal

import bridge
from tests.support.common import eventually
from tests.support.observe import address, churn, in_arena, is_empty
from tests.support.processes import crash

ROWS = 100_003
SLACK_BYTES = 48 << 10


def pandas_frame():
    numbers = np.arange(ROWS)
    return pd.DataFrame(
        {
            "gaps": np.where(numbers % 7, numbers, np.nan),
            "a": numbers * 1.0,
            "b": numbers * 2.0,
            "small": numbers.astype(np.int8),
            "flag": numbers % 2 == 0,
            "text": pd.array(numbers.astype(str), "string[pyarrow]"),
            "objects": pd.Series(["x", "y"] * (ROWS // 2) + ["z"], dtype=object),
            "kind": pd.Categorical(numbers % 3),
            "masked": pd.array(np.where(numbers % 5, numbers, np.nan), "Int32"),
            "when": pd.to_datetime(numbers, utc=True),
        }
    ).set_axis(numbers * 3)


def cost_of_sharing(client, value, **options):
    before = client.stats().used_bytes
    ref = client.put(value, share=True, **options)
    return ref, client.stats().used_bytes - before


def test_adding_a_column_to_a_pandas_frame_costs_that_column(attached):
    expected = pandas_frame()
    first = ref = attached.put(expected)
    for position in (10, 0, 3):
        frame = attached.get(ref)
        for own in (frame, expected):
            own.insert(position, f"new{position}", np.arange(ROWS) * 0.5)
        ref, cost = cost_of_sharing(attached, frame)
        assert 8 * ROWS <= cost < 8 * ROWS + SLACK_BYTES
    attached.close(first)
    del frame, own
    churn(attached)
    frame = attached.get(ref)
    pd.testing.assert_frame_equal(frame, expected)
    assert all(in_arena(address(frame[name].to_numpy())) for name in ("a", "flag", "new0"))
    frame.iloc[0, 2] = -1
    pd.testing.assert_frame_equal(attached.get(ref), expected)
    table = attached.from_arrow(ref)
    table.validate(full=True)
    assert table.equals(attached.from_arrow(attached.put(expected)))


def test_adding_a_column_to_a_polars_frame_or_a_table(attached):
    original = pl.DataFrame({"a": np.arange(ROWS), "b": [None, 1.5] * (ROWS // 2) + [1.0]})
    original = original.with_columns(
        text=pl.format("a text that is long: {}", "a"),
        kind=pl.lit("x", pl.Enum(["x"])),
        items=pl.concat_list("a", "a"),
    )
    for source in (original, original.sort("a")):  # the second has a trailer
        frame = attached.get(attached.put(source)).with_columns(new=pl.col("a") * 2)
        ref, cost = cost_of_sharing(attached, frame)
        assert 8 * ROWS <= cost < 8 * ROWS + SLACK_BYTES
        assert_polars_equal(attached.get(ref), frame)
    batches = pa.concat_tables([pa.table({"a": np.arange(ROWS), "b": np.ones(ROWS)})] * 3)
    table = attached.get(attached.put(batches)).append_column("new", pa.array(np.zeros(3 * ROWS)))
    ref, cost = cost_of_sharing(attached, table)
    assert cost < 24 * ROWS + SLACK_BYTES and attached.get(ref).equals(table)


def test_changed_dropped_and_reordered_columns_and_rows(attached):
    first = attached.put(original := pandas_frame())

    def change(frame):
        frame.iloc[5, 1] = -1
        return frame

    def repeat(frame):
        frame["again"] = frame["a"]
        return frame

    for edit in (change, repeat, lambda x: x[["when", "b"]], lambda x: x.iloc[3:-9], lambda x: x.a):
        ref = attached.put(edit(attached.get(first)), share=True)
        expected = edit(original.copy())
        assert attached.get(ref).equals(expected)
    frame = attached.get(attached.put(repeat(attached.get(first)), share=True))
    frame.iloc[0, 1] = -1
    assert frame["again"].iloc[0] == 0
    pd.testing.assert_frame_equal(attached.get(first), original)


def test_memory_that_can_still_change_is_not_shared(attached):
    block = attached.empty((2, 1 << 16))
    block[0], block[1] = 1, 0
    column = attached.get(attached.to_dlpack(block[0]))
    changing = attached.get(attached.put(np.ones(1 << 16), mutable=True))
    ref = attached.put(pa.table({"a": column, "b": np.zeros(1 << 16), "c": changing}), share=True)
    block[1] = changing[:] = 7
    assert [column.to_numpy().max() for column in attached.get(ref).columns] == [1, 0, 1]


def test_a_wide_frame_of_short_columns(attached):
    frame = attached.get(attached.put(pd.DataFrame(np.ones((500, 400)))))
    frame[400] = 2.0
    ref, cost = cost_of_sharing(attached, frame)
    assert cost < ref.bytes / 8 and attached.get(ref).equals(frame)


def test_more_columns_than_a_handle_has_buffers(attached):
    original = pa.table({str(n): np.full(2048, n) for n in range(1100)})
    table = attached.get(attached.put(original)).select(list(range(1100))[::-1])
    assert attached.get(attached.put(table, share=True)).equals(table)


@pytest.mark.parametrize("make", [pandas_frame, lambda: pl.from_pandas(pandas_frame()[["a"]])])
def test_it_persists_travels_and_is_freed(serve, tmp_path, make):
    with serve(data_dir=str(tmp_path)) as worker, bridge.connect(worker.endpoint) as client:
        frame = client.get(client.put(make()))
        if isinstance(frame, pd.DataFrame):
            frame["new"] = 1
        else:
            frame = frame.with_columns(new=pl.col("a") + 1)
        client.put(frame, name="frame", share=True, persist=True)
        with bridge.connect(worker.endpoint, enabled=False) as unattached:
            assert unattached.get("frame").equals(frame)
    with bridge.connect(serve(data_dir=str(tmp_path)).endpoint) as client:
        assert client.get("frame").equals(frame)
        client.close("frame")
        gc.collect()
        eventually(lambda: is_empty(client))


def test_it_outlasts_a_spill_and_a_crash_of_the_worker(serve, tmp_path):
    worker = serve(capacity="16MiB", data_dir=str(tmp_path))
    with bridge.connect(worker.endpoint) as client:
        client.put(expected := pandas_frame(), name="frame")
        frame = client.get("frame")
        for own in (frame, expected):
            own.insert(2, "new", 1.5)
        client.put(frame, name="frame", share=True)
        del frame, own
        gc.collect()
        client.close(client.put(np.zeros(15 << 20, np.uint8)))
        assert client.stats().disk.spilled_bytes > 0
        crash(worker)
        pd.testing.assert_frame_equal(client.get("frame"), expected)
