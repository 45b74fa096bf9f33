"""Where GPU memory cannot be shared, and moving on request."""

import msgpack
import numpy as np
import pytest
import torch
import zmq

import bridge
from tests.support.common import eventually
from tests.support.gpu import NO_GPU, becomes_empty, device_bytes, export, transfers

VALUES = "np.arange(60_000, dtype='int32').reshape(200, 300)"
READ = f"""
    view = client.from_dlpack({{}}, take=True)
    found = view.numpy() if view.device == "cpu" else kit.read(kit.open(view))
    same, where = np.array_equal(found, {VALUES}.T), view.device[-1]
    del view, found
    same, where
"""
# The worker's, the producer's and the reader's environments and settings, and what is published.
CASES = {
    "the worker lacks the GPU": (
        {"worker": {"CUDA_VISIBLE_DEVICES": "1"}},
        ["fallback export worker_no_device", "fallback import via_host"],
    ),
    "the worker has no GPU": (
        {"worker": NO_GPU},
        ["fallback export worker_no_device", "fallback import via_host"],
    ),
    "the worker gets no IPC handle": (
        {"worker": {"STANDIN_FAIL": "ipc_get"}},
        ["fallback export ipc", "fallback import via_host"],
    ),
    "the producer cannot open it": (
        {"producer": {"STANDIN_FAIL": "ipc_open"}},
        ["fallback export ipc", "fallback import via_host"],
    ),
    "the reader cannot open it": (
        {"reader": {"STANDIN_FAIL": "ipc_open,alloc_async"}},
        ["export", "fallback import ipc"],
    ),
    "the reader has another GPU as device 0": (
        {"reader": {"CUDA_VISIBLE_DEVICES": "1"}},
        ["export", "fallback import no_device"],
    ),
    "the producer is not attached": (
        {"producer": {"BRIDGE_ENABLED": "false"}},
        ["fallback export disabled", "fallback import via_host"],
    ),
    "the reader is not attached": (
        {"reader": {"BRIDGE_ENABLED": "false"}},
        ["export", "fallback import disabled"],
    ),
}


def parties(rig, environs, **settings):
    worker = rig.serve(environs.get("worker", {}))
    producer, reader = (
        rig.peer(worker, environs.get(who, {}), **settings.get(who, {}))
        for who in ("producer", "reader")
    )
    producer(f"x = kit.array({VALUES}).T")
    return worker, producer, reader


@pytest.mark.parametrize("case", CASES)
def test_the_tensor_arrives_on_a_gpu_and_an_event_says_why(standin, case):
    environs, expected = CASES[case]
    worker, producer, reader = parties(standin, environs)
    events = standin.subscribe(worker)
    ref = export(producer, "x")
    assert ref["device"] == producer("kit.name")
    assert reader(READ.format(ref)) == (True, "0")
    assert transfers(events, 2) == expected
    becomes_empty(standin.connect(worker))


@pytest.mark.parametrize("switch", [{"strict": True}, {"allow_fallback": False}])
@pytest.mark.parametrize("case", ["the worker has no GPU", "the reader cannot open it"])
def test_the_switches_refuse_it_and_nothing_is_lost(one_standin, case, switch):
    environs, expected = CASES[case]
    worker, producer, reader = parties(one_standin, environs, reader=switch)
    ref = export(producer, "x")
    name, text = reader(f"attempt(client.from_dlpack, {ref}, take=True)")
    assert name == "ZeroCopyUnavailable" and next(iter(switch)) in text
    assert one_standin.peer(worker)(READ.format(ref)) == (True, "0")
    if expected[0] != "export":
        reader("x = kit.array(np.zeros(3))")
        assert reader("attempt(kit.export, client, x)")[0] == name
        assert reader("attempt(client.empty, 3, device='cuda')")[0] == name


def test_a_warning_names_the_cause_once(one_standin):
    _, producer, _ = parties(one_standin, CASES["the producer cannot open it"][0])
    (message,) = producer("""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            refs = [kit.export(client, x) for _ in range(2)]
        [str(warning.message) for warning in caught]
    """)
    assert "could not share GPU memory" in message and "cuIpcOpenMemHandle_v2 failed" in message


