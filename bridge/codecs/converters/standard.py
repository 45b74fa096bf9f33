"""The standard library's everyday types."""

import os
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from types import EllipsisType, MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from bridge.codecs.interface import Annotated, Reading, Rebuild, require
from bridge.errors import UnsupportedType
from bridge.ref import Ref

SPLITTERS: dict[type, Callable[[Any], Annotated]] = {}
REBUILDERS: dict[str, Rebuild] = {}

_MICROSECOND = timedelta(microseconds=1)
# A reader will call a defaultdict's factory, so the data may name only one of these.
_FACTORIES = {
    kind.__name__: kind
    for kind in (bool, bytes, complex, dict, float, frozenset, int, list, set, str, tuple)
} | {"Counter": Counter, "OrderedDict": OrderedDict, "deque": deque}


def _add(kind: type, name: str, split: Callable[[Any], Any], rebuild: Callable[..., Any]) -> None:
    """`split` gives the plain value and the detail, and `rebuild` takes them."""
    SPLITTERS[kind] = lambda x: Annotated(name, *split(x))
    REBUILDERS[name] = lambda plain, detail, _: rebuild(plain, detail)


def _add_simple(
    kind: type, name: str, plain: Callable[[Any], Any], rebuild: Callable[[Any], Any] | None = None
) -> None:
    make = rebuild or kind
    SPLITTERS[kind] = lambda x: Annotated(name, plain(x))
    REBUILDERS[name] = lambda plain, _, __: make(plain)


def _split_moment(x: datetime | time) -> tuple[str, Any]:
    return x.isoformat(), (x.tzinfo, x.fold) if x.tzinfo is not None or x.fold else None


def _rebuild_moment(naive: Any, detail: Any) -> Any:
    return naive.replace(tzinfo=detail[0], fold=detail[1]) if detail else naive


def _key_of(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise UnsupportedType("a ZoneInfo that was read from a file has no key: use ZoneInfo(key)")
    return zone.key


def _zone(key: str) -> ZoneInfo:
    try:
        return ZoneInfo(key)
    except ZoneInfoNotFoundError:
        raise UnsupportedType(
            f"this machine lacks the time zone {key[:80]!r}; install tzdata"
        ) from None


def _path_text(path: os.PathLike[str]) -> str | bytes:
    """A file's name need not be Unicode."""
    return text if (text := os.fspath(path)).isprintable() else os.fsencode(text)


def _split_defaults(x: defaultdict[Any, Any]) -> tuple[Any, str | None]:
    name = getattr(x.default_factory, "__name__", None)
    if x.default_factory is not _FACTORIES.get(name or ""):
        raise UnsupportedType(
            "a defaultdict's factory must be a built-in type, such as list or int: put dict(x)"
        )
    return dict(x), name


def _bytearray(plain: Any, _: Any, __: Reading) -> bytearray:
    require(type(plain) is bytes, "a bytearray has no bytes")  # a number would be its size
    return bytearray(plain)


_add_simple(date, "date", date.isoformat, date.fromisoformat)
_add(time, "time", _split_moment, lambda x, more: _rebuild_moment(time.fromisoformat(x), more))
_add(
    datetime,
    "datetime",
    _split_moment,
    lambda x, more: _rebuild_moment(datetime.fromisoformat(x), more),
)
_add_simple(timedelta, "timedelta", lambda x: x // _MICROSECOND, lambda x: x * _MICROSECOND)
_add(
    timezone,
    "timezone",
    lambda x: (x.__getinitargs__()[0], x.__getinitargs__()[1:]),
    lambda offset, name: timezone(offset, *name),
)
_add_simple(ZoneInfo, "zone", _key_of, _zone)
_add_simple(Decimal, "decimal", str)
_add_simple(Fraction, "fraction", Fraction.as_integer_ratio, lambda x: Fraction(x[0], x[1]))
_add(
    UUID,
    "uuid",
    lambda x: (str(x), x.is_safe.value),
    lambda x, safe: UUID(x, is_safe=SafeUUID(safe)),
)
_add_simple(PosixPath, "path", _path_text, lambda x: PosixPath(os.fsdecode(x)))
_add_simple(PurePosixPath, "posix_path", _path_text, lambda x: PurePosixPath(os.fsdecode(x)))
_add_simple(PureWindowsPath, "windows_path", _path_text, lambda x: PureWindowsPath(os.fsdecode(x)))
_add_simple(set, "set", list)
_add_simple(frozenset, "frozenset", list)
_add_simple(bytearray, "bytearray", bytes)
REBUILDERS["bytearray"] = _bytearray
_add_simple(range, "range", lambda x: (x.start, x.stop, x.step), lambda x: range(*x))
_add_simple(slice, "slice", lambda x: (x.start, x.stop, x.step), lambda x: slice(*x))
_add_simple(EllipsisType, "ellipsis", lambda _: "...", lambda _: ...)
_add(deque, "deque", lambda x: (list(x), x.maxlen), deque)
_add(
    defaultdict,
    "defaultdict",
    _split_defaults,
    lambda x, name: defaultdict(name and _FACTORIES[name], x),
)
_add_simple(MappingProxyType, "mappingproxy", dict)
_add_simple(SimpleNamespace, "namespace", vars, lambda x: SimpleNamespace(**x))
_add_simple(Namespace, "arguments", vars, lambda x: Namespace(**x))
_add_simple(Ref, "ref", Ref.to_map, Ref.from_map)

IMMUTABLE = SPLITTERS.keys() - {set, bytearray, deque, defaultdict, SimpleNamespace, Namespace}
