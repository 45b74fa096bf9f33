"""`share_dataset` and a dataset's arrays, tensors and frames."""

import multiprocessing
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from torch.utils import data

import bridge
from bridge.integrations.torch import share_dataset
from tests.support.common import MiB
from tests.support.observe import address, private_bytes
from tests.unit.datasets.support import Holder, annotations, dataset_bytes, in_worker, is_shared

ROWS = np.arange(120_000.0).reshape(400, 300)
ARRAYS = {
    "plain": ROWS.copy,
    "fortran": lambda: np.asfortranarray(ROWS),
    "reversed": lambda: ROWS.copy()[::-1, ::-1],
    "broadcast": lambda: np.broadcast_to(ROWS.copy(), (1000, 400, 300)),
    "dates": lambda: ROWS.astype(int).astype("datetime64[s]"),
    "text": lambda: ROWS.astype("U9"),
    "swapped": lambda: ROWS.astype(">f4"),
    "structured": lambda: ROWS.astype([("a", "u1"), ("b", "f8")]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_all_but_its_place(share, name):
    original = ARRAYS[name]()
    dataset = share(Holder(x=ARRAYS[name]()))
    describe = "self.x.dtype, self.x.strides, self.x.flags.writeable, self.x[3, 7].tobytes()"
    expected = Holder(x=original)[describe]
    assert is_shared(dataset.x) and np.array_equal(dataset.x[-1], original[-1])
    assert in_worker(dataset, "forkserver", describe, "is_shared(self.x)") == [expected, True]


def test_arrays_are_found_at_any_depth(share, start_method):
    inner = Holder(
        x=torch.from_numpy(ROWS.copy()).bfloat16().T, sparse=scipy.sparse.csr_array(ROWS)
    )
    dataset = Holder(pair=(1, [{"inner": inner}]))
    dataset.itself = dataset
    assert share(dataset) is dataset
    code = "x = self.pair[1][0]['inner']; is_shared(x.x), is_shared(x.sparse.data), x.x.stride()"
    assert in_worker(dataset, start_method, code) == [(True, True, (1, 300))]


def test_views_go_on_sharing_their_memory(share, attached, start_method):
    whole = ROWS.copy()
    dataset = share(Holder(whole=whole, row=whole[5], tensor=torch.from_numpy(whole)[5:]))
    assert dataset_bytes(attached) == whole.nbytes
    code = "self.row[0] = -1; self.whole[5, 0], self.tensor[0, 0].item()"
    assert in_worker(dataset, start_method, code) == [(-1, -1)]


def test_one_column_does_not_bring_its_whole_table(share, attached):
    dataset = share(Holder(column=np.ones((20_000, 100))[:, 3]))
    assert dataset_bytes(attached) == 160_000 and dataset.column.sum() == 20_000


def test_a_write_is_its_processs_own_and_reaches_later_workers(share, start_method):
    dataset, other = (share(Holder(x=ROWS.copy(), t=torch.zeros(99_999))) for _ in range(2))
    write = "torch.from_numpy(self.x[0]).fill_(7); self.t.add_(1); self.x[0, 0], int(self.t[0])"
    assert in_worker(dataset, start_method, write) == [(7, 1)]
    assert (dataset.x[0, 0], dataset.t[0]) == (0, 0)
    dataset.x[9] = 3
    dataset.t[-1] = 4
    read = "self.x[9, 0], int(self.t[-1]), is_shared(self.x)"
    assert in_worker(dataset, start_method, read) == [(3, 4, True)]
    assert (other.x[9, 0], other.t[-1]) == (2700, 0)


def test_the_originals_are_freed(share):
    before_bytes = private_bytes()
    tensor = torch.ones(8 * MiB)  # which this function goes on holding
    dataset = Holder(x=np.ones(4 * MiB), t=tensor[1:], rows=annotations(100_000))
    original = weakref.ref(dataset.x)
    assert private_bytes() - before_bytes > 96 * MiB
    share(dataset)
    assert original() is None and private_bytes() - before_bytes < 12 * MiB
    assert tensor.sum() == 8 * MiB


def test_equal_content_is_stored_once_and_other_content_apart(worker, attached, peer):
    code = """
        from bridge.integrations.torch import share_dataset
        from tests.unit.datasets.support import Holder, annotations
        def build(last):
            rows = annotations()
            x = np.ones(1 << 20)
            x[-1] = last
            dataset = Holder(x=x, rows=rows, by_name={row["name"]: row for row in rows})
            return share_dataset(dataset, endpoint=client.endpoint)
        dataset = build(1)
    """
    first, second = peer(worker), peer(worker)
    for process in (first, second):
        process.send(code)
    first.receive(), second.receive()
    once_bytes = dataset_bytes(attached)
    assert 8 * MiB < once_bytes < 10 * MiB
    first.kill()
    assert second("float(build(2).x[-1]), float(dataset.x[-1])") == (2, 1)
    assert dataset_bytes(attached) == once_bytes + 8 * MiB


def test_an_entry_with_other_bytes_is_not_believed(share, attached):
    share(ROWS.copy())
    cache = attached.cache("bridge/datasets")
    (key,) = cache
    for other in (np.zeros(ROWS.nbytes, np.uint8), {"a": 1}):
        cache[key] = other
        assert np.array_equal(share(ROWS.copy()), ROWS)


def test_what_is_shared_already_stays_where_it_is(share, attached, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    counts = torch.zeros(99_999).share_memory_()
    dataset = share(Holder(mapped=mapped, view=np.asarray(mapped), counts=counts))
    in_worker(dataset, "forkserver", "self.counts.add_(1); 0")
    assert dataset_bytes(attached) == 0 and counts[0] == 1


def test_sharing_it_again_changes_nothing(share):
    dataset = share(Holder(x=ROWS.copy(), rows=annotations()))
    place, rows = address(dataset.x), dataset.rows
    share(data.Subset(dataset, [0]))
    assert address(dataset.x) == place and dataset.rows is rows


def test_frames_stay_frames(share, start_method):
    def make():
        columns = {
            "n": np.arange(50_000),
            "text": [f"a rather long row {n}" for n in range(50_000)],
        }
        frame = pd.DataFrame(columns).assign(
            day=pd.Timestamp(0), kind=pd.Categorical(["a"] * 50_000)
        )
        return Holder(pd=frame, lazy=frame[["n"]], pa=pa.table(columns), pl=pl.DataFrame(columns))

    dataset, expected = share(make()), make()
    pd.testing.assert_frame_equal(dataset.pd, expected.pd)
    assert dataset.pa == expected.pa and dataset.pl.equals(expected.pl)
    dataset.pd.loc[0, "n"] = 5
    seen = in_worker(
        dataset,
        start_method,
        "int(self.pd.n[0]), int(self.lazy.n[0]), self.pd.text[7], self.pa['text'][7].as_py()",
        "is_shared(self.pd.n.to_numpy()), is_shared(self.pa['text'])",
    )
    assert seen == [(5, 0, "a rather long row 7", "a rather long row 7"), (True, True)]
    code = "is_shared(self.pl['n'].to_numpy()), self.pl['text'][7]"
    assert in_worker(dataset, "forkserver", code) == [(True, "a rather long row 7")]


def report_sum(dataset, queue):
    queue.put((in_worker(dataset, "fork", "self.x.sum()")[0], is_shared(dataset.x)))


def test_any_new_process_gets_it_even_if_its_parent_drops_it(share):
    context = multiprocessing.get_context("forkserver")
    queue = context.SimpleQueue()
    process = context.Process(target=report_sum, args=(share(Holder(x=ROWS.copy())), queue))
    process.start()
    assert queue.get() == (ROWS.sum(), True)
    process.join()


def test_it_outlasts_the_service(share, worker):
    dataset = share(Holder(x=ROWS.copy(), rows=annotations()))
    worker.stop()
    with pytest.warns(bridge.FallbackWarning, match="pickling a dataset"):
        seen = in_worker(dataset, "forkserver", "self.x.sum(), self.rows[-1]['id']")
    assert seen == [(ROWS.sum(), 3999)]


def test_it_is_stored_again_if_its_entries_were_closed(share, attached):
    dataset = share(Holder(x=ROWS.copy()))
    attached.cache("bridge/datasets").clear()
    assert in_worker(dataset, "forkserver", "is_shared(self.x), self.x[1, 0]") == [(True, 300)]


def test_what_finds_no_room_stays_private_with_a_warning(serve):
    dataset = Holder(large=np.ones(MiB), small=ROWS.copy())
    with pytest.warns(bridge.FallbackWarning, match=r"dataset\.large takes 8"):
        share_dataset(dataset, endpoint=serve(capacity="4MiB").endpoint)
    assert is_shared(dataset.small) and dataset.large.sum() == MiB
    with pytest.raises(bridge.ZeroCopyUnavailable, match=r"dataset\.large"):
        share_dataset(dataset, endpoint=serve(capacity="4MiB", allow_fallback=False).endpoint)


def test_with_sharing_switched_off_it_changes_nothing(serve):
    dataset = Holder(rows=annotations())
    with pytest.warns(bridge.FallbackWarning, match="switched off"):
        share_dataset(dataset, endpoint=serve(enabled=False).endpoint)
    assert type(dataset.rows) is list
