"""A model's weights, shared between processes."""

import psutil
import pytest
import torch

from tests.support.common import MiB

# A GPT-style language model, whose output layer is tied to its embedding.
MODEL = """
import torch
from torch import nn
torch.set_num_threads(1)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32_000, 256)
        layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(256, 32_000, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))

@torch.no_grad()
def answer(model):
    return model.eval()(torch.arange(8)[None])[0, -1, ::100].tolist()
"""


def make_model():
    exec(MODEL, names := {})
    torch.manual_seed(0)
    return names["Model"](), names["answer"]


@pytest.mark.slow
def test_a_state_dict_loads_in_another_process_and_stays_tied(attached, worker, peer, mode):
    model, answer = make_model()
    ref = attached.put(model.state_dict())
    assert 0 < ref.bytes - sum(p.nbytes for p in model.parameters()) < 20_000
    reader = peer(worker, mode)
    reader(MODEL)
    reader(f"""
        from bridge.integrations.torch import load_module
        state = client.get({ref.ref!r})
        with torch.device("meta"):
            model = load_module(client, Model(), {ref.ref!r})
        None
    """)
    assert reader("answer(model)") == pytest.approx(answer(model), abs=1e-4)
    assert reader("state._metadata['norm']['version']") == model.norm._version
    assert reader("model.head.weight is model.embed.weight")


@pytest.mark.slow
def test_eight_readers_cost_one_copy(attached, worker, peer):
    ref = attached.put(make_model()[0].state_dict())
    parent = peer(worker)
    pids = parent(f"""
        import torch
        torch.set_num_threads(1)
        pids = []
        for _ in range(8):
            done, tell = os.pipe()
            if not (pid := os.fork()):
                state = client.get({ref.ref!r})
                total = sum(float(tensor.sum()) for tensor in state.values())
                os.write(tell, b"x")
                os._exit(len(os.read(0, 1)))  # ends with the test
            os.read(done, 1)
            pids.append(pid)
        pids
    """)
    maps = [
        [m for m in psutil.Process(pid).memory_maps() if "bridge-arena" in m.path] for pid in pids
    ]
    assert all(sum(m.rss for m in own) > ref.bytes - MiB for own in maps)  # each has read it all
    assert sum(m.pss for own in maps for m in own) < ref.bytes + MiB
