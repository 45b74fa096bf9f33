"""A module that is loaded from the bridge is the module that was put there."""

import pytest
import safetensors.torch
import torch
from torch import nn

import bridge
from bridge.integrations.torch import load_module, put_module
from tests.support.common import eventually
from tests.support.observe import in_arena
from tests.support.processes import cli


class Model(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(999, width), nn.Linear(width, 999, bias=False)
        self.head.weight = self.embed.weight
        self.rnn, self.drop = nn.GRU(width, width), nn.Dropout()
        self.norm = nn.BatchNorm1d(width).requires_grad_(False)
        self.register_buffer("shift", torch.rand(width), persistent=False)
        self.scale, self.calls = torch.rand(()), 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    @torch.no_grad()
    def forward(self):
        hidden, _ = self.rnn(self.embed(torch.arange(5)) * self.scale + self.shift)
        return self.head(self.drop(self.norm(hidden)))


def on_meta(make):
    with torch.device("meta"):
        return make()


def tensors_of(module):
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())


def assert_same_tensors(found, expected):
    torch.testing.assert_close(tensors_of(found), tensors_of(expected), rtol=0, atol=0)


def test_everything_is_carried_and_ties_hold(any_client, mode):
    (model := Model().double().eval()).calls = 3
    loaded = load_module(any_client, on_meta(Model), ref := put_module(any_client, model))
    assert_same_tensors(loaded, model)
    torch.testing.assert_close(loaded(), model())
    assert loaded.head.weight is loaded.embed.weight and loaded.calls == 3
    assert loaded.head.weight.requires_grad and not loaded.norm.weight.requires_grad
    assert ref.bytes < 1.1 * sum(p.nbytes for p in model.parameters())
    assert all(in_arena(t.data_ptr()) for t in tensors_of(loaded).values()) == (mode == "attached")


def test_a_live_module_swaps_and_lets_go_of_the_old_version(attached):
    put_module(attached, Model(), "m")
    live, used = load_module(attached, Model().eval(), "m"), attached.stats().used_bytes
    put_module(attached, newer := Model(), "m")
    assert attached.stats().used_bytes == 2 * used
    assert load_module(attached, live, "m") is live and not live.training
    torch.testing.assert_close(live(), newer.eval()())
    eventually(lambda: attached.stats().used_bytes == used)
    live.embed.weight.data.zero_()
    assert_same_tensors(load_module(attached, on_meta(Model), "m"), newer)


def test_a_mismatch_is_named_and_changes_nothing(attached):
    state, live = Model().state_dict(), Model()
    before = {key: tensor.clone() for key, tensor in tensors_of(live).items()}
    for value, cause in (
        (Model(32).state_dict(), "has the shape"),
        ({**state, "more": torch.ones(1)}, "no tensors for.*'more'"),
        ({k: v for k, v in state.items() if k != "norm.bias"}, "lacks.*'norm.bias'"),
        ([1], "expected a module's tensors"),
    ):
        with pytest.raises(bridge.BadRequest, match=cause):
            load_module(attached, live, attached.put(value))
    torch.testing.assert_close(tensors_of(live), before, rtol=0, atol=0)


def test_nothing_is_left_on_meta_without_a_word(attached):
    with pytest.raises(bridge.BadRequest, match=r"meta device: 'shift', 'scale'"):
        load_module(attached, on_meta(Model), attached.put(Model().state_dict()))
    (hidden := on_meta(Model)).tables = {"sine": [torch.ones(3, device="meta")]}
    with pytest.raises(bridge.BadRequest, match="meta device: 'tables'"):
        load_module(attached, hidden, put_module(attached, Model()))
    with pytest.raises(bridge.BadRequest, match="have no data"):
        put_module(attached, on_meta(Model))


def test_a_files_single_name_fills_both_sides_of_a_tie(attached, worker, tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(model := make(), tmp_path / "model.safetensors")
    cli("put", tmp_path, "--name", "m", "--endpoint", worker.endpoint)
    assert_same_tensors(loaded := load_module(attached, on_meta(make), "m"), model)
    assert loaded[0].weight is loaded[1].weight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    ],
)
def test_a_pretrained_model_gives_the_same_answers(module_worker, stack, name, kind):
    auto = getattr(pytest.importorskip("transformers"), kind)
    try:
        model = auto.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    client = stack.enter_context(bridge.connect(module_worker.endpoint, pickle=True))
    for load in (
        lambda: load_module(
            client, on_meta(lambda: auto.from_config(model.config)), put_module(client, model, name)
        ),
        lambda: client.get_or_put(name, lambda: model),
    ):
        loaded, tokens = load(), torch.arange(100, 112)[None]
        client.close(name)
        assert_same_tensors(loaded, model)
        assert len([*loaded.parameters()]) == len([*model.parameters()])
        assert all(in_arena(tensor.data_ptr()) for tensor in loaded.parameters())
        with torch.no_grad():
            torch.testing.assert_close(loaded(tokens)[0], model(tokens)[0], rtol=1e-4, atol=1e-3)
        del loaded
