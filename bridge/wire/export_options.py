"""What an export's caller says about its handle, checked and encoded."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import msgspec

from bridge._native import ExportOptions
from bridge.errors import BadRequest
from bridge.ref import check_handle_name
from bridge.wire.descriptor import Details, encode
from bridge.wire.limits import MAX_DETAILS_BYTES, MAX_KEY_BYTES, MAX_METADATA_DEPTH

Key = str | int
decode_key = msgspec.msgpack.Decoder(Key).decode
DEFAULT_OWNER = Details().owner


def make_options(
    owner: object = DEFAULT_OWNER,
    metadata: object = None,
    name: object = None,
    ttl_s: float | None = None,
    transient: bool = False,
    producer: int = 0,
    persist: bool | None = None,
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
        details = encode(Details(owner=owner, metadata=values))
    except UnicodeError as error:
        raise BadRequest(f"owner and metadata must be valid Unicode: {error}") from None
    if len(details) > MAX_DETAILS_BYTES:
        raise BadRequest(
            f"metadata: takes {len(details)} bytes, and the limit is {MAX_DETAILS_BYTES}; "
            "export large values as handles of their own"
        )
    ttl_s = None if ttl_s is None else check_ttl(ttl_s)
    if persist and name is None:
        raise BadRequest("persist: needs a name, since ids do not outlast the service")
    if persist and ttl_s not in (None, math.inf):
        raise BadRequest("persist: a persisted value stays until it is closed, so it has no ttl_s")
    layout = encode({"name": name} if name else {})
    transient = transient or name is not None
    persist = None if persist is None else bool(persist)
    return ExportOptions(owner, values, name, layout, details, ttl_s, transient, producer, persist)


def check_data_dir(has_data_dir: bool) -> None:
    if not has_data_dir:
        raise BadRequest("persist: the worker has nowhere to keep it; start it with a data_dir")


def encode_key(key: Any) -> bytes:
    """A cache's key, as its entry's slot has it."""
    try:
        encoded = encode(str.__str__(key) if isinstance(key, str) else int(operator.index(key)))
    except TypeError:
        raise BadRequest(f"key: expected a str or an int, got {type(key).__name__}") from None
    except (OverflowError, UnicodeError):
        raise BadRequest("key: expected valid Unicode, or an int of up to 64 bits") from None
    if len(encoded) > MAX_KEY_BYTES:
        raise BadRequest(f"key: takes {len(encoded)} bytes, and the limit is {MAX_KEY_BYTES}")
    return encoded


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


def check_ttl(ttl_s: float) -> float:
    if isinstance(ttl_s, bool) or not isinstance(ttl_s, numbers.Real) or not ttl_s >= 0:
        raise BadRequest(f"ttl_s: expected seconds, zero or more, got {ttl_s!r}")
    return float(ttl_s)


PLAIN_OPTIONS = make_options()
ITEM_OPTIONS = make_options(transient=True)  # for an item of a channel
