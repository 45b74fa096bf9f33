"""Libraries that make their own loaders keep Bridge's batches, and resume as they would."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from bridge.integrations.torch import DataLoader, shared_collate
from tests.unit.datasets.support import is_shared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDTH = 4096


@pytest.fixture(autouse=True)
def _own_worker(worker, monkeypatch):
    monkeypatch.setenv("BRIDGE_ENDPOINT", worker.endpoint)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Rows(data.Dataset):
    def __init__(self):
        self.rows = torch.arange(32.0)[:, None].repeat(1, WIDTH).numpy().copy()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": torch.from_numpy(self.rows[index]), "in_place": is_shared(self.rows)}


class Stream(data.IterableDataset):
    def __init__(self):
        self.rows = Rows()
        self.position = 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def seen_in(batches):
    """Each batch's samples, and whether it came through the arena."""
    return [(batch["x"][:, 0].tolist(), is_shared(batch["x"])) for batch in batches]


def through_the_arena(seen):
    return [(samples, True) for samples, _ in seen]


def test_accelerate_keeps_the_loader_and_resumes_it(start_method):
    def prepared(kind):
        options = {"num_workers": 1, "multiprocessing_context": start_method}
        generator = torch.Generator().manual_seed(0)
        return accelerator.prepare(kind(Rows(), 4, shuffle=True, generator=generator, **options))

    accelerator = Accelerator(cpu=True)
    expected = through_the_arena(seen_in(prepared(data.DataLoader)))
    batches = list(prepared(DataLoader))
    assert seen_in(batches) == expected
    assert batches[0]["in_place"].all() == (start_method != "fork")
    assert seen_in(accelerator.skip_first_batches(prepared(DataLoader), 3)) == expected[3:]


def test_so_does_its_stateful_loader():
    def prepared():
        return accelerator.prepare(DataLoader(Rows(), 4, num_workers=1))

    configuration = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    loader, resumed = prepared(), prepared()
    states = [loader.state_dict() for _ in loader]
    resumed.load_state_dict(states[2])
    assert seen_in(resumed) == through_the_arena(seen_in(data.DataLoader(Rows(), 4)))[3:]


@pytest.mark.parametrize("make", [Rows, Stream])
def test_torchdatas_loader_resumes(share, start_method, make):
    def loader():
        options = {"num_workers": 1, "multiprocessing_context": start_method}
        return StatefulDataLoader(share(make()), 4, collate_fn=shared_collate(), **options)

    first, resumed = loader(), loader()
    batches, states = zip(*((batch, first.state_dict()) for batch in first), strict=True)
    expected = through_the_arena(seen_in(data.DataLoader(make(), 4)))
    assert seen_in(batches) == expected and batches[0]["in_place"].all()
    resumed.load_state_dict(states[4])
    assert seen_in(resumed) == expected[5:]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(WIDTH))
        self.seen = []

    def forward(self, x):
        self.seen += seen_in([{"x": x}])
        return {"loss": (x @ self.weight / WIDTH - 1).square().mean()}

    def training_step(self, batch):
        return self(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("collate_fn", [None, transformers.default_data_collator])
def test_transformers_trainer_trains_and_resumes_alike(tmp_path, collate_fn):
    def train(name, collator, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            save_steps=11,
            dataloader_num_workers=1,
            use_cpu=True,
            disable_tqdm=True,
        )
        model = Module()
        trainer = transformers.Trainer(model, arguments, collator, Rows())
        trainer.train(checkpoint)
        return model.inner.seen, model.inner.weight.tolist()

    seen, weights = train("stock", collate_fn or data.default_collate)
    expected = through_the_arena(seen)
    assert train("ours", shared_collate(collate_fn)) == (expected, weights)
    checkpoint = str(tmp_path / "ours/checkpoint-11")
    assert train("again", shared_collate(collate_fn), checkpoint) == (expected[11:], weights)


def stateful(*arguments, **options):
    return StatefulDataLoader(*arguments, collate_fn=shared_collate(), **options)


@pytest.mark.parametrize(
    ("ours", "stock", "first_sample"),
    [(DataLoader, data.DataLoader, 0), (stateful, StatefulDataLoader, 12)],
)
def test_lightning_trains_and_resumes_alike(tmp_path, ours, stock, first_sample):
    def train(kind, checkpoint=None):
        folder = tmp_path / str(kind is ours)
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=11, save_top_k=-1)
        quiet = dict.fromkeys(["logger", "enable_model_summary", "enable_progress_bar"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=16, callbacks=saving, **quiet)
        model = Model()
        loader = kind(Rows(), 4, num_workers=1)
        trainer.fit(model, loader, ckpt_path=checkpoint and folder / checkpoint)
        return model.seen, model.weight.tolist()

    for checkpoint in (None, "step=11.ckpt"):
        seen, weights = train(stock, checkpoint)
        assert train(ours, checkpoint) == (through_the_arena(seen), weights)
    assert len(seen) == 5 and seen[0][0][0] == first_sample


def test_lightning_keeps_the_loader_when_it_changes_its_sampler(start_method):
    loader = DataLoader(Rows(), 4, num_workers=1, multiprocessing_context=start_method)
    sampler = data.DistributedSampler(loader.dataset, 2, 1, shuffle=False)
    assert seen_in(_update_dataloader(loader, sampler))[0] == ([1, 3, 5, 7], True)
