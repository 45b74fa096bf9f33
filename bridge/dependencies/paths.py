"""Picks out the paths from among the strings that a build has."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from bridge.dependencies.libraries import is_library_file

_FEW, _MANY = 64, 4096  # strings
_SAMPLES = 16
_MOST_CHARACTERS = 4096
_FILE_NAME = re.compile(r"[\w./~+=@-]*\w\.[A-Za-z]\w{0,10}")
_PATTERN = re.compile(r"[\w./~+=@-]*\*[\w./~+=@*?-]*")
_QUOTED = re.compile(r"'([^'\n]+\.\w+)'")  # as in a query
_WORD = re.compile(r"\w")
_DEVICES = re.compile(r"/(proc|sys|dev(?!/shm/))(/|$)")


def narrow(strings: list[Any]) -> tuple[Any, ...]:
    """Leaves out of many strings those that are unlikely to be paths."""
    if len(strings) > _FEW:
        strings = [own for own in strings if type(own) is not str or "/" in own or "." in own]
    if len(strings) > _MANY and not _are_files(strings):
        strings = [own for own in strings if type(own) is not str]
    return tuple(strings)


def are_many(strings: Sequence[Any]) -> bool:
    """Of narrowed strings: whether they are too many to look at, and so all count as paths."""
    return len(strings) > _MANY


def _are_files(strings: Sequence[Any]) -> bool:
    return any(map(os.path.isfile, strings[:: len(strings) // _SAMPLES + 1]))


def is_data(path: str) -> bool:
    """False for a device, and for what belongs to a library."""
    return not (_DEVICES.match(path) or is_library_file(path))


def is_pattern(path: str) -> bool:
    return _PATTERN.fullmatch(path) is not None and _WORD.search(path) is not None


def paths_among(strings: Sequence[Any]) -> list[str]:
    """Those that exist, and those that look like a file which may yet come to exist."""
    if are_many(strings):
        return [os.fspath(own) for own in strings]
    found = (path for own in dict.fromkeys(strings) for path in _paths_in(own))
    return [path for path in dict.fromkeys(found) if is_data(path) and not _is_everybodys(path)]


def _paths_in(value: str | PurePath) -> Iterator[str]:
    text = os.fspath(value)
    if len(text) > _MOST_CHARACTERS or "\0" in text or "://" in text:
        return
    path = os.path.expanduser(text) if text.startswith("~/") else text
    looks_like_one = isinstance(value, PurePath) or _FILE_NAME.fullmatch(text) or is_pattern(text)
    if looks_like_one or (_WORD.search(text) and os.path.exists(path)):
        yield path
    elif "'" in text:
        for quoted in _QUOTED.findall(text):
            yield from _paths_in(quoted)
    elif _WORD.search(folder := os.path.dirname(path)) and os.path.isdir(folder):
        yield folder  # the start of a path that is being put together


def _is_everybodys(path: str) -> bool:
    """Whether it is a folder that all sorts of programs write to."""
    common = "/", "/tmp", "/var/tmp", tempfile.gettempdir(), os.path.expanduser("~")
    return os.path.normpath(path) in common


def within_program(folder: str, sources: Iterable[str], strings: Iterable[Any]) -> list[str]:
    """Of a folder that has the program itself, the parts that the build names.

    The rest has logs, outputs and other programs. For any other folder, this gives none.
    """
    prefix = os.path.join(os.path.abspath(folder), "")
    if not any(source.startswith(prefix) for source in sources):
        return []
    names = (own.lstrip("/") for own in strings if type(own) is str and _WORD.search(own))
    joined = (os.path.join(folder, name) for name in dict.fromkeys(names))
    return [path for path in joined if os.path.exists(path) or is_pattern(path)]
