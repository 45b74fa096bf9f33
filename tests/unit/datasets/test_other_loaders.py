"""Loaders that other libraries construct pass their batches through the arena too."""

import pickle

import pytest
import torch
from torch.utils import data

import bridge
from bridge.integrations.torch import DataLoader, shared_collate
from tests.unit.datasets.support import is_shared

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SAMPLES = torch.arange(8.0)[:, None].repeat(1, 9999)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("workers", [0, 1])
def test_by_default_it_collates_as_the_loader_would(worker, batch_size, workers):
    pairs = [(sample, n) for n, sample in enumerate(SAMPLES)]
    collate = shared_collate(endpoint=worker.endpoint)
    options = {"multiprocessing_context": "fork"} if workers else {}
    ours = list(
        data.DataLoader(pairs, batch_size, num_workers=workers, collate_fn=collate, **options)
    )
    torch.testing.assert_close(ours, list(data.DataLoader(pairs, batch_size)))
    assert is_shared(ours[0][0]) == bool(workers)


class Doubling:
    def __init__(self, collate_fn):
        self.collate_fn = collate_fn
        self.factor = 2

    def __call__(self, samples):
        return {"x": self.collate_fn(samples).mul_(self.factor)}


def test_code_around_it_gets_an_ordinary_batch(worker, start_method):
    collate = Doubling(shared_collate(endpoint=worker.endpoint))
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    (batch,) = data.DataLoader(SAMPLES, 8, collate_fn=collate, **options)
    assert is_shared(batch["x"]) and torch.equal(batch["x"], 2 * SAMPLES)


def test_it_finds_the_trainers_worker(worker, start_method, monkeypatch):
    list(data.DataLoader([0], num_workers=1, multiprocessing_context=start_method))
    monkeypatch.setenv("BRIDGE_ENDPOINT", worker.endpoint)
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    (batch,) = data.DataLoader(SAMPLES, 8, collate_fn=shared_collate(), **options)
    with bridge.connect() as client:
        assert client.stats().used_bytes >= batch.nbytes


class Rebatching(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (batch + 1 for batch in self.inner)


def test_a_loader_inside_a_worker_gets_ordinary_batches(worker):
    inner = data.DataLoader(SAMPLES, 4, collate_fn=shared_collate(endpoint=worker.endpoint))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "endpoint": worker.endpoint}
    (batch,) = DataLoader(Rebatching(inner), 2, **options)
    assert torch.equal(batch.flatten(0, 1), SAMPLES + 1)


def test_the_wrapped_functions_attributes_show_through():
    collate = Doubling(data.default_collate)
    loader = DataLoader(SAMPLES, num_workers=1, collate_fn=collate)
    loader.collate_fn.factor += 1
    assert collate.factor == pickle.loads(pickle.dumps(loader.collate_fn)).factor == 3
    assert not hasattr(shared_collate(), "tokenizer")


def test_giving_it_to_a_loader_uncalled_is_explained():
    with pytest.raises(bridge.BadRequest, match=r"collate_fn=shared_collate\(\)"):
        list(data.DataLoader(SAMPLES, collate_fn=shared_collate))
