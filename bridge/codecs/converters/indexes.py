"""What search indexes have in common: each is stored as the file that its library would write."""

from typing import Any

from bridge._native import Region
from bridge.codecs.copies.footprint import CopiedPart
from bridge.codecs.interface import Reading, Writing, require, unshareable
from bridge.common.display import type_name
from bridge.errors import UnsupportedType
from bridge.tensors.sources import is_a

_MOST_OVERHEAD = 0.1  # of what an index shares, in tables that its library builds for each reader


def is_index(x: Any) -> bool:
    """Not an object of the user's own subclass, which may be more than its file."""
    package = str(type(x).__module__).partition(".")[0]
    if package == "faiss":
        return is_a(x, "faiss", "Index") or is_a(x, "faiss", "IndexBinary")
    return package == "usearch" and is_a(x, "usearch.index", "Index")


def check_writer(x: Any, writing: Writing) -> None:
    what = f"a {type_name(type(x))}"
    if writing.mutable:
        raise unshareable(what)
    if not writing.context.can_pass_pickles:
        raise UnsupportedType(
            f"{what} can be put only by a client that is attached, since a reader could not tell "
            "it from a file that would crash it: put the bytes of its file, and load those"
        )


def memory_of(data: Any, reading: Reading) -> Region:
    """Its library trusts these bytes, and may write to them."""
    require(type(data) is Region, "an index is no bytes")
    if reading.is_unchecked:
        raise UnsupportedType(
            "the value has a search index from a client that was not attached, and its library "
            "cannot open such a file safely"
        )
    return reading.context.private(data)


def tables_part(index: Any, size_bytes: int, shared_bytes: int, remedy: str) -> CopiedPart:
    name = f"what a {type_name(type(index))} builds for itself"
    return CopiedPart(name, size_bytes, remedy, size_bytes <= _MOST_OVERHEAD * shared_bytes)