def test_empty_and_mutable_without_ipc(one_standin):
    worker = one_standin.serve()
    peer = one_standin.peer(worker, {"STANDIN_NO_IPC": "1"})
    peer("x = kit.open(client.empty(5, 'uint8', device='cuda')); kit.fill(x, 4)")
    ref = export(peer, "x")
    assert one_standin.connect(worker).from_dlpack(ref, device="cpu").numpy().tolist() == [4] * 5
    assert "mutable=True needs sharing" in peer("attempt(kit.export, client, x, mutable=True)")[1]
    shared = export(one_standin.peer(worker), "kit.array(np.zeros(2))", "mutable=True")
    assert "writes could not be shared" in peer(f"attempt(client.from_dlpack, {shared})")[1]
    peer("del x")
    eventually(lambda: one_standin.calls(peer)["free"] == 1)


def test_copies_through_the_arena_use_locked_pages_where_they_can(standin):
    for failing, kind in (("", "locked_copy"), (",host_register", "pageable_copy")):
        environ = {"STANDIN_FAIL": f"ipc_open{failing}"}
        worker = standin.serve({"STANDIN_FAIL": failing})
        producers = standin.peer(worker), standin.peer(worker, environ)
        refs = [export(producer, f"kit.array({VALUES}).T") for producer in producers]
        reader = standin.peer(worker, environ)
        assert [reader(READ.format(ref)) for ref in refs] == [(True, "0")] * 2
        own = {"locked_copy": (0, 0), "pageable_copy": (1, 2)}[kind]  # `kit.array` and `kit.read`
        found = [standin.calls(process)[kind] for process in (worker, producers[1], reader)]
        assert found == [1, 1 + own[0], 2 + own[1]]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_reader_with_no_gpu_gets_the_host(rig, enabled):
    worker, producer, _ = parties(rig, {})
    reader = rig.peer(worker, NO_GPU, kit=False, enabled=enabled)
    events = rig.subscribe(worker)
    assert reader(READ.format(export(producer, "x"))) == (True, "u")
    reason = "no_device" if enabled else "disabled"
    assert transfers(events, 2) == ["export", f"fallback import {reason}"]
    becomes_empty(rig.connect(worker))


def test_a_real_fallback_each_way(rig):
    """The cases that need no stand-in."""
    for case in (
        "the worker has no GPU",
        "the producer is not attached",
        "the reader is not attached",
    ):
        _, producer, reader = parties(rig, CASES[case][0])
        assert reader(READ.format(export(producer, "x"))) == (True, "0"), case


def test_moving_on_request(rig):
    worker, producer, _ = parties(rig, {})
    events, host = rig.subscribe(worker), rig.connect(worker, allow_fallback=False)
    reader = rig.peer(worker, allow_fallback=False)
    values = np.arange(60_000, dtype="int32").reshape(200, 300)
    view = host.from_dlpack(export(producer, "x"), device="cpu", take=True)
    assert view.device == "cpu" and np.array_equal(view.numpy(), values.T)
    assert not view.numpy().flags.writeable and torch.equal(view.torch(), torch.tensor(values.T))
    assert transfers(events, 2) == ["export", "fallback import requested"]

    for array in (view.numpy(), view.numpy()[::-1, ::2], view.numpy()[:0]):
        assert reader(f"""
            view = client.from_dlpack({host.to_dlpack(array).to_map()}, device=kit.name, take=True)
            view.device == kit.name, kit.read(kit.open(view)).tolist()
        """) == (True, array.tolist())
    with pytest.raises(bridge.ZeroCopyUnavailable, match="strict=true"):
        rig.connect(worker, strict=True).from_dlpack(export(producer, "x"), device="cpu")


def test_exporting_to_another_device(rig):
    worker, producer, reader = parties(rig, {})
    events = rig.subscribe(worker)
    for source in (f"{VALUES}.T", f"{VALUES}.T.copy()"):
        ref = producer(f"client.to_dlpack({source}, device=kit.name).to_map()")
        assert ref["route"] == "staged" and reader(READ.format(ref)) == (True, "0")
    ref = export(producer, "x", "device='cpu'")
    assert (ref["device"], reader(READ.format(ref))) == ("cpu", (True, "u"))
    assert transfers(events, 6) == ["export", "import"] * 3


def test_between_two_gpus(standin):
    _, producer, reader = parties(standin, {})
    reader("kit.select(1)")
    assert reader(READ.format(export(producer, "x", "device='cuda:1'"))) == (True, "1")
    assert reader(READ.format(f"{export(producer, 'x')}, device='cuda:1'")) == (True, "1")


