"""`put` with `share` and `mutable`."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import bridge
from bridge.wire.limits import MAX_BUFFERS
from tests.support.common import MiB
from tests.support.observe import address, churn, is_empty
from tests.support.processes import crash
from tests.support.values import assert_exact


def _model():
    layers = {f"w{n}": np.full(MiB, n, "u1") for n in range(8)}
    return layers | {f"b{n}": np.full(n + 1, n, ("u1", "f8")[n % 2]) for n in range(8)}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_replacing_one_layer_costs_that_layer(attached, connect, worker, framework):
    attached.put(expected := _model(), name="model")
    for step in range(3):
        before = attached.stats().used_bytes
        model = attached.get("model", framework=framework)
        changed = {f"w{step}": np.full(MiB, 99, "u1"), f"b{2 * step + 1}": np.ones(3)}
        attached.put(model | changed, name="model", share=True)
        assert attached.stats().used_bytes - before < 1.1 * MiB
        expected |= changed
        del model
        assert attached.stats().used_bytes < 8.3 * MiB
    crash(worker)
    churn(attached)
    got = connect(worker).get("model", framework="numpy", take=True)
    assert_exact(got, expected)
    assert all(x.flags.aligned for x in got.values())
    del got
    assert is_empty(attached)


def test_a_leaf_that_its_reader_has_written_to_is_copied(attached):
    model = attached.get(first := attached.put(_model()), framework="torch")
    model["w1"][-1] = 77
    before = attached.stats().used_bytes
    second = attached.put(model, share=True)
    assert MiB <= attached.stats().used_bytes - before < 1.1 * MiB
    model["w2"][0] = 77
    assert [attached.get(ref)["w1"][-1] for ref in (first, second)] == [1, 77]
    assert attached.get(second)["w2"][0] == 2
    assert [attached.put(model[key], share=True).route for key in ("w2", "w3")] == [
        "staged",
        "shared",
    ]


def test_a_tree_that_is_all_in_the_arena_is_no_copy(attached, worker, stack):
    strict = stack.enter_context(bridge.connect(worker.endpoint, strict=True))
    (array := strict.empty(1000))[:] = 1
    table = strict.get(attached.put([pa.table({"a": [1, 2]})]))[0]
    ref = strict.put({"x": array, "tail": array[500:], "table": table, "step": 1}, share=True)
    got = strict.get(ref)
    assert (ref.route, ref.copy, array.flags.writeable) == ("shared", False, False)
    assert address(got["tail"]) - address(got["x"]) == 4000 and got["table"].equals(table)
    with pytest.raises(bridge.ZeroCopyUnavailable):
        strict.put([array, np.ones(1)], share=True)


def test_without_share_a_tree_is_a_snapshot(attached):
    (array := attached.empty(9))[:] = 1
    ref = attached.put([array])
    array[:] = 2
    assert attached.get(ref)[0].sum() == 9


def test_more_leaves_to_share_than_a_handle_has_buffers(attached):
    leaves = attached.get(attached.put([np.full(n + 1, n) for n in range(2 * MAX_BUFFERS + 99)]))
    tree = [*leaves[::2], np.ones(MiB)]
    assert_exact(attached.get(attached.put(tree, share=True)), tree)


def test_a_client_without_shared_memory_copies(client, attached):
    tree = attached.get(attached.put(_model()))
    assert_exact(attached.get(client.put(tree, share=True)), tree)


def test_every_reader_of_a_mutable_tree_has_the_same_leaves(attached, worker, peer):
    source = {"obs": np.zeros((MiB, 2)), "done": torch.zeros(3), "log": pa.table({"a": [1]})}
    ref = attached.put(source, mutable=True)
    mine = attached.get(ref)
    peer(worker)(f"tree = client.get({ref.ref!r}); tree['obs'][-1] = 5; tree['done'][0] = 1")
    assert (mine["obs"].sum(), mine["done"].sum(), source["obs"].sum()) == (10, 1, 0)
    alone = attached.put(torch.zeros(2), mutable=True)
    attached.get(alone).add_(1)
    assert attached.get(alone).sum() == 2


def test_a_mutable_tree_shares_only_what_nobody_was_promised(attached):
    own, fixed = attached.empty(9), attached.get(first := attached.put(np.zeros(9)))
    for leaf in attached.get(attached.put([own, fixed], mutable=True, share=True)):
        leaf[:] = 1
    assert (own.sum(), own.flags.writeable, attached.get(first).sum()) == (9, True, 0)


def test_what_cannot_be_mutable_is_refused(attached, worker, stack):
    with pytest.raises(bridge.BadRequest, match=r"^mutable: "):
        attached.put(pa.table({"a": [1]}), mutable=True)
    plain = stack.enter_context(bridge.connect(worker.endpoint, enabled=False))
    with pytest.raises(bridge.ZeroCopyUnavailable, match="mutable=True needs sharing"):
        plain.put([np.ones(1)], mutable=True)
