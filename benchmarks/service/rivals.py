"""The service of `examples/search` without Bridge. gunicorn imports it beside that example."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import faiss
from sentence_transformers import SentenceTransformer

_service = import_module("service")
_FOLDER = Path(os.environ["CATALOGUE"])


class _Database(Mapping[int, Any]):
    @cached_property
    def _connection(self) -> sqlite3.Connection:
        """Each worker opens its own, after any fork."""
        return sqlite3.connect(_FOLDER / "products.sqlite")

    def __getitem__(self, key: int) -> Any:
        for (text,) in self._connection.execute("select value from entries where key = ?", [key]):
            return json.loads(text)
        raise KeyError(key)

    def __iter__(self) -> Iterator[int]:
        return (key for (key,) in self._connection.execute("select key from entries"))

    def __len__(self) -> int:
        return int(self._connection.execute("select count(*) from entries").fetchone()[0])


def _search(flags: int, products: Mapping[int, Any]) -> Any:
    index = faiss.read_index(str(_FOLDER / "index.faiss"), flags)
    return _service.Search(SentenceTransformer(_service.MODEL, device="cpu"), index, products)


def bare() -> Any:
    """It has imported the libraries, and loads nothing."""
    return _service.Search(None, None, {})


def plain() -> Any:
    return _search(0, dict(_service.read_products(_FOLDER / "products.jsonl")))


def mapped() -> Any:
    return _search(faiss.IO_FLAG_MMAP_IFC, _Database())
