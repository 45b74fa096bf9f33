"""That sharing really shares, and that the switches govern it from either side."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import bridge
from tests.support.common import MiB
from tests.support.observe import address, in_arena
from tests.support.processes import python, suspend

TABLE = pa.table({"a": [1, 2]})


def test_imports_have_one_address(attached):
    ref = attached.to_dlpack(np.arange(1000))
    first, second = (attached.from_dlpack(ref).numpy() for _ in range(2))
    assert address(first) == address(second)
    assert in_arena(address(first))


def test_views_and_slices_export_without_a_copy(attached, worker, stack):
    view = attached.from_dlpack(attached.to_dlpack(np.arange(1000)))
    used = attached.stats().used_bytes
    other = stack.enter_context(bridge.connect(worker.endpoint, strict=True))
    for client in (attached, other):
        for source, skipped in ((view, 0), (view.numpy(), 0), (view.numpy()[10:], 80)):
            ref = client.to_dlpack(source)
            assert (ref.route, ref.copy) == ("shared", False)
            assert address(attached.from_dlpack(ref).numpy()) == address(view.numpy()) + skipped
    assert attached.stats().used_bytes == used


def test_another_workers_memory_is_staged(attached, serve):
    with bridge.connect(serve().endpoint) as elsewhere:
        out = elsewhere.empty(3, "int8")
    out[:] = 5
    ref = attached.to_dlpack(out)
    assert ref.route == "staged"
    assert attached.from_dlpack(ref).numpy().tolist() == [5] * 3


def test_mutable_writes_cross_processes_both_ways(attached, worker, peer):
    out = attached.empty(4, "int64")
    out[:] = 0
    ref = attached.to_dlpack(out, mutable=True)
    other = peer(worker)
    other(f"x = client.from_dlpack({ref.ref!r}).numpy(); x[0] = 11")
    out[1] = 22
    assert out.tolist() == other("x.tolist()") == [11, 22, 0, 0]


def test_mutable_never_opens_up_what_was_promised_constant(attached):
    out = attached.empty(4, "int64")
    out[:] = 0
    view = attached.from_dlpack(attached.to_dlpack(out))
    for source in (out, view, view.numpy()):
        ref = attached.to_dlpack(source, mutable=True)
        assert ref.route == "staged"
        attached.from_dlpack(ref).numpy()[:] = 1
    assert not view.numpy().any()


def test_mutable_is_refused_without_sharing(worker):
    with bridge.connect(worker.endpoint, enabled=False) as client:
        with pytest.raises(bridge.ZeroCopyUnavailable, match="mutable"):
            client.to_dlpack(client.empty(1), mutable=True)


def proportional_bytes(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(rollup.partition("\nPss:")[2].split()[0]) << 10


@pytest.mark.slow
def test_eight_readers_cost_no_memory(attached, worker, peer):
    size = 128 * MiB
    readers = [peer(worker) for _ in range(8)]
    before = sum(proportional_bytes(reader.pid) for reader in readers)
    ref = attached.to_dlpack(np.ones(size, np.uint8))
    for reader in readers:
        assert reader(f"x = client.from_dlpack({ref.ref!r}).numpy(); int(x.sum())") == size
    assert sum(proportional_bytes(reader.pid) for reader in readers) - before < size + 16 * MiB
    assert attached.stats().used_bytes == size


def test_import_close_and_release_need_no_worker(attached, worker):
    refs = [attached.to_dlpack(np.arange(3)) for _ in range(2)]
    out = attached.empty(3)
    stopped = suspend(worker.pid)
    assert attached.from_dlpack(refs[0], take=True).numpy().tolist() == [0, 1, 2]
    attached.close(refs[1])
    assert attached.to_dlpack(out).route == "shared"
    stopped.resume()
    assert attached.stats().handles == 1


def test_a_freed_block_is_reused_warm(attached):
    addresses = set()
    for _ in range(5):
        view = attached.from_dlpack(attached.to_dlpack(np.zeros(4 * MiB, np.uint8)), take=True)
        addresses.add(address(view.numpy()))
        del view
    assert len(addresses) == 1


@pytest.fixture(params=["client", "worker"])
def configured(request, serve, stack):
    """A client for which the settings hold, given on either side."""

    def make(**settings):
        on_worker = request.param == "worker"
        worker = serve(**settings if on_worker else {})
        return stack.enter_context(bridge.connect(worker.endpoint, **{} if on_worker else settings))

    return make


@pytest.mark.parametrize(
    ("settings", "tensor_route", "table_route"),
    [
        ({"enabled": False}, "inline", "inline"),
        ({"dlpack": False}, "inline", "staged"),
        ({"arrow": False}, "staged", "inline"),
        ({"allow_fallback": False}, "staged", "staged"),
    ],
)
def test_switches_choose_the_route(configured, settings, tensor_route, table_route):
    client = configured(**settings)
    tensor, table = client.to_dlpack(np.arange(3)), client.to_arrow(TABLE)
    assert (tensor.route, table.route) == (tensor_route, table_route)
    assert in_arena(address(client.from_dlpack(tensor).numpy())) == (tensor_route != "inline")
    buffer = client.from_arrow(table)["a"].chunk(0).buffers()[1]
    assert in_arena(buffer.address) == (table_route != "inline")


@pytest.mark.parametrize("forbid", [{"allow_fallback": False}, {"strict": True}])
@pytest.mark.parametrize(
    ("off", "reason"), [("enabled", "disabled"), ("dlpack", "dlpack_disabled")]
)
def test_a_forbidden_fallback_is_refused(configured, forbid, off, reason):
    client = configured(**forbid, **{off: False})
    for call in (
        lambda: client.to_dlpack(b"x"),
        lambda: client.empty(1),
        lambda: client.from_dlpack("r"),
    ):
        with pytest.raises(bridge.ZeroCopyUnavailable, match=next(iter(forbid))) as caught:
            call()
        assert caught.value.reason == reason
    assert client.stats().used_bytes == 0


def test_strict_allows_only_the_shared_route(configured):
    client = configured(strict=True)
    for call in (lambda: client.to_dlpack(np.arange(3)), lambda: client.to_arrow(TABLE)):
        with pytest.raises(bridge.ZeroCopyUnavailable, match=r"client\.empty") as caught:
            call()
        assert caught.value.reason == "strict"
    assert client.from_dlpack(client.to_dlpack(client.empty(3))).shape == (3,)


def test_one_warning_for_each_reason_at_the_callers_line(worker):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with bridge.connect(worker.endpoint, dlpack=False, arrow=False) as client:
            for _ in range(3):
                client.from_dlpack(client.to_dlpack(b"x"))
                client.from_arrow(client.to_arrow(TABLE))
    assert [(w.category, w.filename) for w in caught] == [(bridge.FallbackWarning, __file__)] * 2
    assert "dlpack=false" in str(caught[0].message)
    assert "arrow=false" in str(caught[1].message)


def test_a_client_that_cannot_attach_falls_back(worker):
    Path(worker.endpoint.removeprefix("ipc://") + ".att").unlink()
    with bridge.connect(worker.endpoint) as client:
        with pytest.warns(bridge.FallbackWarning, match="not attached.*No such file"):
            ref = client.to_dlpack(b"x")
        assert client.from_dlpack(ref).numpy().tobytes() == b"x"


def test_importing_and_connecting_load_no_framework(worker):
    result = python(
        f"""
        import sys, bridge
        heavy = {{"numpy", "pyarrow", "torch", "jax", "ml_dtypes", "pandas", "asyncio"}}
        print(sorted(heavy & sys.modules.keys()))
        bridge.connect({worker.endpoint!r}).to_dlpack(b"x")
        print(sorted(heavy & sys.modules.keys()))
        """
    )
    assert result.stdout.splitlines() == ["[]", "['numpy']"]
