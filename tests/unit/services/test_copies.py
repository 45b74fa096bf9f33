"""What opening a value copies into its reader is never silent."""

import json
import re
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

import bridge
from bridge.telemetry.events import FALLBACK
from tests.support.common import MiB, eventually
from tests.support.processes import cli

ROWS = 100_000


def lookup():
    return {f"key{n}": n for n in range(ROWS)}


def forest():
    rng = np.random.default_rng(0)
    return ExtraTreesRegressor(4, max_features=1).fit(rng.random((10_000, 2)), rng.random(10_000))


class CopiesItsArray:
    def __init__(self):
        self.weights = np.ones(MiB)

    def __setstate__(self, state):
        self.weights = state["weights"].copy()


class CopiesToTorch(CopiesItsArray):
    def __setstate__(self, state):
        self.weights = torch.tensor(state["weights"])


class Registered(CopiesItsArray):
    pass


def copy_into_registered(weights):
    made = Registered.__new__(Registered)
    made.weights = torch.tensor(weights)
    return made


bridge.register(Registered, lambda x: x.weights, copy_into_registered)


@dataclass(slots=True)
class Service:
    vectors: np.ndarray
    titles: list


class Pickled:
    def __init__(self, **parts):
        vars(self).update(parts)


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {f"w{n}": n for n in range(30_000)}
    return tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))


def noise(rows):
    rng = np.random.default_rng(0)
    return rng.random((rows, 4)), rng.random(rows)


def xgboost_model():
    xgboost = pytest.importorskip("xgboost")
    options = {"max_depth": 0, "lambda": 0, "tree_method": "hist", "nthread": 1}
    return xgboost.train(options, xgboost.DMatrix(*noise(20_000)), 4)


def lightgbm_model():
    lightgbm = pytest.importorskip("lightgbm")
    options = {"num_leaves": 4000, "min_data_in_leaf": 1, "verbose": -1, "num_threads": 1}
    return lightgbm.train(options, lightgbm.Dataset(*noise(8000)), 14)


def hnswlib_index():
    index = pytest.importorskip("hnswlib").Index("l2", 2048)
    index.init_index(600, ef_construction=10)
    index.add_items(np.random.default_rng(0).random((600, 2048)))
    return index


def texts():
    return np.array([f"title {n}" for n in range(ROWS)], object)


# How to make the value, what its part is called, and a word of the remedy
COPIED = {
    "dict": (lookup, "value (dict)", "RecordMap"),
    "nested": (lambda: {"a": np.ones(MiB), "ids": [lookup()]}, "value['ids'][0]", "RecordMap"),
    "list": (lambda: Service(np.ones(9), list(texts())), "value.titles (list)", "Records"),
    "set": (lambda: set(texts()), "value (set)", "RecordMap"),
    "bytes": (lambda: {"file": bytes(5 * MiB)}, "value['file'] (bytes)", "load_file"),
    "one large item": (lambda: [*range(5000), bytes(5 * MiB)], "value (list)", "Records"),
    "text": (lambda: "x" * 5 * MiB, "value (str)", "memoryview"),
    "pickled dict": (lambda: Pickled(ids=lookup()), "value.ids (dict)", "RecordMap"),
    "forest": (lambda: {"m": forest()}, "value['m'].estimators_[0].tree_", "one process"),
    "setstate": (CopiesItsArray, "value.weights (numpy.ndarray)", "keep the arrays"),
    "hidden copy": (CopiesToTorch, "tests.CopiesToTorch", "keep the arrays"),
    "registered": (Registered, "tests.Registered", "keep the arrays"),
    "tokenizer": (tokenizer, "tokenizers.Tokenizer", "tokenizers cannot"),
    "xgboost": (xgboost_model, "xgboost.Booster", "XGBoost cannot"),
    "lightgbm": (lightgbm_model, "lightgbm.Booster", "LightGBM cannot"),
    "hnswlib": (hnswlib_index, "hnswlib.Index", "hnswlib cannot"),
    "objects": (texts, "value (numpy.ndarray)", "plain dtype"),
    "frame": (lambda: pd.DataFrame({"t": texts()}, dtype=object), "pandas.DataFrame", "dtype"),
    "lil": (lambda: scipy.sparse.eye_array(50_000, format="lil"), "scipy.lil_array", "CSR"),
}

