import gc
import warnings

import numpy as np
import pytest

import bridge
from tests.support.common import MiB, eventually
from tests.support.observe import churn, is_empty
from tests.support.values import through

faiss = pytest.importorskip("faiss")
usearch = pytest.importorskip("usearch.index")

VECTORS = np.random.default_rng(0).random((2000, 16), np.float32)
FACTORIES = [
    "Flat",
    "HNSW8",
    "HNSW8_PQ4x4",
    "IVF8,Flat",
    "IVF8_HNSW4,SQ8",
    "IVF8,PQ4x4",
    "IVF8,PQ4x4fs",
    "PQ4x4",
    "IDMap2,Flat",
    "PCA8,IVF8,PQ4x4,RFlat",
]


def make(factory):
    index = faiss.index_factory(16, factory)
    index.train(VECTORS)
    if factory.startswith("IDMap"):
        index.add_with_ids(VECTORS, np.arange(2000) * 3)
    else:
        index.add(VECTORS)
    return index


def assert_same_results(index, original, queries=VECTORS[:50]):
    assert isinstance(index, type(original))
    np.testing.assert_array_equal(index.search(queries, 5), original.search(queries, 5))


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_faiss_index_gives_the_same_results_with_no_pickle(module_worker, strict, factory):
    original = make(factory)
    with bridge.connect(module_worker.endpoint) as client:
        ref = client.put({"index": original})
        assert_same_results(client.get(ref)["index"], original)
        assert_same_results(strict.get(ref, framework="torch")["index"], original)
        assert factory.endswith("fs") or client.footprint(ref).shared_bytes >= 2000 * 2


def test_a_library_is_imported_only_when_a_value_needs_it(own, module_worker, peer):
    reader = peer(module_worker, pickle=True)
    imported = "import sys; sorted({'faiss', 'usearch', 'onnxruntime', 'sklearn'} & {*sys.modules})"
    reader("client.footprint(client.put([object(), bridge.RecordMap({1: 2})])).copied_bytes")
    assert reader(imported) == []
    assert reader(f"client.get({own.put(make('Flat')).ref!r}).ntotal") == 2000
    assert reader(imported) == ["faiss"]


def test_a_binary_and_an_empty_index(own):
    binary, codes = faiss.IndexBinaryFlat(64), VECTORS[:, :2].copy().view(np.uint8)
    binary.add(codes)
    assert_same_results(through(own, binary), binary, codes[:9])
    assert_same_results(through(own, faiss.IndexFlatIP(16)), faiss.IndexFlatIP(16))


def test_settings_that_its_file_lacks_are_kept(own):
    original = make("IVF8,PQ4x4")
    original.nprobe, original.max_codes, original.use_precomputed_table = 4, 20, -1
    original.precompute_table()
    index = through(own, original)
    assert_same_results(index, original)
    assert (index.nprobe, index.max_codes, index.precomputed_table.size()) == (4, 20, 0)


CHANGES = [
    "index.add(x)",
    "index.add_with_ids(x, np.arange(len(x)))",
    "index.add_c(len(x), faiss.swig_ptr(x))",
    "index.reset()",
    "index.train(x)",
    "index.remove_ids(np.arange(9))",
    "index.merge_from(private)",
    "private.merge_from(index)",
    "faiss.merge_into(private, index, False)",
    "index.permute_entries(np.arange(2000)[::-1].copy())",
    "index.storage.add(x)",
    "index.hnsw.reset()",
    "index.hnsw.neighbors.resize(1)",
    "index.index.reset()",
    "index.id_map.push_back(1)",
    "faiss.copy_array_to_vector(np.zeros(4, np.uint8), index.codes)",
    "faiss.extract_index_ivf(index).invlists.resize(0, 0)",
    "faiss.extract_index_ivf(index).quantizer.add(x)",
    "index.make_direct_map(); index.update_vectors(np.arange(len(x)), x)",
    "faiss.IndexPreTransform(index).add(x)",
    "faiss.Clustering(16, 2).train(x, index)",
    "faiss.Cloner().clone_Index(index).reset()",
    "shards = faiss.IndexShards(16); shards.add_shard(index); shards.reset()",
    "faiss.rev_swig_ptr(index.get_xb(), 64)[:] = 0",
    "clone = faiss.clone_index(index); clone.reset()",
    "copy.deepcopy(index).reset()",
]


