"""The libraries that keep a model in memory of their own, and have no way to use another's."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

SERVE_IT = "load it in one process that answers the others' requests (see channel.request)"

# As measured with the tokenizers of BERT, GPT-2 and XLM-RoBERTa
_TOKEN_BYTES = 260
_UNIGRAM_TOKEN_BYTES = 1150


class Copier(NamedTuple):
    module: str
    class_name: str
    library: str
    size_of: Callable[[Any], int]
    pickles_arrays: bool = False  # so its pickle's buffers are about that size

    @property
    def remedy(self) -> str:
        return f"{self.library} cannot use shared memory for that, so {SERVE_IT}"


def _tree_bytes(tree: Any) -> int:
    state = tree.__getstate__()  # its arrays are views of the tree's own memory
    return int(state["nodes"].nbytes + state["values"].nbytes)


def _hnswlib_bytes(index: Any) -> int:
    links = 2 * index.M + 3  # with their count, and the label
    return int(index.element_count * 4 * (index.dim + links))


def _tokenizer_bytes(tokenizer: Any) -> int:
    is_unigram = type(tokenizer.model).__name__ == "Unigram"
    token_bytes = _UNIGRAM_TOKEN_BYTES if is_unigram else _TOKEN_BYTES
    return int(tokenizer.get_vocab_size(with_added_tokens=False) * token_bytes)


_COPIERS = (
    Copier("sklearn.tree._tree", "Tree", "scikit-learn", _tree_bytes, pickles_arrays=True),
    Copier("hnswlib", "Index", "hnswlib", _hnswlib_bytes, pickles_arrays=True),
    Copier("xgboost.core", "Booster", "XGBoost", lambda model: len(model.save_raw())),
    Copier("lightgbm.basic", "Booster", "LightGBM", lambda model: len(model.model_to_string())),
    Copier("tokenizers", "Tokenizer", "tokenizers", _tokenizer_bytes),
)


def loaded_copiers() -> dict[type, Copier]:
    """By class, those of the libraries that this process has imported."""
    found = {}
    for copier in _COPIERS:
        kind = getattr(sys.modules.get(copier.module), copier.class_name, None)
        if isinstance(kind, type):
            found[kind] = copier
    return found