SHARED = {
    "arrays": lambda: {"a": np.ones(MiB), "b": torch.ones(2 * MiB), "names": ["x"] * 1000},
    "module": lambda: torch.nn.Linear(2048, 1024),
    "pickled": lambda: Pickled(a=np.ones(MiB), view=np.ones((2048, 1024)).T),
    "masked": lambda: np.ma.masked_less(np.arange(MiB), 5),
    "csr": lambda: scipy.sparse.eye_array(MiB, format="csr"),
    "sparse tensor": lambda: torch.ones(MiB).to_sparse(),
    "frame": lambda: pd.DataFrame({"a": np.ones(MiB), "b": np.ones(MiB, bool)}),
    "pickled frame": lambda: Pickled(frame=pd.DataFrame({"a": np.ones(MiB)})),
    "table": lambda: pa.table({"a": np.ones(MiB)}),
    "tensor": lambda: torch.ones(2 * MiB),
    "record map": lambda: Pickled(ids=bridge.RecordMap((n, bytes(1000)) for n in range(6000))),
}


@pytest.mark.parametrize("kind", COPIED)
def test_a_large_copy_is_a_fallback_that_names_the_part_and_the_remedy(own, strict, kind):
    make, part, remedy = COPIED[kind]
    ref = own.put(make())
    with pytest.warns(bridge.FallbackWarning) as told:
        own.get(ref)
        own.get(ref)
    (warning,) = told
    assert part in str(warning.message) and remedy in str(warning.message)
    assert warning.filename == __file__
    with pytest.raises(bridge.ZeroCopyUnavailable):
        strict.get(ref, take=True)
    footprint = strict.footprint(ref)  # so the handle is still open
    assert footprint.copied_bytes > 4 * MiB and part in str(footprint)
    assert part in footprint.parts[0].name and remedy in footprint.parts[0].remedy


@pytest.mark.parametrize("kind", SHARED)
def test_what_is_used_in_place_is_no_fallback(own, strict, kind):
    ref = own.put(SHARED[kind]())
    strict.get(ref)
    footprint = own.footprint(ref)
    assert footprint.shared_bytes > 0.99 * ref.bytes > 5 * MiB
    assert footprint.copied_bytes < MiB and not footprint.parts


def test_histogram_boosting_shares_its_trees(own):
    model = HistGradientBoostingRegressor(max_iter=10, max_leaf_nodes=200, early_stopping=False)
    footprint = own.footprint(own.put(model.fit(*noise(10_000))))
    assert footprint.shared_bytes > 2 * footprint.copied_bytes


def test_the_estimate_is_near_what_a_reader_gains(own, module_worker, peer):
    ref = own.put({f"key{n}": {"title": f"Title {n}", "price": n / 2} for n in range(ROWS)})
    reader = peer(module_worker)
    gained = reader(f"""
        import warnings
        from tests.support.observe import private_bytes
        warnings.simplefilter("ignore")
        client.get(client.put([1]))
        before = private_bytes()
        value = client.get({ref.ref!r})
        private_bytes() - before
    """)
    assert 0.75 < own.footprint(ref).copied_bytes / gained < 1.25


def test_each_part_is_named_and_each_value_gets_its_warning(own):
    with pytest.warns(bridge.FallbackWarning) as told:
        own.get(own.put({"vectors": np.ones(MiB), "ids": lookup(), "forest": forest()}))
        own.get(own.put({"other": lookup()}))
    first, second = (str(warning.message) for warning in told)
    assert "value['ids'] (dict)" in first and "scikit-learn" in first and "vectors" not in first
    assert "value['other']" in second


def test_every_way_of_opening_tells(own, module_worker, stack):
    @bridge.memoize(client=own)
    def load():
        return {"memoized": lookup()}

    channel = own.channel("large")
    channel.send({"received": lookup()})
    (cache := own.cache("large"))[1] = {"cached": lookup()}
    ways = {
        "memoized": load,
        "received": channel.receive,
        "cached": lambda: cache[1],
        "built": lambda: own.get_or_put("built", lambda: {"built": lookup()}),
    }
    for key, way in ways.items():
        with pytest.warns(bridge.FallbackWarning, match=key):
            assert len(way()[key]) == ROWS
    forbidding = stack.enter_context(bridge.connect(module_worker.endpoint, allow_fallback=False))
    with pytest.raises(bridge.ZeroCopyUnavailable, match=r"RecordMap.*allow_fallback") as raised:
        forbidding.get("built")
    assert raised.value.reason == "rebuilt"