def test_a_consumer_on_the_other_side_gets_a_copy(one_standin):
    """PyTorch and JAX have no use of the stand-in."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("needs PyTorch's CPU build")
    worker, producer, reader = parties(one_standin, {"reader": {"JAX_PLATFORMS": "cpu"}})
    events = one_standin.subscribe(worker)
    assert (
        reader(f"""
        view = client.from_dlpack({export(producer, "x")})
        [np.array_equal(a, {VALUES}.T) for a in (view.numpy(), view, view.torch(), view.jax())]
    """)
        == [True] * 4
    )
    assert transfers(events, 6) == ["export", "import", *["fallback import to_host"] * 4]
    assert reader("attempt(np.asarray, view, copy=False)")[0] == "ValueError"


def test_cupy_of_a_host_tensor_is_a_fallback(cupy_rig):
    worker = cupy_rig.serve()
    peer, events = cupy_rig.peer(worker), cupy_rig.subscribe(worker)
    assert peer("client.from_dlpack(client.to_dlpack(np.arange(3))).cupy().get().tolist()") == [
        0,
        1,
        2,
    ]
    assert transfers(events, 3) == ["export", "import", "fallback import to_device"]


@pytest.mark.parametrize("enabled", [True, False])
def test_a_failed_move_loses_nothing(one_standin, enabled):
    worker = one_standin.serve()
    reader = one_standin.peer(worker, {"STANDIN_MEMORY": "1000"}, enabled=enabled)
    ref = one_standin.connect(worker).to_dlpack(np.arange(1000)).to_map()
    assert reader(f"attempt(client.from_dlpack, {ref}, device='cuda')")[0] == "CapacityExceeded"
    reader(f"views = []; take = lambda: client.from_dlpack({ref}, device='cuda', take=True)")
    reader("attempt(lambda: views.append(take()))")
    assert reader(f"int((views or [client.from_dlpack({ref})])[0].numpy().sum())") == 499_500


def test_a_reader_that_dies_during_the_workers_copy_leaks_nothing(one_standin):
    worker, producer, _ = parties(one_standin, {"worker": {"STANDIN_COPY_PAUSE_US": "500000"}})
    ref, observer = export(producer, "x"), one_standin.connect(worker)
    reader = one_standin.peer(worker, kit=False)
    reader.send(f"client.from_dlpack({ref}, device='cpu')")
    eventually(lambda: one_standin.calls(worker)["locked_copy"])
    reader.kill()
    observer.close(ref)
    mine = observer.from_dlpack(observer.to_dlpack(np.zeros(60_000, "int32")), take=True).numpy()
    eventually(lambda: not device_bytes(observer))  # the copy held its source until it had run
    assert not mine.any()
    del mine
    becomes_empty(observer)


def test_a_plain_socket_reads_a_gpu_handle_and_names_a_home(one_standin, stack):
    worker, producer, reader = parties(one_standin, {})
    socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.REQ))
    socket.connect(worker.endpoint)

    def ask(*data, **request):
        socket.send_multipart([msgpack.packb(request), *data])
        reply, *data = socket.recv_multipart()
        return msgpack.unpackb(reply), data

    reply, (data,) = ask(op="import", ref=export(producer, "x")["ref"])
    home = {"device": "cuda:0", "uuid": "a0" * 16}
    assert reply["result"]["home"] == home
    assert data == np.arange(60_000, dtype="int32").reshape(200, 300).T.tobytes()
    reply, _ = ask(data, op="export", dtype="int32", shape=[300, 200], home=home)
    assert reader(READ.format(reply["result"]["ref"])) == (True, "0")
    for request, code in [
        ({"op": "export", "home": home | {"device": "cuda:0\n"}}, "bad_request"),
        ({"op": "export", "home": home | {"uuid": "a"}}, "bad_request"),
        ({"op": "marks", "spans": [[1, "export", 1, "cpu"]]}, "bad_request"),
        ({"op": "marks", "spans": [[1, "export", 1, "cpu", None, 1, 1e300, 0.0]]}, "bad_request"),
        ({"op": "segment", "segment": 1}, "not_authorized"),
    ]:
        assert ask(**request)[0]["error"]["code"] == code, request


def test_a_tensor_alone_stays_on_its_gpu(cupy_rig):
    worker, producer, reader = parties(cupy_rig, {})
    events = cupy_rig.subscribe(worker)
    ref = producer("client.put(x).to_map()")
    assert reader(f"np.array_equal(kit.read(client.get({ref})), {VALUES}.T)")
    assert transfers(events, 2) == ["export", "import"]
