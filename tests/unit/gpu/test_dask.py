"""A Dask task's value that has tensors on a GPU."""

import pytest

from tests.unit.gpu.test_trees import TREE

CLUSTER = """
    from contextlib import ExitStack
    from bridge.integrations import dask as bd
    from tests.support.dask_cluster import Rig

    def check(shared):
        own = make(KIT)
        tree = shared.get()
        return is_right(tree, own.read) and not isinstance(tree['x'], np.ndarray)

    stack = ExitStack()
    rig = Rig(stack, 3).register()
"""


@pytest.mark.slow
def test_it_stays_on_the_gpu_within_its_host_and_goes_as_bytes_to_others(tree_rig):
    pytest.importorskip("distributed")
    peer = tree_rig.peer()
    peer(f"KIT = {tree_rig.kit!r}")
    peer(TREE)
    peer(CLUSTER)
    try:
        peer("made = rig.on(0, lambda: bd.put(make_tree(make(KIT).array)))")
        assert peer("rig.everywhere(check, made)") == [True] * 3
        first, second = peer("[sum(d.used_bytes for d in own.devices) for own in rig.stats()]")
        assert 480_000 < first < 600_000 and second == 0
        assert peer("is_right(made.result().get(framework='numpy'), np.asarray)")
        peer("sent = bd.broadcast(rig.client, make_tree(kit.array))")
        assert peer("rig.everywhere(check, sent)") == [True] * 3
        peer("del made, sent; rig.await_empty()")
    finally:
        peer("stack.close()")
