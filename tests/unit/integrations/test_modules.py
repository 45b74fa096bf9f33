"""A module that is loaded from the bridge is the module that was put there."""

import copy
import dataclasses
import functools
import gc
import logging
import random
import re
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import bridge
from bridge.dependencies import fingerprints
from bridge.integrations.torch import load_module, put_module
from tests.support.common import eventually
from tests.support.models import MINI, pretrained
from tests.support.observe import in_arena
from tests.support.processes import cli
from tests.support.values import Plain
from tests.system.disk.stored_objects import Folding

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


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


@pytest.fixture
def attached_to_large(module_worker, stack):
    return stack.enter_context(bridge.connect(module_worker.endpoint))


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
    assert all(in_arena(p.data_ptr()) for p in loaded.parameters()) == (mode == "attached")


def test_a_live_module_swaps_and_lets_go_of_the_old_version(attached, stack):
    gc.disable()  # it must not take a collection
    stack.callback(gc.enable)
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


def reloaded(client, original, target):
    return load_module(client, target, put_module(client, original))


def behaviour(module, run):
    """Its modes, its outputs around a step of training, and its tensors after that."""
    torch.manual_seed(0)
    before = run(module)
    if before.requires_grad:
        before.square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    return {
        "modes": [own.training for own in module.modules()],
        "learning": [parameter.requires_grad for parameter in module.parameters()],
        "outputs": [before, run(module)],
        "tensors": tensors_of(module),
    }


def assert_behaves_alike(client, original, target, run, **tolerance):
    loaded = reloaded(client, original, target)
    torch.testing.assert_close(behaviour(loaded, run), behaviour(original, run), **tolerance)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.mean, self.history = 0, np.zeros(4, "f4"), []
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)

    def forward(self, x):
        self.calls += 1
        self.mean += 0.25
        self.history.append(x.detach().mean())
        self.seen.resize_(self.calls).fill_(1)
        if self.first is None:
            self.first, self.last = x.detach().sum(), None
            self.register_buffer("late", torch.rand(4), persistent=False)
        fitted = torch.tensor(self.mean) + sum(self.history) + self.seen.sum()
        return x + (fitted + self.first + self.late) / 100


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)


LAYERS = [
    Counting,
    Folding,
    nn.Dropout,
    pruned,
    quantization.default_per_channel_weight_fake_quant,
    quantization.default_fused_per_channel_wt_fake_quant,
    lambda: nn.BatchNorm1d(4),
    lambda: nn.LazyLinear(4),
    lambda: nn.TransformerEncoderLayer(4, 2, 8),
    lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
]


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_any_module_behaves_as_the_original(module_worker, layers, chance):
    def make(uses):
        module = nn.Sequential(*(layer() for layer in layers))
        for _ in range(uses):
            module(torch.rand(3, 4))
        return module

    original = make(chance.randint(1, 2))
    for submodule in original.modules():
        submodule.train(chance.random() < 0.5)
    for parameter in original.parameters():
        parameter.requires_grad_(chance.random() < 0.7)
    with bridge.connect(module_worker.endpoint) as client:
        target = make(chance.randint(0, 3))
        assert_behaves_alike(client, original, target, lambda m: m(torch.rand(3, 4)))


def test_the_readers_own_choice_of_mode_and_of_learning_stays(attached):
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.Dropout())

    server = reloaded(attached, make().eval(), on_meta(make))
    for _ in range(2):
        assert not reloaded(attached, make(), server)[1].training
    learner = reloaded(attached, make().eval(), make())
    assert not learner[1].training
    learner.train()[0].bias.requires_grad_(False)
    for _ in range(2):
        reloaded(attached, make().eval(), learner)
        assert learner[1].training and not learner[0].bias.requires_grad
    follower = reloaded(attached, make(), make())
    reloaded(attached, make().eval().requires_grad_(False), follower)
    assert not follower[1].training and not follower[0].bias.requires_grad


