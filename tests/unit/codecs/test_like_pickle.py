"""Whatever pickle would keep, `put` keeps or refuses, and it never changes what it reads."""

import copy
import copyreg
import dataclasses
import gc
import pickle
import uuid
import weakref
from collections import ChainMap, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bridge
from bridge.client.lowlevel import LowLevel
from bridge.codecs import registry
from bridge.frameworks.known import PLAIN
from tests.support import values as v
from tests.support.models import MINI, pretrained
from tests.support.observe import is_empty
from tests.support.values import assert_exact, through
from tests.unit.codecs.test_trees import put_bytes
from tests.unit.codecs.test_values import _annotated

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")


@pytest.fixture
def pickling(stack, module_worker):
    return stack.enter_context(bridge.connect(module_worker.endpoint, pickle=True))


def by_pickle(value):
    return pickle.loads(pickle.dumps(value))


class Config(dict):
    """Its items are its attributes too."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        vars(self)[key] = value


class Recent(Mapping):
    """Reading it changes it."""

    def __init__(self, **entries):
        self.entries, self.seen = OrderedDict(entries), SimpleNamespace(keys=[])

    def __getitem__(self, key):
        self.seen.keys.append(key)
        self.entries.move_to_end(key, last=False)
        return self.entries[key]

    def __iter__(self):
        return iter(list(self.entries))

    def __len__(self):
        return len(self.entries)


@dataclasses.dataclass
class Forgetful:
    item: object
    descriptor: int = 7

    def __getstate__(self):
        return {"item": self.item, "descriptor": None}


def config_of(items):
    config = Config()
    for number, item in enumerate(items):
        config[f"k{number}"] = item
    return config


def tensor_with(items):
    tensor = torch.ones(2)
    tensor.items = items
    return tensor


MAKERS = [
    list,
    tuple,
    deque,
    config_of,
    tensor_with,
    lambda items: dict(enumerate(items)),
    lambda items: OrderedDict(enumerate(items)),
    lambda items: defaultdict(list, enumerate(items)),
    lambda items: SimpleNamespace(items=items),
    lambda items: v.Box(items[0]),
    lambda items: v.Pair(items[0], items[-1]),
    lambda items: v.Tagged(items[1:], items[0]),
    lambda items: v.Batch(enumerate(items)),
    lambda items: Recent(first=items[0], last=items[-1]),
    lambda _: np.ones(2),
    lambda _: torch.nn.Parameter(torch.ones(2)),
    lambda _: {1},
    lambda _: bytearray(b"a"),
    lambda _: "long" * 300,
]
ONLY_PICKLED = [lambda items: v.Plain(items=items), lambda items: Forgetful(items[0])]


@st.composite
def graphs(draw, makers):
    """Each object is made of earlier ones, so many are in several places."""
    made = [1.5]
    for make in draw(st.lists(st.sampled_from(makers), min_size=1, max_size=7)):
        places = draw(st.lists(st.integers(0, len(made) - 1), min_size=1, max_size=3))
        made.append(make([made[place] for place in places]))
    return [made[n] for n in draw(st.lists(st.integers(0, len(made) - 1), min_size=2, max_size=4))]


def shape_of(x, numbers):
    """Its types and contents, and which of its mutable objects are one."""
    if isinstance(x, float | int | str | None):
        return x
    if not isinstance(x, tuple):
        if id(x) in numbers:
            return "same", numbers[id(x)][0]
        numbers[id(x)] = len(numbers), x
    if isinstance(x, np.ndarray | torch.Tensor):
        contents = x.tolist()
    elif isinstance(x, dict):
        contents = [part for entry in x.items() for part in entry]
    else:
        contents = list(x) if isinstance(x, list | tuple | deque | set | bytearray) else []
    attributes = [part for entry in sorted(getattr(x, "__dict__", {}).items()) for part in entry]
    return type(x), [shape_of(part, numbers) for part in (*contents, *attributes)]


FOR_FIXTURES = {"max_examples": 200, "suppress_health_check": list(HealthCheck)}


@settings(**FOR_FIXTURES)
@given(graphs(MAKERS))
def test_a_graph_of_objects_keeps_its_shape(any_client, value):
    before = shape_of(value, {})
    got = through(any_client, value)
    assert shape_of(got, {}) == shape_of(by_pickle(value), {})
    assert shape_of(value, {}) == before


@settings(**FOR_FIXTURES)
@given(graphs(MAKERS + 3 * ONLY_PICKLED))
def test_and_so_does_one_that_is_pickled(pickling, value):
    assert shape_of(through(pickling, value), {}) == shape_of(by_pickle(value), {})


def test_an_object_that_only_a_tuple_holds_stays_one(any_client):
    pair = ([], v.Pair([], 1))
    first, second = through(any_client, [pair, pair])
    assert first[0] is second[0] and first[1].a is second[1].a


@pytest.mark.parametrize(
    "wrap",
    [lambda x: [x, x], lambda x: config_of([x]), lambda x: v.Batch(x=x), lambda x: Recent(x=x)],
)
def test_an_object_is_stored_once(any_client, wrap):
    for large in ([0.5] * 10_000, bytes(90_000), v.Batch.fromkeys(map(str, range(15_000)))):
        assert any_client.put(wrap(large)).bytes < 100_000


def test_repeats_do_not_multiply(any_client):
    value = []
    for _ in range(60):
        value = [value, value]
    assert any_client.put(value).bytes < 2000


def test_a_reader_that_knows_no_annotations_finds_each_repeat(attached):
    Wrapped = type("Wrapped", (), {})
    bridge.register(Wrapped, lambda _: (1, 2), lambda _: Wrapped())
    (value, plain), wrapped = v.with_repeats(), Wrapped()
    ref = attached.put([value, wrapped, wrapped])
    got = LowLevel(attached).load(ref, lambda data: registry.decode(data, PLAIN))
    got[0]["b"] = got[0]["c"][1] = dict(got[0]["b"])
    assert_exact(got, [plain, (1, 2), (1, 2)])


def test_made_up_repeats_are_refused(attached):
    doubling = [["tuple", [["same", None, 3 * n]] * 2] for n in range(60)]
    for root in (["same", None, 0], ["list", [["tuple", []], *doubling]]):
        data = bytearray(_annotated(root)[:-8])
        data[0] += 1  # one more key
        data += b"\xabhas_repeats\xc3"
        with pytest.raises(bridge.BadRequest, match="a node repeats"):
            attached.get(put_bytes(attached, bytes(data) + len(data).to_bytes(8, "little")))


HOOKS = {
    "__getstate__": lambda self: {"note": "new"},
    "__setstate__": lambda self, state: vars(self).update(note="set"),
    "__reduce__": lambda self: (str, ("reduced",)),
    "__reduce_ex__": lambda self, protocol: (str, ("reduced",)),
    "__getnewargs__": lambda self: (),
    "__getnewargs_ex__": lambda self: ((), {}),
    "copyreg": None,
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("base", "arguments"), [(v.Box, [1]), (dict, []), (list, []), (v.Batch, []), (str, [])]
)
def test_a_classs_own_say_comes_first(attached, pickling, monkeypatch, hook, base, arguments):
    parent = type("Parent", (base,), {hook: HOOKS[hook]} if HOOKS[hook] else {})
    kind = type("Own", (parent,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Own", kind)
    if hook == "copyreg":
        monkeypatch.setitem(copyreg.dispatch_table, kind, lambda _: (str, ("registered",)))
    (value := kind(*arguments)).note = "raw"
    with pytest.raises(bridge.UnsupportedType, match=rf"value\[0\]: Own has .*{hook}.*pickle=True"):
        attached.put([value])
    assert is_empty(attached)
    got, expected = through(pickling, value), by_pickle(value)
    assert (type(got), getattr(got, "note", got)) == (
        type(expected),
        getattr(expected, "note", expected),
    )


class Growing(dict):
    __slots__ = ("unset",)

    def __getattr__(self, name):
        return self.setdefault(name, {})


def test_put_changes_nothing(any_client):
    chain, growing, recent = ChainMap(defaultdict(list), {"a": 1}), Growing(), Recent(a=1, b=2)
    any_client.put([chain, growing, recent])
    assert (chain.maps[0], growing) == ({}, {})
    assert (recent.seen.keys, list(recent.entries)) == ([], ["a", "b"])


def test_a_reader_that_lacks_a_mappings_class_gets_its_items(attached, worker, peer):
    ref = attached.put([Recent(a=[1], b=2), ChainMap({1: 2}, {3: 4})])
    assert peer(worker)(f"dict(client.get({ref.ref!r})[0])") == {"a": [1], "b": 2}


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: v.Plain(x=x)])
@pytest.mark.parametrize("size", [2, 2000])
def test_a_tensor_can_still_be_resized_once_it_has_been_put(pickling, wrap, size):
    pickling.put(wrap(tensor := torch.ones(size)))
    pickling.get_or_put("sum", lambda: float(tensor.sum()))
    assert tensor.resize_(5000).shape == (5000,)


HOLDERS = {
    "tensor": lambda: torch.ones(2, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2), False),
    "sparse tensor": lambda: torch.eye(2).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "csr": lambda: scipy.sparse.csr_matrix(np.eye(2)),
    "lil": lambda: scipy.sparse.lil_array(np.eye(2)),
    "tensordict": lambda: pytest.importorskip("tensordict").TensorDict({"a": torch.ones(2)}, [2]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_attributes_come_with_an_array(any_client, name):
    value = HOLDERS[name]()
    value.unit, value.scale = "m", torch.ones(1)
    got = through(any_client, value)
    assert (got.unit, got.scale.tolist(), type(got), repr(got)) == (
        "m",
        [1],
        type(value),
        repr(value),
    )
    value.unit = v.Plain()
    with pytest.raises(bridge.UnsupportedType, match="pickle=True"):
        any_client.put(value)


def test_a_named_framework_gives_a_plain_tensor(any_client):
    assert through(any_client, tensor_with([1]), framework="numpy").tolist() == [1, 1]
    assert not vars(through(any_client, tensor_with([1]), framework="torch"))


def test_what_else_libraries_keep_beside_their_data(any_client):
    weak, strong = through(any_client, [jnp.asarray(2.0), jnp.asarray(2.0, "float32")])
    half = jnp.ones(1, "float16")
    assert ((weak * half).dtype, (strong * half).dtype) == ("float16", "float32")
    assert through(any_client, jnp.full(3, 1)).weak_type

    frame = pl.DataFrame({"a": [2, None, 1], "b": [1, 3, 2]}).sort("a", descending=True)
    for value in (frame, frame["a"]):
        got = through(any_client, value)
        assert got.equals(value) and got.flags == value.flags

    identifier = uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe)
    assert through(any_client, identifier).is_safe is uuid.SafeUUID.safe


def test_what_a_library_keeps_and_a_tree_cannot_is_pickled(attached, pickling, monkeypatch):
    monkeypatch.setattr(pd.DataFrame, "_metadata", ["source"])
    (frame := pd.DataFrame({"a": [1]})).source = "gauge"
    masked = np.ma.array(np.matrix([[1, 2]]), mask=[[0, 1]])
    for value in (frame, masked):
        with pytest.raises(bridge.UnsupportedType, match="pickle=True"):
            attached.put(value)
    assert through(pickling, frame).source == "gauge"
    assert type(through(pickling, masked).data) is np.matrix


@pytest.mark.slow
def test_a_tokenizers_batch_and_a_models_output(any_client):
    transformers = pytest.importorskip("transformers")
    tokenizer = pretrained(MINI, transformers.AutoTokenizer.from_pretrained)
    batch = tokenizer(["unbelievable rain", "sun"], padding=True, return_tensors="pt")
    output = transformers.modeling_outputs.BaseModelOutput(torch.ones(2))
    features = transformers.BatchFeature({"pixels": np.ones(2)})
    got, got_output, got_features = through(any_client, [batch, output, features])
    assert_exact([got, got_output, got_features], [batch, output, features])
    assert (got.word_ids(0), got.tokens(1)) == (batch.word_ids(0), batch.tokens(1))
    assert got.token_to_chars(0, 1) == batch.token_to_chars(0, 1)
    assert got_output.last_hidden_state is got_output["last_hidden_state"] is got_output[0]


DERIVED = {
    "renamed": lambda raw: raw.rename(columns=str.upper),
    "shallow": lambda raw: raw.copy(deep=False),
    "sliced": lambda raw: raw.iloc[: len(raw) // 2],
    "column": lambda raw: raw["a"],
    "doubled": lambda raw: pd.concat([raw, raw], axis=1, ignore_index=True),
    "array": lambda raw: raw["a"].to_numpy(),
    "index": lambda raw: raw.set_index("a", drop=False),
}


@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize("dtype", ["float64", "Int64", "category", "M8[s]", "object", "string"])
@pytest.mark.parametrize(("length", "mutable"), [(4, False), (2000, False), (4, True)])
def test_frames_in_a_pickle_do_not_see_each_others_writes(pickling, derive, dtype, length, mutable):
    raw = pd.DataFrame({"a": pd.Series(np.arange(length) % 4).astype(dtype)})
    value = [raw, DERIVED[derive](raw), v.Plain()]

    def after_writes(frames):
        seen = []
        for written, row in zip(frames, (1, 2), strict=False):
            if not isinstance(written, np.ndarray):
                written.iloc[(0, 0) if written.ndim == 2 else 0] = raw["a"][row]
            seen.append([repr(pd.DataFrame(frame).head(2)) for frame in frames[:2]])
        return seen

    if mutable and isinstance(value[1], np.ndarray) and value[1].dtype == object:
        with pytest.raises(bridge.BadRequest, match="mutable"):
            pickling.put(value, mutable=True)
        return
    got = pickling.get(pickling.put(value, mutable=mutable), take=True)
    assert after_writes(got) == after_writes([copy.deepcopy(part) for part in value])


def test_pickling_a_frame_does_not_keep_it_alive(pickling, stack):
    gc.disable()
    stack.callback(gc.enable)
    values = np.ones(2000)
    is_alive = weakref.ref(values)
    pickling.put(v.Plain(column=pd.Series(values, copy=False)))
    del values
    assert is_alive() is None


def test_views_of_one_array_in_a_pickle_are_still_views(pickling):
    whole = np.zeros(1000)
    got = through(pickling, v.Plain(whole=whole, half=whole[500:], frame=pd.DataFrame(whole)))
    got.half[0] = 1
    assert (got.whole[500], got.frame[0][500]) == (1, 0)


SMALL = {
    "array": lambda: np.zeros(1, "int64"),
    "scalar": lambda: np.zeros(()),
    "with gaps": lambda: np.zeros(4)[::2],
    "matrix": lambda: np.matrix([0]),
    "masked": lambda: np.ma.array([0], mask=[False]),
    "with metadata": lambda: np.zeros(1, np.dtype("i1", metadata={"unit": "m"})),
    "tensor": lambda: torch.zeros(1),
    "parameter": lambda: torch.nn.Parameter(torch.zeros(1), False),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("holder", [SimpleNamespace, v.Plain])
def test_every_array_of_a_mutable_value_is_shared(pickling, holder, name):
    ref = pickling.put(holder(position=SMALL[name]()), mutable=True)
    pickling.get(ref).position[...] = 1
    assert pickling.get(ref).position.max() == 1


def test_so_are_a_mutable_modules_buffers(pickling):
    ref = pickling.put(torch.nn.BatchNorm1d(2), mutable=True)
    pickling.get(ref)(torch.ones(3, 2))
    assert pickling.get(ref).num_batches_tracked == 1


class OwnArray(np.ndarray):
    def __reduce__(self):
        return super().__reduce__()


@pytest.mark.parametrize(
    "array", [np.array([None]), np.zeros(2).view(OwnArray), scipy.sparse.lil_array((2, 2))]
)
def test_an_array_that_could_not_be_shared_is_refused(pickling, array):
    for value in ([array], v.Plain(array=array)):
        with pytest.raises(bridge.BadRequest, match=r"mutable: .* cannot be shared"):
            pickling.put(value, mutable=True)
