"""Settings, from keywords or flags, then `BRIDGE_*` variables, then a TOML file."""

import codecs
import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from bridge.common.sizes import parse_size, short_size
from bridge.errors import BadRequest

Side = Literal["client", "worker"]

IDLE_EXIT_S = 60.0  # the `idle_exit_s` of a worker that nobody owns

_PASTED = re.compile(r"^```\w* *$|\x1b\[[0-9;]*[mK]", re.MULTILINE)  # code fences and colours
_BEFORE_VALUE = re.compile(r"^[\w\t\xa0 =-]+", re.MULTILINE)


class Switches(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that both sides have. The stricter side wins."""

    enabled: bool = True
    dlpack: bool = True
    arrow: bool = True
    allow_fallback: bool = True
    strict: bool = False
    marks: bool = True


class Settings(Switches, frozen=True, kw_only=True):
    endpoint: str | None = None
    timeout_s: float | None = 30.0
    capacity: int | None = None  # half the memory that the cgroup or host allows
    device_capacity: int | None = None  # half of each GPU's memory
    max_bytes: int | None = None  # the capacity of the arena that the handle is in
    max_frame_bytes: int = 64 << 20
    orphan_ttl_s: float | None = 300.0
    lease_s: float = 15.0
    idle_exit_s: float | None = None
    max_restarts: int = 60
    listen: str | None = None
    insecure: bool = False
    secret_key: str | None = None
    authorized_keys: str | None = None
    client_key: str | None = None
    worker_key: str | None = None
    reserve: int = 0
    pickle: bool = False
    data_dir: str | None = None
    disk_capacity: int | None = None  # nine tenths of what its disk has room for
    wait_s: float | None = 0.0
    hang_timeout_s: float | None = 60.0
    unused_ttl_s: float | None = 3600.0
    reuse: bool = True


def _flag(value: Any) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "1", "yes", "on"):
        return True
    if text in ("false", "0", "no", "off"):
        return False
    raise ValueError("true or false")


def _seconds(value: Any) -> float | None:
    if value is None or str(value).strip().lower() == "none":
        return None
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError("a number of seconds, zero or more, or 'none' for no limit")
    return None if math.isinf(seconds) else seconds


def _lease(value: Any) -> float:
    seconds = _seconds(value)
    if seconds is None or not 0.1 <= seconds <= 86400:
        raise ValueError("from 0.1 to 86400 seconds")
    return seconds


def _size(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        size = parse_size(value)
        if not least <= size <= 1 << 45:
            raise ValueError(f"a size from {short_size(least)} to 32 TiB")
        return size

    return parse


parse_bytes = _size(1)


def _text(value: Any) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("a string")
    return str(value)


def _path(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(_text(value)))


def _count(value: Any) -> int:
    if not re.fullmatch("[0-9]{1,9}", str(value).strip()):
        raise ValueError("a whole number, zero or more")
    return int(value)


# Each setting's parser, and its side where it has only one.
_SETTINGS: dict[str, tuple[Callable[[Any], Any], Side | None]] = {
    **dict.fromkeys(Switches.__struct_fields__, (_flag, None)),
    "endpoint": (_text, None),
    "timeout_s": (_seconds, "client"),
    "wait_s": (_seconds, "client"),
    "pickle": (_flag, "client"),
    "reuse": (_flag, "client"),
    "data_dir": (_path, "worker"),
    "disk_capacity": (_size(1), "worker"),
    "capacity": (_size(1), "worker"),
    "reserve": (_size(0), "worker"),
    "device_capacity": (_size(1), "worker"),
    "max_bytes": (_size(1), "worker"),
    "max_frame_bytes": (_size(1024), "worker"),
    "orphan_ttl_s": (_seconds, "worker"),
    "unused_ttl_s": (_seconds, "worker"),
    "lease_s": (_lease, "worker"),
    "idle_exit_s": (_seconds, "worker"),
    "max_restarts": (_count, "worker"),
    "hang_timeout_s": (_seconds, "worker"),
    "listen": (_text, "worker"),
    "insecure": (_flag, "worker"),
    "secret_key": (_path, "worker"),
    "authorized_keys": (_path, "worker"),
    "client_key": (_path, "client"),
    "worker_key": (_path, "client"),
}
_VARIABLES = (*_SETTINGS, "config", "runtime_dir")


def load(side: Side, given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """Merge the sources. `given` may name the file as `config`; so may `BRIDGE_CONFIG`."""
    return Settings(**_merge(side, given, environ))


def for_worker_only(config_path: object) -> dict[str, Any]:
    """What this program's variables and file say of the settings that only a worker has."""
    values = _merge("worker", {"config": config_path}, os.environ)
    return {key: value for key, value in values.items() if _SETTINGS[key][1] == "worker"}


def _merge(side: Side, given: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    keywords = dict(given)
    path = keywords.pop("config", None) or environ.get("BRIDGE_CONFIG")
    values = _read_file(path) if path else {}
    values.update(_read_environment(environ))
    for key, value in keywords.items():
        parse, owner = _lookup(key, "")
        if owner not in (None, side):
            call = "bridge.serve" if owner == "worker" else "bridge.connect"
            raise BadRequest(f"{key} is a setting of the {owner}: pass it to {call}")
        if value is not None or parse is _seconds:
            values[key] = _parse(key, value, key)
    return values


def _lookup(key: str, where: str) -> tuple[Callable[[Any], Any], Side | None]:
    if key not in _SETTINGS:
        (nearest,) = difflib.get_close_matches(key.strip().lower(), _SETTINGS, n=1, cutoff=0)
        raise BadRequest(f"{where}unknown setting {key!r}; the nearest valid one is {nearest!r}")
    return _SETTINGS[key]


def _parse(key: str, value: Any, label: str) -> Any:
    try:
        return _SETTINGS[key][0](value)
    except ValueError as error:
        raise BadRequest(f"{label}: expected {error}, got {value!r}") from None


def _read_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for name, text in environ.items():
        key = name.removeprefix("BRIDGE_").lower()
        if not name.startswith("BRIDGE_") or not text.strip():
            continue
        if key in _SETTINGS:
            values[key] = _parse(key, text, name)
        # Other software uses this prefix too, so only a near miss counts as a mistake.
        elif key not in _VARIABLES and (
            near := difflib.get_close_matches(key, _VARIABLES, n=1, cutoff=0.8)
        ):
            raise BadRequest(
                f"unknown setting {name}; the nearest valid one is BRIDGE_{near[0].upper()}"
            )
    return values


def _read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        table = tomllib.loads(text := read_text(path, "config"))
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        raise BadRequest(f"{path}: not valid TOML: {error}: {line[:200]!r}") from None
    for key, value in table.items():
        if isinstance(value, dict):
            raise BadRequest(f"{path}: settings go at the top level, not under [{key!r}]")
        if _lookup(key, f"{path}: ")[0] is _path and isinstance(value, str):
            table[key] = Path(path).expanduser().parent / os.path.expanduser(value)
    return {key: _parse(key, value, f"{path}: {key}") for key, value in table.items()}


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """Accept what editors leave, and what comes along when text is pasted."""
    try:
        data = Path(path).expanduser().read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise BadRequest(f"{path}: cannot read the {what} file: {error.strerror}") from None
    except UnicodeError as error:
        raise BadRequest(f"{path}: save the {what} file as UTF-8: {error}") from None
    text = _PASTED.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return _BEFORE_VALUE.sub(lambda found: found[0].replace("\xa0", " "), text)