@dataclasses.dataclass
class Statistics:
    mean: float


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.config, self.statistics, self.activation = Plain(scale=1), None, torch.relu
        self.lock, self.log, self.descriptor = threading.Lock(), logging.getLogger("a"), None
        self.groups, self.pattern, self.log_to = {"all": [self.weight]}, re.compile("a"), []
        self.bias.skips_decay = True
        self.bias.register_hook(torch.zeros_like)

    @functools.cached_property
    def norm(self):
        return self.weight.norm().item()

    def __getstate__(self):
        return super().__getstate__() | {"descriptor": None}


def test_state_that_is_no_tensor_is_carried(any_client):
    original, target = Stateful(), Stateful()
    original.config.scale, original.statistics, original.descriptor = 3, Statistics(0.5), 7
    original.weight.rate, original.options = {"lr": 0.1}, original.config
    own = copy.copy(vars(target))
    target.stale = target.weight * target.norm
    reloaded(any_client, original, target)
    assert (target.config.scale, target.statistics) == (3, Statistics(0.5))
    assert target.options is target.config and own["config"].scale == 1
    assert all(getattr(target, name) is own[name] for name in ("lock", "log_to", "descriptor"))
    assert target.groups["all"][0] is target.weight
    assert (target.weight.rate, target.bias.skips_decay) == ({"lr": 0.1}, True)
    assert target.norm == original.norm and not hasattr(target, "stale")
    target(torch.ones(2)).sum().backward()
    assert not target.bias.grad.any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m[0], "activation", torch.tanh), "'0.activation' is not as"),
        (lambda m: setattr(m[0], "pattern", re.compile("b")), "'0.pattern' is not as"),
        (lambda m: setattr(m[0], "statistics", Plain(mean=1)), "'0.statistics' is not as"),
        (lambda m: m[0].log_to.append([1, m[0].log_to]), "'0.log_to' is not as"),
        (lambda m: m[0].register_forward_hook(lambda *io: -io[2]), "set of hooks"),
        (lambda m: m.__setitem__(1, nn.GELU()), "'1' is a ReLU, and the original's was a GELU"),
        (lambda m: m.append(nn.Dropout()), "lacks these submodules.*'2'"),
        (lambda m: m.pop(1), "original lacked.*'1'"),
    ],
)
def test_what_cannot_be_carried_is_refused_and_changes_nothing(attached, change, cause):
    original, target = (nn.Sequential(Stateful(), nn.ReLU()) for _ in range(2))
    change(original.eval())
    weight = target[0].weight
    with pytest.raises(bridge.BadRequest, match=cause):
        reloaded(attached, original, target)
    assert target[0].weight is weight and target.training


def test_what_load_module_would_lose_is_refused_and_can_be_pickled(attached, worker, stack):
    with_optimizer, x = nn.Linear(2, 2), torch.ones(1, 2)
    with_optimizer.optimizer = torch.optim.SGD(with_optimizer.parameters(), 1)
    quantized = quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    pickling = stack.enter_context(bridge.connect(worker.endpoint, pickle=True))
    for module, cause in ((with_optimizer, "could not replace it"), (quantized, "neither")):
        with pytest.raises(bridge.UnsupportedType, match=f"{cause}.*pickle=True"):
            put_module(attached, module)
        assert torch.equal(pickling.get(pickling.put(module))(x), module(x))


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.norms, self.sums, self.doubled = {}, {}, None

    def forward(self):
        if self.doubled is None:
            self.doubled = 2 * self.weight.detach()
        norm = self.norms.setdefault("weight", self.weight.norm().item())
        return self.doubled * norm + self.sums.setdefault("bias", self.bias.sum().item())

    def __getstate__(self):
        state = super().__getstate__() | {"norms": {}}
        del state["sums"], state["doubled"]
        return state

    def __setstate__(self, state):
        super().__setstate__({"sums": {}, "doubled": None} | state)


