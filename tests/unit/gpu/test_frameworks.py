"""What each framework's own rules for streams, devices and buffers demand of a hand-off."""

import time

import pytest

from bridge.frameworks.known import JAX
from tests.support.common import MiB
from tests.support.gpu import becomes_empty, device_bytes, export
from tests.support.standin import build
from tests.unit.gpu.conftest import require_gpu

USE_JAX = f"sys.path.insert(0, {str(build.HERE / 'packages')!r}); import jax"
AWAITED = """
    import asyncio
    def awaited(call):
        async def run():
            async with bridge.aio.connect(client.endpoint) as own:
                return await call(own)
        return asyncio.run(run())
"""


@pytest.mark.parametrize(
    "opened",
    [
        "client.from_dlpack(ref, take=True).jax()",
        "jax.numpy.from_dlpack(client.from_dlpack(ref, take=True))",
    ],
)
def test_a_block_is_not_reused_while_jaxs_kernels_read_it(one_standin, opened):
    worker = one_standin.serve()
    producer, reader = one_standin.peer(worker), one_standin.peer(worker, allow_fallback=False)
    observer = one_standin.connect(worker)
    ref = export(producer, "kit.array(np.full(1 << 20, 7, np.uint8))")
    reader(f"""
        {USE_JAX}
        ref, result = {ref}, kit.array(np.zeros(1 << 20, np.uint8))
        batch = {opened}
        with jax.computing() as compute:
            compute.hold(); compute.copy(result, batch.raw)
        del batch
    """)
    time.sleep(0.3)
    assert device_bytes(observer) == MiB
    later = export(producer, "kit.array(np.full(1 << 20, 9, np.uint8))")
    producer("kit.synchronize()")
    assert reader("compute.release(); compute.bytes_in(result)") == [7]
    observer.close(later)
    becomes_empty(observer)


def test_jaxs_streams_are_left_alone_once_it_has_destroyed_them(one_standin):
    peer = one_standin.peer(one_standin.serve())
    peer(f"""
        import atexit
        kept = []
        atexit.register(lambda: (kept.clear(), time.sleep(0.2)))  # after JAX's own
        {USE_JAX}
        kept.append(client.from_dlpack(kit.export(client, kit.array(np.ones(9, 'u1')))).jax())
    """)
    peer.exit()
    assert not [what for _, what in one_standin.log() if "does not exist" in what]


@pytest.mark.parametrize("value", ["params", "{'w': params}"])
def test_a_jax_array_can_be_donated_as_soon_as_it_has_been_put(one_standin, value):
    peer = one_standin.peer(one_standin.serve())
    assert (
        peer(f"""
        {USE_JAX}
        params = jax.device_put(np.zeros(999, 'u1'))
        with jax.computing() as compute:
            compute.delay(0.3); compute.fill(params.raw, 7)
        ref = client.put({value})
        params.donate()
        got = client.get(ref, framework='numpy')
        int((got['w'] if isinstance(got, dict) else got).sum())
    """)
        == 7 * 999
    )


def test_the_real_jax_is_recognised_and_can_be_waited_for():
    import jax
    import numpy as np

    class Producer:
        __dlpack_device__ = np.zeros(1).__dlpack_device__

        def __dlpack__(self, **options):
            seen.append(JAX.is_importing())
            return np.zeros(16, "f4").__dlpack__()

    seen = []
    for consumer in (jax.numpy.from_dlpack, jax.dlpack.from_dlpack, np.from_dlpack):
        consumer(Producer())
    assert seen == [True, True, False]
    with jax.transfer_guard("disallow"):
        JAX.await_kernels(0, "cpu")


def test_jax_on_a_real_gpu(real_rig):
    require_gpu("jax")
    worker = real_rig.serve()
    producer, reader = real_rig.peer(worker), real_rig.peer(worker)
    producer.send("""
        channel = client.channel('c', depth=1)
        for n in range(30):
            channel.send(kit.array(np.full(1 << 20, n, 'f4')))
        channel.finish()
    """)
    assert reader("""
        import jax, jax.numpy as jnp
        @jax.jit
        def step(batch, weights):  # it reads the batch only once a long computation is done
            slow = jax.lax.fori_loop(0, 1, lambda _, w: w @ w @ w @ w @ w @ w @ w @ w, weights)
            return jnp.max(batch + slow[0, 0])
        weights = jnp.zeros((8192, 8192))
        results = [step(batch, weights) for batch in client.channel('c', framework='jax')]
        [int(result) for result in results]
    """) == list(range(30))
    assert reader("""
        step, params = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(1 << 24)
        refs = []
        for _ in range(5):
            refs.append(client.put({'w': params}))
            params = step(params)
        [int(client.get(ref, take=True)['w'][-1]) for ref in refs]
    """) == list(range(5))
    reader.exit()


