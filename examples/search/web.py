"""A search service whose workers share one model, one index and one table of products.

`demo.py` runs it. By hand, run `python catalogue.py FOLDER` here, and then
`CATALOGUE=FOLDER gunicorn --workers 4 --timeout 300 'web:create()'`.
"""

import os
import warnings
from pathlib import Path
from typing import Any

import faiss
from sentence_transformers import SentenceTransformer
from service import MODEL, Search, read_products

import bridge

# A tokenizer cannot be shared. This one takes under 8 MiB in each worker, which we accept.
warnings.filterwarnings("ignore", ".*tokenizers cannot", bridge.FallbackWarning)


@bridge.memoize
def load_model() -> Any:
    return SentenceTransformer(MODEL, device="cpu")


@bridge.memoize
def load_index(path: Path) -> Any:
    return faiss.read_index(str(path))


@bridge.memoize
def load_products(path: Path) -> bridge.RecordMap[int, Any]:
    return bridge.RecordMap(read_products(path))


def create() -> Search:
    folder = Path(os.environ["CATALOGUE"])
    index = load_index(folder / "index.faiss")
    products = load_products(folder / "products.jsonl")
    return Search(load_model(), index, products)
