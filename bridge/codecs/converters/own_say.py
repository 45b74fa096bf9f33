"""Tells whether a class has said how its objects are to be pickled.

Its raw attributes are then not its value. They may have a descriptor's number, or a cache.
"""

import copyreg

from bridge.codecs.converters.instances import BASES, can_be_made

_HOOKS = frozenset(
    {
        "__getnewargs__",
        "__getnewargs_ex__",
        "__getstate__",
        "__reduce__",
        "__reduce_ex__",
        "__setstate__",
    }
)
# Their hooks only hand an object's items and attributes to pickle.
_PLAIN_MODULES = frozenset(
    {
        "collections",
        "dataclasses",
        "transformers.feature_extraction_utils",
        "transformers.tokenization_utils_base",
        "transformers.utils.generic",
    }
)


def of(kind: type) -> str | None:
    """Names the way in which it has, if it has."""
    if kind in copyreg.dispatch_table:
        return "a reducer in copyreg"
    for owner in kind.__mro__:
        if owner is object or owner in BASES:
            continue
        for hook in _HOOKS.intersection(vars(owner)):
            # A named tuple and a frozen dataclass are given methods by the module that makes them.
            author = getattr(vars(owner)[hook], "__module__", None) or owner.__module__
            if author not in _PLAIN_MODULES:
                return f"its own {hook}"
    return None


def is_raw(kind: type) -> bool:
    """Whether an object may be made again from its raw contents and attributes."""
    return kind is not object and can_be_made(kind) and not of(kind)