WRITES = {
    "opened on the side stream": (
        "with kit.stream(): x = kit.open(view); kit.delay(0.3); kit.fill(x, 7)"
    ),
    "current at the export": "x = kit.open(view); side.__enter__(); kit.delay(0.3); kit.fill(x, 7)",
}
READS = (
    "np.unique(client.from_dlpack(client.to_dlpack(view), device='cpu').numpy()).tolist()",
    "np.unique(client.get(client.put([view]), framework='numpy')[0]).tolist()",
    "np.unique(client.from_dlpack(client.to_dlpack(view, device='cpu')).numpy()).tolist()",
    "np.unique(np.from_dlpack(view, device='cpu')).tolist()",
    "kit.bytes_in(kit.torch.from_dlpack(view.__dlpack__(copy=True)))",
)


def test_a_writable_view_follows_the_streams_that_wrote_it(any_torch_rig):
    peer = any_torch_rig.peer(any_torch_rig.serve())
    peer("sys.modules['cupy'] = None")  # so that `empty` gives a view
    for case, write in WRITES.items():
        for read in READS:
            peer("view = client.empty(1 << 16, 'uint8', device='cuda:0'); side = kit.stream()")
            peer("kit.fill(kit.open(view), 0); kit.synchronize()")
            peer(write)
            assert peer(read) == [7], (case, read)
            peer("kit.torch.cuda.set_stream(kit.torch.cuda.default_stream())")


def test_pytorchs_side_stream_is_followed_both_ways(any_torch_rig):
    worker = any_torch_rig.serve()
    peer = any_torch_rig.peer(worker)
    peer(f"""{AWAITED}
    x, other = kit.array(np.zeros(999, 'u1')), kit.torch.cuda.Stream()
    def written(byte, export):
        with kit.stream():
            kit.delay(0.3); kit.fill(x, byte)
            return kit.bytes_in(client.from_dlpack(export()).torch())
    """)
    assert peer("written(1, lambda: client.to_dlpack(x))") == [1]
    assert peer("written(2, lambda: client.to_dlpack(x, stream=other))") == [2]
    assert peer("written(3, lambda: awaited(lambda own: own.put(x)))") == [3]
    assert peer("""
        handle = getattr(other, 'stream_id', other.cuda_stream)
        generic = kit.torch.Stream(stream_id=handle, device_index=0, device_type=1)
        written(4, lambda: client.to_dlpack(x, stream=generic))
    """) == [4]


@pytest.mark.parametrize(
    "source", ["kit.array(np.zeros(999, 'u1'))", "kit.open(client.empty(999, 'u1', device='cuda'))"]
)
def test_the_per_thread_stream_keeps_its_order_through_asyncio(one_standin, source):
    peer = one_standin.peer(one_standin.serve())
    assert peer(f"""{AWAITED}
    x = {source}
    awaited(lambda own: own.to_dlpack(x))
    kit._current = 2
    kit.delay(0.5); kit.fill(x, 7)
    ref = awaited(lambda own: own.to_dlpack(x, stream=2))
    np.unique(client.from_dlpack(ref, device='cpu').numpy()).tolist()
    """) == [7]


def test_so_does_cupys(cupy_rig):
    peer = cupy_rig.peer(cupy_rig.serve())
    if not peer("kit.is_cuda"):
        peer("ptds = kit.cupy.cuda.ExternalStream(2)")
    assert peer(f"""{AWAITED}
    x = kit.array(np.zeros(999, 'u1'))
    awaited(lambda own: own.put(x))
    with kit.cupy.cuda.Stream.ptds if kit.is_cuda else ptds:
        kit.delay(0.5); kit.fill(x, 7)
        ref = awaited(lambda own: own.put(x))
    np.unique(client.get(ref, framework='numpy')).tolist()
    """) == [7]


def test_asyncio_selects_no_gpu_that_its_caller_has_not(hip_cupy_rig):
    worker = hip_cupy_rig.serve()
    peer = hip_cupy_rig.peer(worker, {"STANDIN_EAGER_CONTEXT": "1"}, kit=False)
    peer(f"{AWAITED}\n    import cupy; awaited(lambda own: own.put(np.ones(1 << 20))); None")
    assert hip_cupy_rig.calls(peer)["context"] == 0
    peer("cupy.cuda.Device(1).use(); None")
    assert peer("awaited(lambda own: own.get_or_put('n', cupy.cuda.runtime.getDevice))") == 1
    assert [hip_cupy_rig.calls(peer)[f"context on {n}"] for n in (0, 1)] == [0, 1]


def test_a_reader_that_wants_numpy_creates_no_context(one_standin):
    worker = one_standin.serve()
    producer, reader = one_standin.peer(worker), one_standin.peer(worker, kit=False)
    producer(
        "x = kit.array(np.arange(4)); client.put(x, name='x'); client.put([x], name='tree'); None"
    )
    producer("c = client.channel('c'); c.send(x); c.send([x])")
    assert (
        reader("""
        c = client.channel('c', framework='numpy')
        found = [client.get(name, framework='numpy') for name in ('x', 'tree')]
        [int(np.sum(own)) for own in (*found, c.receive(), c.receive())]
    """)
        == [6] * 4
    )
    assert not one_standin.calls(reader)