def test_no_change_crashes_or_reaches_another_reader(own, module_worker, peer):
    changer = peer(module_worker)
    changer("import copy, faiss; x = np.ones((300, 16), np.float32)")
    for factory in ("Flat", "HNSW8", "IVF8,Flat", "PQ4x4", "IDMap2,Flat", "PCA8,IVF8,PQ4x4,RFlat"):
        ref = own.put(original := make(factory))
        errors = changer(f"""
            errors = []
            for change in {CHANGES}:
                index = client.get({ref.ref!r})
                private = faiss.clone_index(index)
                try:
                    exec(change)
                    errors.append(None)
                except Exception as error:
                    errors.append(str(error))
                index.search(x, 1)
            errors
        """)
        assert "faiss.clone_index" in errors[0] and errors[-2:] == [None, None]
        assert_same_results(own.get(ref), original)


def test_its_parts_can_be_read(own):
    index = through(own, make("IDMap2,Flat"))
    assert index.id_map.at(5) == 15 and (index.reconstruct(15) == VECTORS[5]).all()
    index = through(own, original := make("HNSW8"))
    assert index.hnsw.neighbors.at(3) == original.hnsw.neighbors.at(3)


def test_a_clone_can_change_and_outlasts_the_shared_memory(attached):
    original = make("IVF8,Flat")
    original.max_codes = 30
    clone = faiss.clone_index(through(attached, original))
    eventually(lambda: is_empty(attached))
    churn(attached)
    clone.add(VECTORS[:5] + 1)
    original.add(VECTORS[:5] + 1)
    assert_same_results(clone, original)


def test_an_index_that_another_owns_keeps_its_memory(attached):
    index = through(attached, original := make("Flat"))
    owner = faiss.IndexPreTransform(index)
    owner.own_fields, owner.referenced_objects = True, []
    index.this.disown()
    del index
    gc.collect()
    churn(attached, 2000 * 64)
    np.testing.assert_array_equal(owner.search(VECTORS[:9], 3), original.search(VECTORS[:9], 3))


@pytest.mark.parametrize("factory", ["Flat", "HNSW8", "IVF8,Flat"])
def test_it_is_guarded_only_for_as_long_as_its_owner_lasts(attached, factory):
    index = through(attached, make(factory))
    owner = faiss.IndexPreTransform(index)
    owner.own_fields = True
    owner.referenced_objects = []
    index.this.disown()
    del index
    gc.collect()
    with pytest.raises(bridge.BadRequest, match="in shared memory"):
        owner.add(VECTORS)
    del owner
    at_its_addresses = [faiss.index_factory(16, factory) for _ in range(200)]
    for private in at_its_addresses:
        private.reset()


def usearch_index(**options):
    index = usearch.Index(ndim=16, metric="l2sq", dtype="f32", **options)
    index.add(np.arange(2000), VECTORS, threads=1)
    return index


def test_a_usearch_index_keeps_its_settings_and_its_changes_private(own, tmp_path):
    path = tmp_path / "index.usearch"
    original = usearch_index(connectivity=5, expansion_search=7, multi=True, path=path)
    ref = own.put(original)
    index = own.get(ref)
    assert type(index) is usearch.Index and not path.exists()
    assert index.specs == original.specs | {"path": str(path)}
    found, expected = index.search(VECTORS[:50], 5), original.search(VECTORS[:50], 5)
    np.testing.assert_array_equal(found.keys, expected.keys)
    np.testing.assert_array_equal(found.distances, expected.distances)
    with pytest.raises(RuntimeError, match="immutable"):
        index.add(5000, VECTORS[0])
    index.rename(3, 9999)
    index.copy().add(5000, VECTORS[0])
    assert 9999 in index and 3 in own.get(ref)


