"""The search service's own work, which knows nothing of Bridge."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import faiss
import torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

# Each worker is one of several on the machine.
torch.set_num_threads(1)
faiss.omp_set_num_threads(1)


def read_products(path: Path) -> Iterator[tuple[int, Any]]:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            product = json.loads(line)
            yield product["id"], product


class Search:
    """A WSGI application. `/?q=red+chair` searches, and `/?id=7&id=9` gives those products."""

    def __init__(self, model: Any, index: Any, products: Mapping[int, Any]) -> None:
        self.model = model
        self.index = index
        self.products = products

    def nearest(self, text: str) -> list[int]:
        vectors = self.model.encode([text], normalize_embeddings=True)
        _, labels = self.index.search(vectors, 10)
        return list(labels[0].tolist())

    def __call__(self, request: dict[str, Any], respond: Callable[..., Any]) -> list[bytes]:
        query = parse_qs(request["QUERY_STRING"])
        ids = [int(text) for text in query.get("id", []) if text.isdecimal()]
        for text in query.get("q", []):
            ids += self.nearest(text)
        found = [self.products.get(number) for number in ids]
        answer = {"worker": os.getpid(), "products": [*filter(None, found)]}
        respond("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(answer).encode()]
