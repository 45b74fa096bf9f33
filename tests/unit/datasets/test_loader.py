"""Bridge's loader sends a dataset's arrays to the workers that it does not fork."""

import gc
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
import torch
from torch.utils import data

import bridge
from bridge.integrations.torch import DataLoader
from tests.support.common import MiB, eventually
from tests.support.observe import is_empty
from tests.unit.datasets.support import Holder, loader_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def load(worker):
    def make(dataset, *expressions, start_method="forkserver", **options):
        options = {"endpoint": worker.endpoint, **options}
        return loader_of(DataLoader, dataset, expressions, start_method, **options)

    return make


class Remade(Holder):
    def __getstate__(self):
        return vars(self) | {"made": np.ones(MiB // 8)}


@pytest.mark.parametrize(
    "start_method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)]
)
def test_all_workers_use_one_copy_which_ends_with_them(load, attached, start_method, tmp_path):
    numbers = np.arange(MiB // 8)
    np.save(tmp_path / "numbers.npy", numbers + 1)
    dataset = Remade(
        array=numbers,
        tensor=torch.tensor(numbers)[1:],
        mapped=np.load(tmp_path / "numbers.npy", mmap_mode="r"),
        pd=pd.DataFrame({"n": numbers + 2}),
        pa=pa.table({"n": numbers + 3}),
        pl=pl.DataFrame({"n": numbers + 4}),
    )
    parts = "self.array, self.tensor, self.mapped, self.pd.n.to_numpy(), self.pa['n']"
    parts += ", self.pl['n'].to_numpy(), self.made"
    code = f"[(is_shared(x), int(np.asarray(x)[0])) for x in ({parts})]"
    batches = iter(load(dataset, code, code, start_method=start_method, num_workers=2))
    assert [next(batches), next(batches)] == [[(True, n) for n in (0, 1, 1, 2, 3, 4, 1)]] * 2
    assert attached.stats().used_bytes == 7 * MiB and not dataset.tensor.is_shared()
    assert list(batches) == []
    eventually(lambda: is_empty(attached))


def test_a_workers_writes_are_its_own(load):
    dataset = Holder(x=np.zeros(MiB), same=np.zeros(MiB), t=torch.zeros(MiB), tiny=torch.zeros(1))
    dataset.view = dataset.t[:5]
    code = "self.x += 1; self.t += 1; self.tiny += 1; "
    code += "[float(x[0]) for x in (self.x, self.same, self.view, self.tiny)]"
    seen = list(load(dataset, *[code] * 4, num_workers=2))
    assert seen == [[1, 0, 1, 1]] * 2 + [[2, 0, 2, 2]] * 2
    assert not (dataset.x.any() or dataset.t.any() or dataset.tiny.any())


@pytest.mark.parametrize("persistent", [False, True])
def test_a_change_between_epochs_is_seen_as_under_the_stock_loader(load, persistent):
    def epochs(make):
        dataset = Holder(x=np.zeros(MiB), t=torch.zeros(MiB), epoch=torch.zeros(1))
        code = "[float(x[-1]) for x in (self.x, self.t, self.epoch)]"
        loader = make(dataset, [code] * 2, num_workers=2, persistent_workers=persistent)
        for epoch in range(3):
            dataset.x[-1] = dataset.t[-1] = dataset.epoch[0] = epoch
            yield list(loader)

    ours = list(epochs(lambda dataset, codes, **options: load(dataset, *codes, **options)))
    assert ours == list(epochs(partial(loader_of, data.DataLoader, start_method="forkserver")))
    assert ours[2][1] == [0 if persistent else 2, 2, 2]


def test_a_tensor_in_shared_memory_is_still_common_to_all(load):
    dataset = Holder(counts=torch.zeros(MiB).share_memory_())
    list(load(dataset, "self.counts += 1; 0"))
    assert dataset.counts[0] == 1


def test_more_tensors_than_a_fork_server_takes_descriptors(load):
    dataset = Holder(tensors=[torch.full((3,), n) for n in range(400)])
    assert list(load(dataset, "int(sum(self.tensors)[0])")) == [sum(range(400))]


class Collating(Holder):
    def collate(self, sample):
        return sample, data.get_worker_info().dataset is self


def test_a_collate_method_is_of_the_workers_dataset(load):
    dataset = Collating(x=np.ones(MiB))
    assert list(load(dataset, "is_shared(self.x)", collate_fn=dataset.collate)) == [(True, True)]


def test_what_finds_no_room_is_pickled(load, serve):
    dataset = Holder(x=np.ones(MiB), t=torch.ones(MiB))
    loader = load(
        dataset, "self.x.sum() + int(self.t.sum())", endpoint=serve(capacity="1MiB").endpoint
    )
    with pytest.warns(bridge.FallbackWarning, match="pickling a dataset because of TooLarge"):
        assert list(loader) == [2 * MiB]


def test_a_shared_dataset_is_not_copied_again(load, share, attached):
    dataset = share(Holder(x=np.ones(MiB), t=torch.ones(MiB)))
    batches = iter(load(dataset, "is_shared(self.x) and is_shared(self.t)", "0"))
    assert next(batches) and attached.stats().handles == 0


def test_collecting_garbage_in_a_forked_worker_copies_no_inherited_objects(worker):
    dataset = Holder(gc=gc, psutil=psutil, inherited=[[] for _ in range(500_000)])
    private = "self.psutil.Process().memory_full_info().uss"
    expressions = [f"before = {private}; self.gc.collect(); {private} - before"]
    (copied_bytes,) = loader_of(DataLoader, dataset, expressions, "fork", endpoint=worker.endpoint)
    assert copied_bytes < 8 << 20
