"""Searching a shared index, and a private one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
from usearch.index import Index

import bridge
from benchmarks.service.private import gain_mib
from benchmarks.service.turns import in_turns
from benchmarks.tables import markdown
from bridge.tensors.sources import Array

_WIDTH = 128
_QUERIES = {"Flat": 10, "HNSW16": 1000, "IVF256,Flat": 100, "IVF128,PQ16": 200, "usearch": 1000}


def _build(kind: str, vectors: Array) -> Any:
    if kind == "usearch":
        graph = Index(ndim=_WIDTH, metric="l2sq", dtype="f32", expansion_add=40)
        graph.add(np.arange(len(vectors)), vectors)
        return graph
    faiss.omp_set_num_threads(2)
    index = faiss.index_factory(_WIDTH, kind + "np" * ("PQ" in kind))
    index.train(vectors[:20_000])
    index.add(vectors)
    if kind.startswith("IVF"):
        index.nprobe = 8
    faiss.omp_set_num_threads(1)
    return index


def _loaded(index: Any) -> Any:
    """As a process would have it from its file."""
    if isinstance(index, Index):
        return Index.restore(index.save())
    return faiss.deserialize_index(faiss.serialize_index(index))


def _search(index: Any, queries: Array) -> None:
    """One at a time, as a service gets them."""
    search = partial(index.search, threads=1) if isinstance(index, Index) else index.search
    for query in queries:
        search(query[None], 10)


def _reader(endpoint: str, name: str) -> Callable[[], Any]:
    client = bridge.connect(endpoint)
    client.get(client.put(faiss.IndexFlatL2(1)))
    return partial(client.get, name)


def table(scale: float) -> str:
    random = np.random.default_rng(0)
    vectors = random.standard_normal((max(int(200_000 * scale), 10_000), _WIDTH), np.float32)
    rows = []
    with bridge.serve() as worker, bridge.connect(worker.endpoint) as client:
        for kind, count in _QUERIES.items():
            private = _loaded(_build(kind, vectors))
            ref = client.put(private, name="index")
            queries = random.standard_normal((count, _WIDTH), np.float32)
            indexes = {"private": private, "shared": client.get(ref)}
            turns = {label: partial(_search, index, queries) for label, index in indexes.items()}
            times = in_turns(turns, 61)
            rows.append(
                [
                    kind if kind == "usearch" else f"FAISS `{kind}`",
                    f"{ref.bytes / (1 << 20):.0f} MiB",
                    gain_mib(_reader, worker.endpoint, "index"),
                    f"{times.median('shared') / count * 1e6:,.0f} µs",
                    f"{times.ratio('shared', 'private'):.2f}",
                ]
            )
    headings = ["Index", "Size", "Private in a reader", "A search", "Times a private one's"]
    return markdown(headings, rows)
