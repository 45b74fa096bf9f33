"""A cache's keys. The worker knows only strings and integers, so the others are spelt as JSON."""

import json
import operator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from bridge.errors import BadRequest
from bridge.wire import export_options

Key: TypeAlias = str | int | bytes | PurePath | tuple["Key | None", ...]

_MARK = "\0"  # begins a key that is spelt out
_spell = json.JSONEncoder(separators=(",", ":")).encode


def encode_key(key: Any) -> bytes:
    """As its entry's slot has it."""
    if type(key) is int or (isinstance(key, str) and not key.startswith(_MARK)):
        return export_options.encode_key(key)
    spelt = _as_json(key)
    return export_options.encode_key(spelt if type(spelt) is int else _MARK + _spell(spelt))


def from_listing(listed: str | int) -> Key:
    if isinstance(listed, str) and listed.startswith(_MARK):
        with suppress(ValueError, LookupError, TypeError):  # another client may choose any string
            key: Key = _from_json(json.loads(listed[1:]))
            return key
    return listed


def _as_json(key: Any) -> Any:
    if isinstance(key, str):
        return key
    if isinstance(key, bytes):
        return {"bytes": key.hex()}
    if isinstance(key, PurePath):
        return {"path": str(key)}
    if isinstance(key, tuple):
        return [None if item is None else _as_json(item) for item in key]
    try:
        return int(operator.index(key))
    except TypeError:
        raise BadRequest(
            f"key: expected a str, an int, bytes, a path or a tuple of these, "
            f"got {type(key).__name__}"
        ) from None


def _from_json(spelt: Any) -> Any:
    if isinstance(spelt, list):
        return tuple(map(_from_json, spelt))
    if isinstance(spelt, dict):
        return Path(spelt["path"]) if "path" in spelt else bytes.fromhex(spelt["bytes"])
    return spelt
