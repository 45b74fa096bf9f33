"""The arena's pages are registered with the driver once, and only for as long as they are its."""

import time

from tests.support.common import eventually
from tests.support.gpu import becomes_empty
from tests.support.processes import crash

ROUND_TRIP = """
    def round_trip(byte, size=1 << 20):
        ref = kit.export(client, kit.array(np.full(size, byte, 'u1')), device='cpu')
        return kit.bytes_in(kit.open(client.from_dlpack(ref, device=kit.name, take=True)))
"""


def test_many_copies_register_few_ranges(standin):
    worker = standin.serve()
    peer = standin.peer(worker)
    peer(ROUND_TRIP)
    assert peer("[round_trip(n, (1 << 20) - 4096 * (n % 7)) for n in range(60)]") == [
        [n] for n in range(60)
    ]
    calls = standin.calls(peer)
    assert calls["locked_copy"] == 120 and calls["host_register"] <= 20
    peer("client.disconnect()")
    eventually(lambda: standin.calls(peer)["host_unregister"] == calls["host_register"])


def test_slices_of_one_block_share_their_ranges(one_standin):
    peer = one_standin.peer(one_standin.serve())
    peer("""
        data = client.empty((64, 1 << 16), 'u1')
        for row in [*data] * 2:
            client.from_dlpack(client.to_dlpack(row), device='cuda', take=True)
    """)
    assert one_standin.calls(peer)["locked_copy"] == 128
    assert one_standin.calls(peer)["host_register"] <= 3


def test_pages_that_the_worker_gives_back_are_let_go_and_never_copied_through(one_standin, clock):
    """The stand-in fails the test if a copy goes through a registration that has lost its pages."""
    worker = one_standin.serve()
    peer = one_standin.peer(worker)
    peer(ROUND_TRIP)
    assert peer("round_trip(1)") == [1]
    becomes_empty(one_standin.connect(worker))
    eventually(lambda: clock.advance(30) or one_standin.calls(peer)["host_unregister"])
    assert peer("round_trip(2)") == [2]


def test_nor_are_those_from_before_a_restart(one_standin):
    worker = one_standin.serve()
    peer = one_standin.peer(worker)
    peer(ROUND_TRIP)
    assert peer("round_trip(1)") == [1]
    crash(worker)
    eventually(lambda: one_standin.calls(peer)["host_unregister"])
    assert peer("round_trip(2)") == [2]


LOADER = """
    from bridge.integrations.torch import DataLoader
    torch = kit.torch
    data = [torch.full((1 << 16,), n // 4, dtype=torch.uint8) for n in range(160)]
    def loader(pins):
        return DataLoader(data, 4, num_workers=1, pin_memory=pins, endpoint=client.endpoint)
"""


def test_a_pinned_batch_is_the_arenas_and_outlasts_a_copy_on_any_stream(standin_torch_rig):
    worker = standin_torch_rig.serve()
    peer = standin_torch_rig.peer(worker)
    peer(LOADER)
    peer("""
        import ctypes
        def is_pinned(x): return kit.driver.standin_is_registered(ctypes.c_void_p(x.data_ptr()))
        targets, pinned = [kit.array(np.zeros(1 << 18, 'u1')) for _ in range(40)], []
        warnings.simplefilter('ignore')
        # So that the CPU build starts the loader's pinning thread, which then copies nothing.
        vars(torch.accelerator).update(
            is_available=lambda: True,
            current_device_index=lambda: 0,
            set_device_index=torch.cuda.set_device,
        )
        torch.Tensor.pin_memory = lambda x: x
    """)
    assert not peer("any(map(is_pinned, loader(False)))")
    peer("""
        with kit.stream():
            side = kit.stream_object(); kit.hold()
            for target, batch in zip(targets, loader(True)):
                pinned.append(is_pinned(batch))
                kit.call('upload', kit.address(target), batch.data_ptr(), 1 << 18, kit.current())
        del batch
    """)
    time.sleep(0.2)
    peer("kit.release(); kit.call('synchronize', side.cuda_stream)")
    assert peer("pinned, [*map(kit.bytes_in, targets)]") == ([1] * 40, [[n] for n in range(40)])
    peer("gc.collect()")
    becomes_empty(standin_torch_rig.connect(worker))


def test_pytorch_does_not_copy_a_pinned_batch_again(torch_rig):
    peer = torch_rig.peer(torch_rig.serve())
    peer(LOADER)
    assert peer("""
        from tests.support.observe import in_arena
        found, targets = [], []
        with kit.stream():
            torch.cuda._sleep(2_000_000_000)
            for batch in loader(True):
                found.append(batch.is_pinned() and in_arena(batch.data_ptr()))
                targets.append(batch.cuda(non_blocking=True))
            values = [target.unique().tolist() for target in targets]
        found, values
    """) == ([True] * 40, [[n] for n in range(40)])
