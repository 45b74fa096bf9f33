"""The native copy against NumPy's, on each of its paths."""

import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from bridge._native import Region, Strided
from tests.support.common import MiB
from tests.support.processes import python


def copied(x, start, count, lead=0, cold=False):
    """Also checks that the bytes on either side are untouched."""
    whole = Region.allocate(lead + count + 64)
    memoryview(whole)[:] = b"\xaa" * whole.size
    Strided.of_array(x).copy_to(whole.slice(lead, count), start, cold)
    data = bytes(whole)
    assert data[:lead] + data[lead + count :] == b"\xaa" * (lead + 64)
    return data[lead : lead + count]


@given(st.data())
def test_any_range_of_any_view(data):
    shape = data.draw(hnp.array_shapes(max_dims=4, max_side=6))
    size = data.draw(st.sampled_from([1, 2, 3, 4, 8, 16]))
    base = np.frombuffer(np.random.default_rng(0).bytes(size * int(np.prod(shape))), f"V{size}")
    x = np.asarray(base.reshape(shape)[data.draw(hnp.basic_indices(shape))])
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    start = data.draw(st.integers(0, x.nbytes))
    count = data.draw(st.integers(0, x.nbytes - start))
    assert copied(x, start, count) == x.tobytes()[start : start + count]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, 3:], np.s_[:, ::2], np.s_[:1100]])
@pytest.mark.parametrize(("lead", "cold"), [(0, False), (37, False), (37, True)])
def test_large_copies(view, lead, cold):
    x = np.random.default_rng(0).integers(0, 256, (4001, 5003), np.uint8)[view]
    assert copied(x, 5, x.nbytes - 6, lead, cold) == x.tobytes()[5:-1]


def test_a_large_copy_lets_other_threads_run():
    source, target = Strided.of_array(np.ones(64 * MiB, np.uint8)), Region.allocate(64 * MiB)
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if the copy gives the GIL up
    try:
        go.set()
        for _ in range(20):
            source.copy_to(target, 0, False)
        assert ran
    finally:
        sys.setswitchinterval(interval)
    thread.join()


@pytest.mark.parametrize(
    ("shape", "strides"), [((9,), (1,)), ((2,), (-8,)), ((1 << 62, 4), (0, 1)), ((3,), (1 << 62,))]
)
def test_a_view_cannot_pass_its_region(shape, strides):
    with pytest.raises(ValueError, match=r"region's end|overflow"):
        Strided.of_region(Region.allocate(8), shape, strides, 1)


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("streaming", [False, True])
def test_each_method(threads, streaming):
    x = np.random.default_rng(0).integers(0, 256, 9 * MiB + 77, np.uint8)
    target = Region.allocate(x.size + 3).slice(3, x.size)
    Strided.of_array(x).copy_by(target, threads, streaming)
    assert bytes(target) == x.tobytes()


def test_helpers_are_kept_and_a_forked_child_starts_its_own():
    result = python("""
        import os
        from bridge._native import Region, Strided
        source = Strided.of_region(Region.allocate(1 << 23), (1 << 23,), (1,), 1)
        def threads_after_copy():
            source.copy_by(Region.allocate(1 << 23), 3, False)
            return len(os.listdir("/proc/self/task"))
        print(threads_after_copy(), threads_after_copy(), flush=True)
        if not os.fork():
            print(threads_after_copy())
        else:
            os.wait()
    """)
    assert result.stdout.split() == ["3", "3", "3"]
