"""Trees whose tensors stay on their GPUs."""

import random

import numpy as np
import pytest

from bridge.client.lowlevel import LowLevel
from tests.support.common import MiB, eventually
from tests.support.gpu import NO_GPU, becomes_empty, device_bytes, transfers
from tests.support.observe import await_waiters
from tests.support.processes import cli, crash

TREE = """
    import pyarrow as pa
    def make_tree(array):
        x = array(np.arange(120_000, dtype='int32').reshape(300, 400))
        small = array(np.arange(7, dtype='float32'))
        return {
            'x': x, 'tied': x, 'turned': x.T, 'rows': x[5:9], 'gaps': x[:40, 3:9],
            'inner': [small, small[2:3], array(np.array([True, False]))[0], 'text'],
            'host': np.ones(2), 'table': pa.table({'a': [1, 2]}),
        }
    def is_right(tree, read):
        def flat(own):
            return [own[key] for key in ('x', 'tied', 'turned', 'rows', 'gaps')] + own['inner'][:3]
        want = make_tree(np.asarray)
        pairs = zip(map(read, flat(tree)), flat(want), strict=True)
        return (
            all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)
            and (tree['inner'][3], tree['table']) == ('text', want['table'])
            and tree['host'].tolist() == [1, 1]
        )
"""


def parties(rig, worker, count=2, **options):
    peers = [rig.peer(worker, **options) for _ in range(count)]
    for peer in peers:
        peer(TREE)
    return peers


def is_right_on_host(tree):
    exec(TREE.replace("\n    ", "\n"), scope := {"np": np})
    return scope["is_right"](tree, np.asarray)


def test_each_leaf_stays_on_its_gpu_and_readers_share_it(tree_rig):
    worker = tree_rig.serve(allow_fallback=False)
    (producer, reader), events = parties(tree_rig, worker), tree_rig.subscribe(worker)
    observer = tree_rig.connect(worker)
    ref = producer("client.put(make_tree(kit.array)).to_map()")
    assert (ref["device"], ref["route"]) == (producer("kit.name"), "staged")
    assert reader(f"tree = client.get({ref}); is_right(tree, kit.read)")
    assert transfers(events, 2) == ["export", "import"]
    assert 480_000 < device_bytes(observer) < 600_000 and observer.stats().used_bytes < 8192
    assert reader(
        "[kit.address(tree[k]) - kit.address(tree['x']) for k in ('tied', 'turned', 'rows')]"
    ) == [0, 0, 8000]
    assert (
        reader("[kit.address(x) % 256 for x in (tree['x'], tree['gaps'], tree['inner'][0])]")
        == [0] * 3
    )
    assert is_right_on_host(observer.get(ref, framework="numpy"))

    producer(f"kit.fill(client.get({ref})['inner'][0], 0); kit.synchronize()")
    assert not reader("bool(kit.read(tree['inner'][0]).any())"), "they have the same memory"
    reader(f"kept = tree['gaps']; del tree; client.close({ref})")
    eventually(lambda: device_bytes(observer) == 64 << 10)
    reader("del kept")
    becomes_empty(observer)


def test_share_leaves_them_where_they_are(cupy_rig):
    worker = cupy_rig.serve()
    (peer,), observer = parties(cupy_rig, worker, 1), cupy_rig.connect(worker)
    peer("tree = client.get(client.put(make_tree(kit.array)), take=True)")
    before = device_bytes(observer)
    ref = peer("client.put(tree, share=True).to_map()")
    assert ref["route"] == "shared" and device_bytes(observer) == before
    assert peer(f"again = client.get({ref}); is_right(again, kit.read)")
    assert peer("kit.address(again['gaps']) == kit.address(tree['gaps'])")
    assert is_right_on_host(observer.get(ref, framework="numpy"))
    mixed = peer("client.put(tree | {'tied': make_tree(kit.array)['x']}, share=True).to_map()")
    assert mixed["route"] == "staged" and peer(f"is_right(client.get({mixed}), kit.read)")


def test_a_mutable_tree_shares_its_writes(cupy_rig):
    peer = cupy_rig.peer(cupy_rig.serve())
    assert peer("""
        ref = client.put({'gpu': kit.array(np.zeros(3, 'u1')), 'host': np.zeros(3)}, mutable=True)
        tree = client.get(ref); kit.fill(tree['gpu'], 7); tree['host'][:] = 8
        again = client.get(ref)
        kit.bytes_in(again['gpu']), again['host'].tolist()
    """) == ([7], [8] * 3)
    assert "could not be shared" in peer("attempt(client.get, ref, framework='numpy')")[1]


