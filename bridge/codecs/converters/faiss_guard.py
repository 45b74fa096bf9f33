"""Makes a change to a shared FAISS index raise, where FAISS itself would abort the process.

A change can reach an index through a wrapper or a part of it, so guarding the one object is not
enough. But each of FAISS's Python calls ends in a function of its compiled module, and those that
change an index are wrapped here. They pass any other index through as it is.
"""

import re
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import faiss

from bridge._native import Region
from bridge.codecs.converters import faiss_parts
from bridge.errors import BadRequest

_CLASSES = r"(Index\w*|\w*InvertedLists|HNSW|DirectMap|ThreadedIndex\w*)"
_METHODS = (
    r"(add(?!_shard|_replica|_sub_index|Index|_callback)|train(?!_encoder_num)|remove_ids|reset"
    r"|merge_|update|permute_|resize|replace_invlists|copy_subset_to|transfer_to|flip_to|link_"
    r"|init_level_0|shrink_|reorder_|fill_with|clear_neighbor|set_nb_neighbors|prepare_level)"
)
_FUNCTIONS = (
    r"merge_into|set_invlist_range|hnsw_add_|ivf_residual_add_|new_SlidingIndexWindow"
    r"|Clustering_train|Cloner_clone_Index"
)
_CHANGES_AN_INDEX = re.compile(f"{_CLASSES}_{_METHODS}|{_FUNCTIONS}")
_NEEDS_OWN_VECTOR = re.compile(r"MaybeOwnedVector[A-Za-z0-9]+_(clear|push_back|resize|swap)$")
_READS_AN_ITEM = re.compile(r"MaybeOwnedVector[A-Za-z0-9]+_at$")
_CLONES = ("clone_index", "clone_binary_index")

_shared: set[int] = set()  # the addresses of the parts of shared indexes
# Those of indexes that others have come to own. They may have been freed, and used again.
_handed_over: set[int] = set()
_kept: list[Region] = []


def guard(index: Any, memory: Region) -> None:
    """For as long as the index lasts, its memory does, and nothing changes it."""
    _wrap_functions()
    addresses = {int(part.this) for part in faiss_parts.parts_of(index)}
    _shared.update(addresses)
    finalizer = weakref.finalize(index, _release, index.this, addresses, memory)
    finalizer.atexit = False


def _release(native: Any, addresses: set[int], memory: Region) -> None:
    """FAISS frees the index after this, as `native` is dropped."""
    if not native.own():  # another index has been made its owner, and nothing tells when that goes
        _handed_over.update(addresses)
        _kept.append(memory)
    _shared.difference_update(addresses)


def _is_shared(x: Any) -> bool:
    if not ((_shared or _handed_over) and hasattr(x, "this")):
        return False
    return any(map(_is_shared_part, faiss_parts.parts_of(x)))


def _is_shared_part(part: Any) -> bool:
    address = int(part.this)
    return address in _shared or (address in _handed_over and faiss_parts.has_views(part))


def _refusal() -> BadRequest:
    return BadRequest(
        "this FAISS index is in shared memory, where it cannot be changed: "
        "change faiss.clone_index(index), which is a private copy, and put that"
    )


def _refusing_shared(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if any(map(_is_shared, arguments)):
            raise _refusal()
        return function(*arguments)

    return call


def _refusing_views(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        if not all(getattr(argument, "is_owned", True) for argument in arguments):
            raise _refusal()
        return function(*arguments)

    return call


def _reading_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """FAISS aborts even for this."""

    def at(vector: Any, position: int) -> Any:
        if getattr(vector, "is_owned", True):
            return function(vector, position)
        return faiss.rev_swig_ptr(vector.data(), vector.size())[position].item()

    return at


def _copying_shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """FAISS's own clone would point into memory that may be freed before it."""

    def clone(index: Any) -> Any:
        return faiss_parts.private_copy(index) if _is_shared(index) else function(index)

    return clone


@cache
def _wrap_functions() -> None:
    wrapper = faiss.Index.__module__  # which differs with the processor, as faiss.swigfaiss_avx2
    compiled = getattr(sys.modules[wrapper], "_" + wrapper.rpartition(".")[2])
    for name, function in list(vars(compiled).items()):
        if name in _CLONES:
            setattr(compiled, name, _copying_shared(function))
        elif _READS_AN_ITEM.match(name):
            setattr(compiled, name, _reading_views(function))
        elif _NEEDS_OWN_VECTOR.match(name):
            setattr(compiled, name, _refusing_views(function))
        elif _CHANGES_AN_INDEX.match(name) and not name.endswith(("_get", "_set")):
            setattr(compiled, name, _refusing_shared(function))
