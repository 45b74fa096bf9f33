"""The time zones of pytz and dateutil, which pandas uses."""

from importlib import import_module
from typing import Any

from bridge.codecs.interface import Annotated, Reading, Writing, require
from bridge.errors import UnsupportedType


def split(x: Any, _: Writing) -> Annotated | None:
    if not hasattr(x, "utcoffset"):
        return None
    if type(x).__module__.startswith("pytz"):
        if x.zone is None:
            return Annotated("pytz.offset", int(x.utcoffset(None).total_seconds()) // 60)
        # An object of a zone with summer time stands for one of the zone's offsets.
        return Annotated("pytz.zone", x.zone, x.__reduce__()[1][1:])
    kind = type(x).__name__
    if kind in ("tzutc", "tzlocal"):
        return Annotated(f"dateutil.{kind}", None)
    if kind == "tzoffset":
        return Annotated("dateutil.tzoffset", x.utcoffset(None), x.tzname(None))
    key = getattr(x, "_filename", "").rpartition("zoneinfo/")[2]
    if not key or import_module("dateutil.tz").gettz(key) != x:
        raise UnsupportedType(f"{x!r} has no name in the time zone database: use a ZoneInfo")
    return Annotated("dateutil.zone", key)


def _pytz_zone(key: str, offset: Any, _: Reading) -> Any:
    return import_module("pytz")._p(key, *offset)


def _dateutil_zone(key: str, _: Any, __: Reading) -> Any:
    require(key[0].isalpha() and ".." not in key, "a time zone's name is a path")
    if (zone := import_module("dateutil.tz").gettz(key)) is None:
        raise UnsupportedType(f"this machine lacks the time zone {key[:80]!r}")
    return zone


REBUILDERS = {
    "pytz.offset": lambda minutes, *_: import_module("pytz").FixedOffset(minutes),
    "pytz.zone": _pytz_zone,
    "dateutil.tzutc": lambda *_: import_module("dateutil.tz").tzutc(),
    "dateutil.tzlocal": lambda *_: import_module("dateutil.tz").tzlocal(),
    "dateutil.tzoffset": lambda x, name, _: import_module("dateutil.tz").tzoffset(name, x),
    "dateutil.zone": _dateutil_zone,
}
