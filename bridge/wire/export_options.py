"""What an export's caller says about its handle, checked and encoded."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from bridge._native import ExportOptions
from bridge.errors import BadRequest
from bridge.ref import check_handle_name
from bridge.wire.descriptor import Details, encode
from bridge.wire.limits import MAX_DETAILS_BYTES, MAX_METADATA_DEPTH

DEFAULT_OWNER = Details().owner


def make_options(
    owner: object = DEFAULT_OWNER,
    metadata: object = None,
    name: object = None,
    ttl_s: float | None = None,
    transient: bool = False,
    producer: int = 0,
) -> ExportOptions:
    """A `transient` handle is about to be sent or named, and ends with its producer if it is not.

    `producer` is an attached client's session, if the handle is to count as that client's.
    """
    if not isinstance(owner, str):
        raise BadRequest(f"owner: expected a string, got {type(owner).__name__}")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise BadRequest(f"metadata: expected a dict, got {type(metadata).__name__}")
    owner, values = str(owner), _plain(metadata, "metadata", 0) if metadata else {}
    name = None if name is None else check_handle_name(name)
    try:
        details = encode(Details(owner, values))
    except UnicodeError as error:
        raise BadRequest(f"owner and metadata must be valid Unicode: {error}") from None
    if len(details) > MAX_DETAILS_BYTES:
        raise BadRequest(
            f"metadata: takes {len(details)} bytes, and the limit is {MAX_DETAILS_BYTES}; "
            "export large values as handles of their own"
        )
    layout = encode({} if name is None else {"name": name})
    ttl_s = None if ttl_s is None else _check_ttl(ttl_s)
    transient = transient or name is not None
    return ExportOptions(owner, values, name, layout, details, ttl_s, transient, producer)


def _plain(value: Any, path: str, depth: int) -> Any:
    """A copy of `value` made of JSON types only."""
    if depth > MAX_METADATA_DEPTH:
        raise BadRequest(f"metadata: nested deeper than {MAX_METADATA_DEPTH} levels")
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # a framework's scalar
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 64:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise BadRequest(f"{path}: keys must be strings")
        return {
            str.__str__(key): _plain(item, f"{path}[{key[:40]!r}]", depth + 1)
            for key, item in value.items()
        }
    found = value if isinstance(value, float) else type(value).__name__
    raise BadRequest(
        f"{path}: expected a JSON value (string, finite number of up to 64 bits, bool, None, "
        f"list or dict), got {found}"
    )


def _check_ttl(ttl_s: float) -> float | None:
    if isinstance(ttl_s, bool) or not isinstance(ttl_s, numbers.Real) or not ttl_s >= 0:
        raise BadRequest(f"ttl_s: expected seconds, zero or more, got {ttl_s!r}")
    return None if math.isinf(ttl_s) else float(ttl_s)


PLAIN_OPTIONS = make_options()
ITEM_OPTIONS = make_options(transient=True)  # for an item of a channel