def test_a_tree_is_ready_only_once_all_its_streams_have_written_it(hip_cupy_rig):
    worker = hip_cupy_rig.serve()
    producer, reader = hip_cupy_rig.peer(worker), hip_cupy_rig.peer(worker)
    ref = producer("""
        leaves = []
        for ordinal in (0, 1):
            with kit.cupy.cuda.Device(ordinal):
                leaves.append(kit.array(np.zeros(999, 'u1')))
                kit.hold(); kit.fill(leaves[-1], 7 + ordinal)
        client.put(leaves).to_map()
    """)
    reader.send(f"[(x.device.id, np.unique(x.get()).tolist()) for x in client.get({ref})]")
    await_waiters(worker, 1, reader)
    producer("first = kit._holds.pop(0); kit._holds, rest = [first], kit._holds; kit.release()")
    hasty = hip_cupy_rig.connect(worker, timeout_s=0.3)
    with pytest.raises(TimeoutError, match="producer's GPU stream"):
        hasty.get(ref, framework="numpy")
    producer("kit._holds = rest; kit.release()")
    assert reader.receive() == [(0, [7]), (1, [8])]
    assert [int(x[0]) for x in hasty.get(ref, framework="numpy")] == [7, 8]
    partial = hip_cupy_rig.peer(worker, {"CUDA_VISIBLE_DEVICES": "1"})
    assert partial(f"[*map(kit.bytes_in, client.get({ref}))]") == [[7], [8]]


@pytest.mark.parametrize(
    ("environ", "settings", "reason"),
    [
        (NO_GPU, {}, "worker_no_device"),
        ({}, {"device_capacity": "256KiB"}, "device_full"),
        ({}, {"enabled": False}, "disabled"),
    ],
)
def test_a_tree_that_cannot_stay_goes_by_the_host(cupy_rig, environ, settings, reason):
    worker = cupy_rig.serve(environ, **settings)
    (peer,), events = parties(cupy_rig, worker, 1), cupy_rig.subscribe(worker)
    ref = peer("client.put(make_tree(kit.array)).to_map()")
    assert ref["device"] == "cpu" and transfers(events, 1) == [f"fallback export {reason}"]
    assert peer(f"tree = client.get({ref}); is_right(tree, kit.read)")
    assert peer("kit.address(tree['x']) == kit.address(tree['tied'])")
    assert is_right_on_host(cupy_rig.connect(worker).get(ref, framework="numpy"))


def test_other_readers_get_the_same_bytes_and_nothing_of_earlier_tenants(one_standin, tmp_path):
    worker = one_standin.serve()
    producer, observer = one_standin.peer(worker), one_standin.connect(worker)
    producer("kit.fill(kit.open(client.empty(8 << 20, 'u1', device='cuda')), 0xEE)")
    becomes_empty(observer)
    ref = producer(
        "client.put({k: kit.array(np.arange(n, dtype='u1')) for k, n in zip('ab', (3, 9))}).ref"
    )
    plain = one_standin.connect(worker, enabled=False)
    assert plain.get(ref, framework="numpy")["b"].tolist() == list(range(9))
    flat = bytes(LowLevel(plain).load(ref, lambda data: data.buffers[0]))
    assert sum(flat[:4096]) == sum(range(3)) + sum(range(9))
    assert cli("get", "--endpoint", worker.endpoint, ref, "-o", tmp_path / "t.npz").returncode == 0
    assert np.load(tmp_path / "t.npz")["a"].tolist() == [0, 1, 2]


def test_random_trees_come_back(one_standin):
    peer = one_standin.peer(one_standin.serve())
    seeds = random.Random(19).sample(range(1000), 30)
    assert (
        peer(f"""
        import random
        def comes_back(seed):
            rng = random.Random(seed)
            sizes = [rng.choice([0, 1, 5, 300, 30_000]) for _ in range(rng.choice([1, 4, 300]) )]
            bases = [np.arange(n * 3, dtype=rng.choice('bhfd')).reshape(n, 3) for n in sizes]
            on_gpu, picks = [*map(kit.array, bases)], []
            for _ in range(len(bases) + 5):
                n, start = rng.randrange(len(bases)), rng.randrange(4)
                index = rng.choice([np.s_[:], np.s_[start:], np.s_[start:50:2], np.s_[:9, ::-1]])
                picks.append((n, index, rng.random() < 0.3, rng.random() < 0.8))
            def leaf(arrays, n, index, turns):
                return arrays[n][index].T if turns else arrays[n][index]
            tree = [leaf(on_gpu if is_on_gpu else bases, *rest) for *rest, is_on_gpu in picks]
            got = client.get(client.put(tree), framework='numpy', take=True)
            pairs = zip(got, picks, strict=True)
            return all(np.array_equal(a, leaf(bases, *p[:3])) for a, p in pairs)
        [seed for seed in {seeds} if not comes_back(seed)]
    """)
        == []
    )


