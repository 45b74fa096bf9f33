import gc
import subprocess
import sys
import textwrap
import warnings
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import bridge
from benchmarks.training.launching import SMALL_SHM, can_shrink_shm
from bridge.integrations.torch import DataLoader
from tests.support.common import eventually
from tests.support.observe import in_arena, is_empty
from tests.support.processes import die

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Sparse inv")

Pair = namedtuple("Pair", "left right")


class Samples(data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        image = torch.rand(3, 64, 64) + index
        return {
            "image": image,
            "pair": Pair(image.bfloat16(), np.full((100, 100), index)),
            "tiny": torch.ones(2, dtype=torch.bfloat16),
            "none": torch.ones(0, 2),
            "label": index,
            "text": f"sample {index}",
        }


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info().id
        return (torch.full((10_000,), worker * 100 + n) for n in range(5 + 7 * worker))


@dataclass
class Custom:
    stacked: torch.Tensor
    padded: torch.Tensor
    array: np.ndarray
    sparse: torch.Tensor


def custom(samples):
    images = [sample["image"] for sample in samples]
    padded = torch.stack(images).contiguous(memory_format=torch.channels_last)
    stacked = data.default_collate(images)[:, 1:]
    return Custom(stacked, padded, padded.numpy().copy(), torch.eye(3).to_sparse())


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, Custom | dict):
        ours, theirs = (x if isinstance(x, dict) else vars(x) for x in (ours, theirs))
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, str | int):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=0 not in ours.shape)


def epochs(kind, dataset, **options):
    loader = kind(dataset, generator=torch.Generator().manual_seed(1), **options)
    return [list(loader), list(loader), [] if isinstance(dataset, Stream) else [str(len(loader))]]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(), {"batch_size": 4, "shuffle": True}),
        (Samples(), {"batch_size": 4, "drop_last": True, "persistent_workers": True}),
        (
            Samples(),
            {"batch_size": 4, "multiprocessing_context": "spawn", "persistent_workers": True},
        ),
        (Samples(), {"batch_size": 4, "collate_fn": custom}),
        (Samples(), {"batch_size": None}),
        (Stream(), {"batch_size": 2}),
    ],
    ids=["shuffled", "persistent", "spawned", "custom", "unbatched", "iterable"],
)
@pytest.mark.slow
def test_the_same_batches_in_the_same_order(worker, attached, dataset, options):
    ours = epochs(DataLoader, dataset, num_workers=2, endpoint=worker.endpoint, **options)
    forked = options | {"multiprocessing_context": "fork"}
    assert_same(ours, epochs(data.DataLoader, dataset, num_workers=2, **forked))
    del ours
    gc.collect()
    eventually(lambda: is_empty(attached))


def test_batches_are_collated_in_the_arena_and_are_the_consumers_own(worker, stack):
    events = stack.enter_context(bridge.subscribe(worker.endpoint))
    dataset = torch.arange(40.0).repeat(10_000, 1).T.contiguous()
    batches = []
    options = {"num_workers": 2, "multiprocessing_context": "fork"}  # so no dataset is exported
    for batch in DataLoader(dataset, 2, endpoint=worker.endpoint, **options):
        assert in_arena(batch.data_ptr())
        batches.append(batch.mul_(2))
    assert torch.equal(torch.cat(batches), dataset * 2)
    assert {events.receive(5).metadata["route"] for _ in range(60)} == {"shared"}


@pytest.mark.parametrize("persistent", [False, True])
def test_an_abandoned_epoch_leaves_nothing(worker, attached, persistent):
    options = {"num_workers": 2, "persistent_workers": persistent, "endpoint": worker.endpoint}
    loader = DataLoader(Samples(), 2, **options)
    for _ in range(3):
        batches = iter(loader)
        assert next(batches)["label"].tolist() == [0, 1]
        eventually(lambda: attached.stats().handles > 0)
    del batches, loader
    eventually(lambda: is_empty(attached))


class Failing(Samples):
    def __getitem__(self, index):
        return die() if index else torch.ones(9999) / "text"


def test_a_workers_error_or_death_is_reported_as_ever(worker):
    for index, error in ((0, TypeError), (1, RuntimeError)):
        with pytest.raises(error, match="DataLoader worker"):
            list(DataLoader(Failing(), sampler=[index], num_workers=1, endpoint=worker.endpoint))


@pytest.mark.parametrize("settings", [{"capacity": "300KiB"}, {"enabled": False}, {"strict": True}])
def test_it_goes_on_where_the_bridge_refuses(serve, settings):
    options = {"batch_size": 4, "num_workers": 1}
    ours = epochs(DataLoader, Samples(), endpoint=serve(**settings).endpoint, **options)
    assert_same(ours, epochs(data.DataLoader, Samples(), **options))


