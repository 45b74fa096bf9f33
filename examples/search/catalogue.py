"""Makes up a shop's products and their index: `python catalogue.py FOLDER [COUNT]`."""

import json
import sys
from itertools import product
from pathlib import Path

import faiss
import numpy as np
from sentence_transformers import SentenceTransformer
from service import MODEL

COLOURS = ("red", "green", "blue", "black", "white", "yellow")
MATERIALS = ("wooden", "steel", "glass", "leather", "plastic")
THINGS = ("chair", "table", "lamp", "bicycle", "suitcase", "bottle", "clock", "shelf")
BATCH = 50_000


def write(folder: Path, count: int) -> None:
    """Products of one title get vectors near that title's, which spares embedding each."""
    titles = [" ".join(words) for words in product(COLOURS, MATERIALS, THINGS)]
    embedded = SentenceTransformer(MODEL, device="cpu").encode(titles, normalize_embeddings=True)
    width = embedded.shape[1]
    lists = min(len(titles), count // 40)
    index = faiss.index_factory(width, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "products.jsonl", "w", encoding="utf-8") as lines:
        for first in range(0, count, BATCH):
            ids = np.arange(first, min(first + BATCH, count))
            noise = random.standard_normal((len(ids), width), np.float32) / 200
            vectors = embedded[ids % len(titles)] + noise
            if not index.is_trained:
                index.train(vectors)
            index.add_with_ids(vectors, ids)
            for number in ids.tolist():
                title = titles[number % len(titles)]
                entry = {"id": number, "title": title, "price": 5 + number % 9973 / 100}
                print(json.dumps(entry), file=lines)
    index.nprobe = 2
    faiss.write_index(index, str(folder / "index.faiss"))


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