def test_indexes_persist(serve, tmp_path):
    originals = make("HNSW8"), usearch_index()
    with serve(data_dir=str(tmp_path)) as worker, bridge.connect(worker.endpoint) as client:
        client.put(originals, name="indexes", persist=True)
    with bridge.connect(serve(data_dir=str(tmp_path)).endpoint) as client:
        graph, other = client.get("indexes")
    assert_same_results(graph, originals[0])
    assert other.search(VECTORS[7], 1).keys == [7]


def test_readers_of_a_memoized_index_gain_no_memory(module_worker, peer, tmp_path):
    (tmp_path / "service.py").write_text(
        "import faiss, numpy as np, usearch.index\n"
        "def load():\n"
        "    vectors = np.random.default_rng(0).random((1000, 4096), np.float32)\n"
        "    flat = faiss.IndexFlatL2(4096)\n"
        "    flat.add(vectors)\n"
        "    graph = usearch.index.Index(ndim=4096, dtype='f32', expansion_add=4)\n"
        "    graph.add(np.arange(1000), vectors)\n"
        "    return flat, graph, object()\n"
    )
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import service
        from tests.support.observe import private_bytes
        load = bridge.memoize(client=client)(service.load)
        bridge.memoize(client=client)(lambda: service.faiss.IndexFlatL2(1))()
        before = private_bytes()
        flat, graph, _ = load()
        nearest = flat.search(flat.reconstruct(7)[None], 1)[1].item()
        nearest, len(graph), load.stats().hits, private_bytes() - before
    """
    peer(module_worker)(code)
    *answers, gained = peer(module_worker)(code)
    assert answers == [7, 1000, 1] and gained < 4 * MiB


def test_an_index_or_a_map_that_finds_no_room_is_returned_all_the_same(serve):
    with bridge.connect(serve(capacity="8MiB").endpoint) as client:

        @bridge.memoize(client=client)
        def load():
            index = faiss.IndexFlatL2(16)
            index.add(np.tile(VECTORS, (100, 1)))
            return index, bridge.RecordMap((n, bytes(10_000)) for n in range(2000))

        with pytest.warns(RuntimeWarning, match="so each call builds it"):
            index, table = load()
        assert index.search(VECTORS[7:8], 1)[1] % 2000 == 7 and len(table) == 2000
        eventually(lambda: is_empty(client))


def test_what_faiss_cannot_share_is_told(own):
    index = faiss.IndexIDMap2(faiss.IndexFlatL2(1))
    index.add_with_ids(np.ones((200_000, 1), np.float32), np.arange(200_000))
    with pytest.warns(bridge.FallbackWarning, match="faiss.IndexIDMap2 builds.*IDMap2"):
        through(own, index)


def test_refusals(own, module_worker):
    with pytest.raises(bridge.BadRequest, match=r"mutable: a faiss\.IndexFlat"):
        own.put(make("Flat"), mutable=True)
    with pytest.raises(bridge.UnsupportedType, match="IndexShards"):
        own.put(faiss.IndexShards(16))
    ref = own.put(original := make("HNSW8"))
    with (
        warnings.catch_warnings(action="ignore"),
        bridge.connect(module_worker.endpoint, enabled=False) as unattached,
    ):
        assert_same_results(unattached.get(ref), original)
        with pytest.raises(bridge.UnsupportedType, match="attached"):
            unattached.put(original)
        inline = unattached._connection.requests.inline
        _, copy = inline.fetch(bridge.wire.messages.Import(ref.ref), "disabled")
        with pytest.raises(bridge.UnsupportedType, match="cannot open such a file safely"):
            own.get(inline.send_back(copy))