def test_a_refused_item_stays_in_its_channel(own, strict):
    refusing = strict.channel("refused")
    (channel := own.channel("refused")).send(lookup())
    with pytest.raises(bridge.ZeroCopyUnavailable):
        refusing.receive(timeout_s=5)
    with pytest.warns(bridge.FallbackWarning):
        assert len(channel.receive(timeout_s=5)) == ROWS


@pytest.mark.parametrize("framework", ["pandas", "polars"])
def test_converting_a_table_tells(own, framework):
    ref = own.put(pa.table({"a": np.ones(MiB), "text": pa.repeat("x", MiB)}))
    with pytest.warns(bridge.FallbackWarning, match="ask for 'pyarrow'"):
        own.get(ref, framework=framework)


def test_an_unattached_client_shares_nothing(own, module_worker):
    ref = own.put({"a": np.ones(MiB)})
    with (
        warnings.catch_warnings(action="ignore"),
        bridge.connect(module_worker.endpoint, enabled=False) as unattached,
    ):
        footprint = unattached.footprint(ref)
    assert footprint.shared_bytes == 0 and footprint.copied_bytes >= 8 * MiB


def test_a_forest_is_weighed_as_its_trees_are(own):
    ref = own.put(forest())
    (trees,) = own.footprint(ref).parts
    assert "sklearn.Tree" in trees.name
    assert trees.size_bytes == pytest.approx(ref.bytes, rel=0.01)


def test_the_event_the_listing_and_the_monitor(worker, attached, stack, peer):
    def run(*arguments):
        return cli(*arguments, "--endpoint", worker.endpoint).stdout

    def listed():
        return {entry["name"]: entry for entry in json.loads(run("ls", "--json"))}

    client = stack.enter_context(bridge.connect(worker.endpoint, pickle=True))
    client.put(forest(), name="forest")
    client.put(CopiesToTorch(), name="hidden")
    client.put({"\x1b[2J": lookup()}, name="ids")
    client.put(np.ones(4 * MiB), name="vectors")
    before = listed()
    types = [before[name]["python_type"] for name in ("forest", "ids", "vectors")]
    assert types == ["sklearn.ExtraTreesRegressor", "dict", "numpy.ndarray"]
    assert before["forest"]["shared_bytes"] < before["forest"]["bytes"] / 20
    assert before["ids"]["shared_bytes"] < 100 and before["vectors"]["shared_bytes"] == 32 * MiB

    handled = []
    bridge.telemetry.attach(FALLBACK, handled.append)
    stack.callback(bridge.telemetry.detach, FALLBACK, handled.append)
    with bridge.subscribe(worker.endpoint) as events, pytest.warns(bridge.FallbackWarning):
        client.get("ids")
        client.get("hidden")
        published = next(event for event in events if event.name == FALLBACK)
    for event in (published, handled[0]):
        about = event.metadata
        assert (about["reason"], about["name"]) == ("rebuilt", "ids")
        assert about["part"] == r"value['\x1b[2J'] (dict)" and "RecordMap" in about["remedy"]
        assert event.measurements["bytes"] == client.footprint("ids").copied_bytes
    row = next(line for line in run("ls", "--wide").splitlines() if line.startswith("hidden"))
    assert "tests.CopiesToTorch" in row and re.search(" [01]% ", row)

    held = [client.get("vectors"), attached.get("vectors")]  # one process counts once
    readers = [peer(worker), peer(worker)]
    for reader in readers:
        reader("vectors = client.get('vectors')")
    readers[0]("own = bytes(range(256)) * (1 << 20)")
    eventually(lambda: "Saving    64 MiB" in run("top", "--once"))
    snapshot = json.loads(run("top", "--json", "--once"))
    private = {row["pid"]: row["private_bytes"] for row in snapshot["processes"]}
    assert 250 * MiB < private[readers[0].pid] - private[readers[1].pid] < 262 * MiB
    assert snapshot["bridge"]["fallbacks"] == {"rebuilt": 2} and len(held) == 2
