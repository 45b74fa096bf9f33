"""Warm blocks, idle pages, and what the host allows."""

import os

import pytest

from bridge._native import Allocator, SharedMemory
from bridge.worker.store.host import IDLE_PAGES_S
from bridge.worker.store.memory_limits import HostMemory
from bridge.worker.store.store import Store
from bridge.worker.store.waits import NoRoom
from tests.support.common import MiB


def allocate(allocator, size):
    allocator.take(block := allocator.find(size))
    return block


def test_a_warm_extent_is_preferred_to_a_cold_one_that_fits_better():
    allocator = Allocator(64 * MiB)
    cold, _, warm, _ = (allocate(allocator, size * MiB) for size in (4, 2, 8, 2))
    allocator.free(cold, 0)
    allocator.free(warm, 100)
    assert sum(size for _, size in allocator.trim(50, 64 * MiB)) == 4 * MiB
    assert (allocator.cold_bytes(cold), allocator.cold_bytes(warm)) == (4 * MiB, 0)
    assert allocate(allocator, 4 * MiB)[0] == warm[0]


def resident_bytes(store):
    return os.fstat(store.admin.arena_fd).st_blocks * 512


def test_idle_pages_go_back_and_their_neighbours_are_untouched():
    store = Store(SharedMemory(1, 16, 1, 64 * MiB), 64 * MiB, None, lambda: 1 << 40)
    regions = [store.handles.borrow([size])[0] for size in (100, 30 * MiB + 1, 100)]
    for region in regions:
        memoryview(region)[:] = b"\7" * region.size
    del regions[1]
    store.follower.poll(0, False)
    assert not store.trim(IDLE_PAGES_S - 1)
    assert resident_bytes(store) > 30 * MiB
    assert store.trim(IDLE_PAGES_S + 1)
    assert resident_bytes(store) < MiB
    assert [bytes(region) for region in regions] == [b"\7" * 100] * 2


def test_new_pages_need_headroom_and_warm_ones_do_not():
    headroom = [64 * MiB]
    store = Store(SharedMemory(1, 16, 1, 256 * MiB), 256 * MiB, None, lambda: headroom[0])
    with pytest.raises(NoRoom, match="cgroup has only 67108864 bytes"):
        store.handles.borrow([100 * MiB])[0]
    store.handles.borrow([32 * MiB])[0]
    store.follower.poll(0, False)
    headroom[0] = 0
    assert store.handles.borrow([32 * MiB])[0].size == 32 * MiB


def test_blocks_that_are_lent_count_before_they_are_written():
    store = Store(SharedMemory(1, 16, 1, 256 * MiB), 256 * MiB, None, lambda: 64 * MiB)
    (untouched,) = store.handles.borrow([32 * MiB])
    with pytest.raises(NoRoom, match="only 33554432 bytes"):
        store.handles.borrow([32 * MiB])[0]
    untouched.populate()  # from here on the host's own figure has it
    assert store.handles.borrow([32 * MiB])[0].size == 32 * MiB


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 60\nactive_file 40",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/not-visible-inside",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    host = HostMemory(tmp_path)
    assert (host.limit(), host.headroom()) == (1000, 400)