@pytest.mark.parametrize("has_run", [False, True])
def test_no_cache_of_the_old_version_outlasts_a_swap(attached, has_run):
    original, live = Remembering(), Remembering()
    live()
    if has_run:
        original()
    assert torch.equal(reloaded(attached, original, live)(), original())


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda own: own.gauss()),
        (np.random.default_rng, lambda own: own.normal()),
        (np.random.RandomState, lambda own: own.normal()),
        (torch.Generator, lambda own: torch.rand((), generator=own)),
    ],
)
def test_a_generator_of_random_numbers_goes_on_from_where_it_was(attached, make, draw):
    original, target = nn.Identity(), nn.Identity()
    original.generator, target.generator = make(), make()
    draw(original.generator)
    assert draw(reloaded(attached, original, target).generator) == draw(original.generator)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(100_000))
        self.register_buffer("cache", torch.ones(100_000))
        self.register_buffer("output", torch.ones(1000))

    @torch.no_grad()
    def forward(self):
        self.cache.resize_(200_000).fill_(2)
        return torch.add(self.cache, 1, out=self.output).sum()


def test_buffers_can_grow_and_the_others_are_shared(worker, stack):
    client = stack.enter_context(bridge.connect(worker.endpoint, pickle=True))
    for loaded in (
        reloaded(client, Caching(), on_meta(Caching)),
        client.get(client.put(Caching())),
    ):
        assert loaded() == 600_000 and in_arena(loaded.table.data_ptr())


def test_a_mutable_modules_buffers_and_a_view_of_a_weight_stay_shared(attached):
    ref = put_module(attached, nn.BatchNorm1d(2), mutable=True)
    load_module(attached, nn.BatchNorm1d(2), ref)(torch.ones(3, 2))
    assert load_module(attached, nn.BatchNorm1d(2), ref).num_batches_tracked == 1
    original = nn.Linear(2, 2)
    original.row = original.weight.detach()[0]
    loaded = reloaded(attached, original, nn.Linear(2, 2))
    loaded.weight.data.zero_()
    assert not loaded.row.any()


def test_a_stored_module_is_a_state_dict_to_other_readers(attached):
    ref = put_module(attached, original := nn.BatchNorm1d(2).eval())
    nn.BatchNorm1d(2).load_state_dict(state := attached.get(ref))
    assert list(state) == list(original.state_dict())
    assert not load_module(attached, nn.BatchNorm1d(2), attached.put(state)).training


def test_a_stored_fingerprint_keeps_its_meaning():
    value = [functools.partial(max, 1.5), {"a": {2, 3}}, re.compile("a"), threading.Lock()]
    assert fingerprints.of(value, {}).digest.hex() == "ad68eceb0c89553d05375017b0bcd77b"


TOKENS = torch.arange(100, 112)[None]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wrapped", "adapted", "merged"])
def test_a_real_model_in_a_wrapper_or_under_an_adapter(attached_to_large, form):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

    def make(encoder):
        if form == "wrapped":
            return nn.ModuleDict({"encoder": encoder, "head": nn.Linear(384, 2)})
        config = peft.LoraConfig(
            target_modules=["query"], lora_dropout=0.5, init_lora_weights=False
        )
        return nn.ModuleDict(
            {"encoder": peft.get_peft_model(encoder, config), "head": nn.Linear(384, 2)}
        )

    def run(module):
        return module["head"](
            module["encoder"](TOKENS, output_hidden_states=True).hidden_states[-2]
        )

    original = make(pretrained(MINI, transformers.AutoModel.from_pretrained))
    if form == "merged":
        original["encoder"].merge_adapter()
    run(original)
    config = transformers.AutoConfig.from_pretrained(MINI)
    target = on_meta(lambda: make(transformers.AutoModel.from_config(config)))
    assert_behaves_alike(attached_to_large, original, target, run, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_sentence_transformer_that_has_been_used(attached_to_large):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    original, texts = pretrained(MINI, load), ["rain in Oslo", "sun"]
    original.max_seq_length = 4
    expected = original.encode(texts)
    found = reloaded(attached_to_large, original, load(MINI)).encode(texts)
    np.testing.assert_allclose(found, expected, atol=1e-5)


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
    model = pretrained(name, functools.partial(auto.from_pretrained, dtype=torch.float32))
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