@pytest.mark.parametrize("odd_one", [lambda x: x, torch.t, torch.conj, lambda x: x.real.half()])
def test_a_large_batch_is_stacked_past_the_cache(worker, odd_one):
    sample = torch.randn(1025, 1025, dtype=torch.complex64)
    dataset = [sample, sample + 1, odd_one(sample)]
    options = {"num_workers": 1, "multiprocessing_context": "fork"}  # pickling would drop `conj`
    (batch,) = DataLoader(dataset, 3, endpoint=worker.endpoint, **options)
    assert torch.equal(batch, torch.stack(dataset))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.bool, torch.int16]
)
@pytest.mark.parametrize("step", [1, 2])
def test_large_samples_of_any_dtype_are_stacked(worker, dtype, step):
    dataset = [torch.randn(200, 400).relu().to(dtype)[:, ::step] for _ in range(3)]
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    (batch,) = DataLoader(dataset, 3, endpoint=worker.endpoint, **options)
    assert batch.dtype == dtype and torch.equal(batch.float(), torch.stack(dataset).float())


class Marked(torch.Tensor):
    pass


class Slices(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if callable(self.rows):
            self.rows = self.rows()
        return self.rows[2 * index : 2 * index + 2]


ROWS = {
    "mutable": lambda client: client.get(client.put(torch.ones(4, 9999), mutable=True)),
    "empty": lambda client: torch.from_numpy(client.empty((4, 9999), "float32")).fill_(1),
    "shared": lambda _: torch.ones(4, 9999).share_memory_(),
    "subclass": lambda _: torch.ones(4, 9999).as_subclass(Marked),
    "collated": lambda _: lambda: data.default_collate([torch.ones(9999)] * 4),
}


@pytest.mark.parametrize("rows", ROWS)
def test_a_batch_is_never_the_datasets_memory(worker, attached, rows):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
    loader = DataLoader(Slices(ROWS[rows](attached)), None, endpoint=worker.endpoint, **options)
    assert [float(batch.mul_(2).mean()) for _ in range(3) for batch in loader] == [2] * 6


def test_a_lost_batch_raises_and_the_epoch_goes_on(worker, attached):
    options = {"num_workers": 1, "multiprocessing_context": "fork"}  # so no dataset is exported
    batches = iter(DataLoader(torch.ones(4, 9999), endpoint=worker.endpoint, **options))
    eventually(lambda: attached.stats().handles == 2)
    worker.stop()
    for _ in range(2):
        with pytest.raises(bridge.BridgeError, match="as a batch was received"):
            next(batches)
    assert len(list(batches)) == 2


def test_no_warning_filter_costs_a_batch(serve):
    worker = serve(capacity="300KiB")
    options = {"num_workers": 1, "multiprocessing_context": "fork", "endpoint": worker.endpoint}
    with warnings.catch_warnings():
        warnings.simplefilter("error", bridge.FallbackWarning)
        assert len(list(DataLoader(torch.ones(3, 99_999), **options))) == 3


def test_it_falls_back_if_a_private_part_has_changed(worker, monkeypatch):
    monkeypatch.delattr(data._utils.collate, "collate_tensor_fn")
    options = {"num_workers": 1, "multiprocessing_context": "fork", "endpoint": worker.endpoint}
    with pytest.warns(bridge.FallbackWarning, match="collate_tensor_fn has changed"):
        (batch,) = DataLoader(torch.ones(1, 9999), **options)
    assert batch.is_shared() and batch.sum() == 9999


def test_with_no_workers_it_needs_no_bridge():
    assert next(iter(DataLoader[int](range(4), 2, endpoint="/none"))).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("start_method", "handles"), [("fork", 2), ("forkserver", 3)])
def test_a_killed_trainer_leaves_nothing(worker, attached, peer, start_method, handles):
    """There are two batches, and the dataset unless the worker was forked."""
    (trainer := peer(worker))(f"""
        import torch, bridge.integrations.torch as bt
        options = dict(multiprocessing_context={start_method!r}, endpoint=client.endpoint)
        batches = iter(bt.DataLoader(torch.ones(9, 9999), num_workers=1, **options))
    """)
    eventually(lambda: attached.stats().handles == handles)
    family = psutil.Process(trainer.pid).children(recursive=True)
    assert family
    trainer.kill()
    eventually(lambda: is_empty(attached))
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.slow
def test_with_a_small_dev_shm(serve):
    worker = serve(capacity="1GiB")
    code = f"""
        import torch, bridge.integrations.torch as bt
        samples = [torch.ones(3, 224, 224)] * 512
        loader = bt.DataLoader(samples, 128, num_workers=2, endpoint={worker.endpoint!r})
        print(sum(batch.mul_(2)[:, 0, 0, 0].sum().item() for batch in loader))
    """
    if not can_shrink_shm():
        pytest.skip("this user cannot make a mount namespace")
    command = [*SMALL_SHM, sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(command, text=True) == "1024.0\n"
