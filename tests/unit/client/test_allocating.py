"""NumPy's own results, born in the arena."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridge
from tests.support.common import MiB
from tests.support.observe import address, churn, in_arena, is_empty
from tests.support.processes import kill_service

A = np.arange(256 * 256.0).reshape(256, 256) % 7


def test_a_result_is_exported_with_no_copy(attached):
    with attached.allocating():
        product, small = A @ A, np.ones(8)
    later = A @ A
    refs = [attached.to_dlpack(x) for x in (product, small, later)]
    assert [(ref.route, ref.copy) for ref in refs] == [("shared", False), *[("staged", True)] * 2]
    assert (attached.get(refs[0]) == later).all()
    assert not product.flags.writeable and later.flags.writeable


@pytest.mark.parametrize("part", [np.s_[3:], np.s_[::-1, ::2], np.s_[5]])
def test_slices_and_views_are_exported_again_with_no_copy(attached, part):
    with attached.allocating():
        result = A + 1
    first = attached.put(result[part].T)
    second = attached.put(attached.get(first, take=True)[1:])
    del result
    churn(attached, A.nbytes)
    assert (first.route, second.route) == ("shared", "shared")
    assert (attached.get(second, take=True) == (A + 1)[part].T[1:]).all()
    assert is_empty(attached)


def test_an_exported_temporary_is_not_written_again(attached):
    """NumPy computes into a large temporary that nothing else refers to."""
    refs = []

    def exported():
        refs.append(attached.put(array := np.ones(MiB)))
        return array

    with attached.allocating():
        assert (exported() + 1).sum() == 2 * MiB
    assert attached.get(refs[0]).sum() == MiB


def test_zeros_are_zero_and_resizing_keeps_the_values(attached):
    churn(attached)
    with attached.allocating():
        x = np.zeros(MiB, "u1")
        assert in_arena(address(x)) and not x.any()
        x[:] = 1
        for size in (2 * MiB, 100, MiB):
            x.resize(size, refcheck=False)
        assert x.sum() == 100
        assert np.fromiter(range(100_000), "i8").sum() == 4_999_950_000
        assert np.array(["text"] * 20_000, object)[-1] == "text"
    del x
    assert is_empty(attached)


def test_with_no_room_an_array_is_an_ordinary_one(serve):
    with bridge.connect(serve(capacity="4MiB").endpoint, timeout_s=None) as client:
        with client.allocating():
            arrays = [np.ones(size * MiB, "u1") for size in (3, 2, 8)]
        assert [in_arena(address(x)) for x in arrays] == [True, False, False]
        assert all(x.all() for x in arrays)


def test_it_applies_to_its_own_thread_and_block(attached):
    def is_born_there():
        return in_arena(address(np.empty(MiB)))

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError), attached.allocating():
        with attached.allocating():
            pass
        assert is_born_there() and not pool.submit(is_born_there).result()
        raise KeyError
    assert not is_born_there()


def test_arrays_outlive_the_client_and_the_worker(worker):
    client = bridge.connect(worker.endpoint)
    with client.allocating():
        before = A + 1
        kill_service(worker)
        after = np.concatenate([A, A])
        client.disconnect()
        last = A + 2
    del client
    gc.collect()
    assert (before.sum(), after.sum()) == (last.sum() - A.size, 2 * A.sum())


def test_a_forked_child_keeps_what_its_parent_drops(attached, worker, peer):
    assert peer(worker)(f"""
        with client.allocating():
            x = np.full({MiB}, 7, "u1")
            wait, go = os.pipe()
            if not (pid := os.fork()):
                os.read(wait, 1)
                os._exit(int(client.put(x + 1).route != "shared" or (x != 7).any()))
            del x
            others = [np.full({MiB}, 9, "u1") for _ in range(8)]
        os.write(go, b"x")
        os.waitpid(pid, 0)[1] == 0
    """)


def test_an_unattached_client_falls_back(worker):
    with bridge.connect(worker.endpoint, enabled=False) as client:
        with pytest.warns(bridge.FallbackWarning), client.allocating():
            assert client.put(A @ A).route == "inline"
    with bridge.connect(worker.endpoint, enabled=False, allow_fallback=False) as client:
        with pytest.raises(bridge.ZeroCopyUnavailable), client.allocating():
            pass
