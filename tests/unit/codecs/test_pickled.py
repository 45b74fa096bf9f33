"""With the `pickle` setting, `put` takes whatever pickle does."""

import copyreg
import threading
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xarray
from sklearn.neighbors import KNeighborsClassifier

import bridge
from bridge.client.lowlevel import LowLevel
from bridge.wire.export_options import make_options
from bridge.wire.messages import Export, Import, Opened, Written
from tests.support import values as v
from tests.support.observe import address, in_arena, is_empty
from tests.support.values import through

POINTS = np.random.default_rng(0).random((5000, 3))


def test_a_fitted_model(pickling):
    model = KNeighborsClassifier().fit(POINTS, POINTS[:, 0] > 0.5)
    got = through(pickling, model)
    assert (got.predict(POINTS[:99]) == model.predict(POINTS[:99])).all()
    assert in_arena(address(got._fit_X)) and in_arena(address(np.asarray(got._tree.data)))


def test_a_dataset(pickling):
    times = pd.date_range("2024", periods=len(POINTS))
    sent = xarray.Dataset({"p": (("t", "x"), POINTS[:, ::2])}, {"t": times}, {"unit": "K"})
    got = through(pickling, sent)
    assert (
        got.identical(sent) and in_arena(address(got.p.values)) and in_arena(address(got.t.values))
    )


def test_a_module_with_tied_weights_and_its_optimizer(pickling):
    model = torch.nn.Sequential(torch.nn.Linear(99, 99), torch.nn.Linear(99, 99)).bfloat16()
    model[1].weight = model[0].weight
    ref = pickling.put({"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1.0)})
    got, x = pickling.get(ref), torch.ones(99, dtype=torch.bfloat16)
    weight = got["model"][0].weight
    assert weight is got["model"][1].weight is got["optimizer"].param_groups[0]["params"][0]
    assert in_arena(weight.data_ptr()) and ref.bytes < 1.3 * weight.nbytes
    got["model"](x).sum().backward()
    got["optimizer"].step()
    assert not torch.equal(got["model"](x), model(x))
    assert torch.equal(pickling.get(ref)["model"](x), model(x))


def test_a_reducer_that_is_registered_for_tensors_is_used(pickling, monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, torch.Tensor, lambda x: (list, (x.tolist(),)))
    value = types.SimpleNamespace(x=torch.arange(3), only_pickle_takes=slice)
    found = pickling.get(pickling.put(value)).x
    assert type(found) is list and found == [0, 1, 2]


def test_a_pydantic_model_and_a_tensordict_with_text(pickling):
    tensordict, pydantic = map(pytest.importorskip, ("tensordict", "pydantic"))
    model = pydantic.RootModel([1, 2])
    assert through(pickling, model) == model
    got = through(pickling, tensordict.TensorDict({"obs": torch.ones(999), "note": "text"}, []))
    assert got["note"] == "text" and in_arena(got["obs"].data_ptr())


def test_arrow_buffers_frames_cycles_and_records(pickling):
    frame = pd.DataFrame({"x": POINTS[:, 0], "odd": v.Plain(a=1)})
    got = through(pickling, frame)
    assert got.odd[0].a == 1 and in_arena(address(got.x.to_numpy()))
    sent = v.Plain(table=pa.table({"a": POINTS[:, 0]}), rows=bridge.Records(iter([v.Plain(a=2)])))
    sent.itself = sent
    got = through(pickling, sent)
    assert got.itself is got and in_arena(got.table[0].chunk(0).buffers()[1].address)
    assert type(got.rows) is bridge.Records and got.rows[0].a == 2


def test_what_needs_no_pickle_has_none(pickling, attached):
    assert attached.get(pickling.put([v.Key("a"), {1}])) == [v.Key("a"), {1}]


def test_what_cannot_be_pickled_or_could_not_be_unpickled_is_refused(pickling, worker, stack):
    with pytest.raises(bridge.UnsupportedType, match="cannot be pickled"):
        pickling.put([threading.Lock()])
    plain = stack.enter_context(bridge.connect(worker.endpoint, pickle=True, enabled=False))
    with pytest.raises(bridge.UnsupportedType, match="without shared memory"):
        plain.put(v.Plain())
    assert is_empty(pickling)


def test_the_reader_must_opt_in_too(pickling, attached, tmp_path, worker, monkeypatch):
    ref = pickling.put(v.Tripwire(path := tmp_path / "tripped"))
    with pytest.raises(bridge.UnsupportedType, match="connect with pickle=True"):
        attached.get(ref, take=True)
    assert not path.exists()
    monkeypatch.setenv("BRIDGE_PICKLE", "1")
    with bridge.connect(worker.endpoint) as reader:
        reader.get(ref, take=True).close()
    assert path.exists()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: bridge.Records([x])])
def test_no_peer_on_a_socket_gets_anything_unpickled(serve, stack, tmp_path, wrap):
    worker = serve(listen="tcp://127.0.0.1:0", insecure=True)
    local, remote, plain = (
        stack.enter_context(bridge.connect(endpoint, pickle=True, enabled=enabled))
        for endpoint, enabled in (
            (worker.endpoint, True),
            (worker.listen, True),
            (worker.endpoint, False),
        )
    )
    genuine = local.put(wrap(v.Tripwire(path := tmp_path / "tripped")))

    def assert_refused(read):
        with pytest.raises(bridge.UnsupportedType, match="only what this user's own processes"):
            read()[0]

    channel = local.channel("c")
    for peer in (remote, plain):
        assert_refused(lambda peer=peer: peer.get(genuine))
        transport = peer._connection.transport
        data = bytes(transport.fetch(Import(genuine.ref), Opened)[1])
        forged = transport.ask(Export(kind="tree", shape=(1,), name="n"), Written, data).ref
        assert_refused(lambda forged=forged: local.get(forged))
        assert_refused(lambda: local.get("n"))
        retained = LowLevel(local).retain(forged.ref, make_options())
        assert_refused(lambda retained=retained: local.get(retained))
    if wrap(0) != 0:  # a local process that passes them on does not vouch for them
        channel.send(v.Plain(rows=local.get("n")))
        assert_refused(lambda: channel.receive().rows)
    assert not path.exists()
