"""NumPy dtypes to and from the names in a descriptor."""

from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from bridge.errors import BadRequest, UnsupportedType
from bridge.wire import dtypes
from bridge.wire.dtypes import Field

Fields = tuple[Field, ...] | None

_BITS_OF = "bits_of"


def describe(dtype: np.dtype[Any]) -> tuple[str, Fields]:
    if dtype.names is None or dtype.hasobject:
        return _name_of(dtype), None
    assert dtype.fields is not None
    members = []
    for name in dtype.names:
        member, offset, *titles = dtype.fields[name]
        (base, fields), title = describe(member.base), str(titles[0]) if titles else None
        members.append(
            Field(name, base, offset, member.shape, fields, title, dtype.isalignedstruct)
        )
    return f"|V{dtype.itemsize}", tuple(members)


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether `describe` tells all that there is to it."""
    if dtype.hasobject or dtype.kind == "T" or (dtype.metadata and not bits_of(dtype)):
        return False
    return dtype.fields is None or (
        dtype.type is np.void
        and all(
            is_plain(member.base) and all(isinstance(title, str) for title in titles)
            for member, _, *titles in dtype.fields.values()
        )
    )


def without_records(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A `recarray` changes the type of its dtype's elements."""
    return np.dtype((np.void, dtype)) if dtype.type is np.record else dtype


@lru_cache(maxsize=256)
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.hasobject or dtype.kind == "T":
        raise UnsupportedType(
            f"dtype {dtype} holds pointers, which mean nothing in another process; convert it with "
            "astype to numbers or fixed-width strings, or use to_arrow(pyarrow.array(x))"
        )
    name = str(dtype)
    dtypes.item_bytes(name)  # refuses a name that a reader would not know
    if name != str(resolve(name)) or resolve(name) != dtype:
        raise UnsupportedType(f"dtype {dtype} has no portable name; convert it with astype")
    return name


@lru_cache(maxsize=256)
def resolve(name: str, fields: Fields = None) -> np.dtype[Any]:
    size = dtypes.item_bytes(name)  # never lets a peer's text name an object type
    if fields is not None:
        spec: Any = {
            "names": [field.name for field in fields],
            "formats": [_member(field) for field in fields],
            "offsets": [field.offset for field in fields],
            "titles": [field.title for field in fields],
            "itemsize": size,
            "aligned": any(field.aligned for field in fields),
        }
        try:
            structured: np.dtype[Any] = np.dtype(spec)
        except (TypeError, ValueError) as error:
            raise BadRequest(f"fields: {error}") from None
        return structured
    try:
        return np.dtype(name)
    except TypeError:
        known = getattr(import_module("ml_dtypes"), name, None)
        # What ml_dtypes lacks too, such as pairs of float4, shows as its bits.
        return np.dtype(known) if known else np.dtype(f"V{size}", metadata={_BITS_OF: name})


def bits_of(dtype: np.dtype[Any]) -> str | None:
    """The name of the type that a dtype from `resolve` only stands in for."""
    return dtype.metadata.get(_BITS_OF) if dtype.metadata else None


def _member(field: Field) -> np.dtype[Any]:
    base = resolve(field.dtype, field.fields)
    return np.dtype((base, field.shape)) if field.shape else base


def parse(dtype: Any) -> tuple[str, Fields]:
    """Read a caller's dtype: a name, or a NumPy, PyTorch or JAX type."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str) and dtype in dtypes.DLPACK_TYPES:
        return dtype, None
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedType(f"dtype: expected one such as 'float32', got {dtype!r}") from None
    return describe(parsed)