@pytest.mark.parametrize("enabled", [True, False])
def test_through_a_channel(cupy_rig, enabled):
    worker = cupy_rig.serve()
    (sender,), (receiver,) = (
        parties(cupy_rig, worker, 1),
        parties(cupy_rig, worker, 1, enabled=enabled),
    )
    sender("c = client.channel('c'); [c.send(make_tree(kit.array)) for _ in range(2)]")
    assert receiver("c = client.channel('c'); tree = c.receive(); is_right(tree, kit.read)")
    assert receiver("""
        tree['host'][:] = 5
        try:
            with c.claim() as tree:
                kit.fill(tree['x'], 0); kit.synchronize(); tree['host'][:] = 5
                raise KeyError
        except KeyError: del tree
        is_right(c.receive(), kit.read)
    """)
    becomes_empty(cupy_rig.connect(worker))


def test_in_a_cache_and_in_records(cupy_rig):
    (peer,) = parties(cupy_rig, cupy_rig.serve(), 1)
    peer(
        "cache = client.cache('c'); cache['tree'] = make_tree(kit.array)\n"
        "cache['x'] = kit.array(np.arange(3))"
    )
    assert peer("is_right(cache['tree'], kit.read), kit.read(cache['x']).tolist()") == (
        True,
        [0, 1, 2],
    )
    assert peer(
        "is_right(client.get(client.put(bridge.Records([make_tree(kit.array)])))[0], kit.read)"
    )
    assert peer("client.get(client.put([kit.array(np.zeros((0, 2)))]))[0].shape") == (0, 2)


def test_a_persisted_tree_outlasts_the_worker_and_the_service(cupy_rig, tmp_path):
    options = {"data_dir": str(tmp_path / "data"), "capacity": "32MiB"}
    worker = cupy_rig.serve(**options)
    (peer,) = parties(cupy_rig, worker, 1)
    peer("tree = client.get_or_put('tree', lambda: make_tree(kit.array), persist=True)")
    peer("client.put(kit.array(np.arange(5 << 20, dtype='i4')), name='x', persist=True); None")
    assert device_bytes(cupy_rig.connect(worker)) > 20 * MiB
    name, text = peer("attempt(client.put, kit.array(np.zeros(5 << 20)), name='x', persist=True)")
    assert name == "TooLarge" and "come back through an arena" in text
    check = "is_right(client.get('tree'), kit.read), int(kit.read(client.get('x'))[-1])"
    peer("del tree")
    crash(worker)
    assert peer(check) == (True, (5 << 20) - 1)
    worker.stop()
    (peer,) = parties(cupy_rig, cupy_rig.serve(**options), 1)
    assert peer(check) == (True, (5 << 20) - 1)


MODEL = """
    from bridge.integrations.torch import load_module, put_module
    torch = kit.torch
    def build(device='cpu'):
        torch.manual_seed(0)
        with torch.device(device):
            model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
            model.register_buffer('steps', torch.arange(5).bfloat16(), persistent=False)
        model[2].weight = model[0].weight
        return model
    def on_gpu():
        return build()._apply(lambda x: x.cuda())
    def is_right(model):
        def tensors(own): return [*own.parameters(), *own.buffers()]
        pairs = zip(tensors(model), tensors(build()), strict=True)
        is_tied = model[2].weight is model[0].weight
        return is_tied and all(a.is_cuda and torch.equal(a.detach().cpu(), b) for a, b in pairs)
"""


def test_processes_share_a_models_weights(any_torch_rig):
    worker = any_torch_rig.serve(allow_fallback=False)
    owner, reader = (any_torch_rig.peer(worker, pickle=True) for _ in range(2))
    observer = any_torch_rig.connect(worker)
    owner(MODEL)
    reader(MODEL)
    owner("put_module(client, on_gpu(), 'model'); None")
    one_copy = device_bytes(observer)
    assert reader("model = load_module(client, build('meta'), 'model'); is_right(model)")
    assert owner("whole = client.get_or_put('whole', on_gpu); is_right(whole)")
    assert reader("whole = client.get_or_put('whole', on_gpu); is_right(whole)")
    assert 720_000 < one_copy < 800_000 and device_bytes(observer) == 2 * one_copy
    assert observer.stats().used_bytes < 64 << 10


@pytest.mark.parametrize("result", ["weights()", "{'w': weights()}", "Holder(weights())"])
def test_a_memoized_result_is_copied_for_each_caller_unless_it_is_readonly(tree_rig, result):
    peer = tree_rig.peer(tree_rig.serve())
    peer(f"""
        class Holder:
            def __init__(self, w): self.w = w
            def __getitem__(self, _): return self.w
        def weights(): return kit.array(np.full(1 << 16, 7, np.uint8))
        def build(): return {result}
        def part(result): return result if {result == "weights()"} else result['w']
        own, shared = (
            bridge.memoize(build, client=client, ignore='kit', readonly=readonly)
            for readonly in (False, True)
        )
        first, second = part(own()), part(own())
        kit.fill(first, 9); kit.synchronize()
    """)
    values = "[np.unique(kit.read(x)).tolist() for x in (first, second, part(own()))]"
    assert peer(values) == [[9], [7], [7]]
    assert peer("a, b = part(shared()), part(shared()); kit.address(a) == kit.address(b)")
    assert peer("own.stats().misses") == 1
