"""Tells installed libraries, which count by their version, from the user's own code."""

import os
import re
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from bridge.dependencies.hashing import digest_of, text_digest

PYTHON = "Python"  # stands for the standard library, and for Bridge

_SITES = {"site-packages", "dist-packages"}
_STANDARD = os.path.join(os.path.dirname(os.__file__ or sysconfig.get_path("stdlib")), "")
_VERSION = re.compile(rb"\nVersion:.*")
_REQUIRED = re.compile(rb"\nRequires-Dist: *([\w.-]++)(?!.*extra *==)")

_own_packages = {"__main__", "__mp_main__"}


def adopt(module_name: str) -> None:
    """An installed package that asks for a build is the user's code, and no library."""
    _own_packages.add(module_name.partition(".")[0])


def library_of(module_name: object, namespace: Mapping[str, Any] | None = None) -> str | None:
    """The name of the library that has this module. None for the user's own.

    `namespace` is the module's, in case it is not loaded under that name.
    """
    package = module_name.partition(".")[0] if isinstance(module_name, str) else ""
    if package in _own_packages:
        return None
    if package == "bridge":
        return PYTHON
    if (module := sys.modules.get(package)) is not None:
        namespace = getattr(module, "__dict__", None)
    location = _location_in(namespace) if namespace else _location_of(package)
    if location is None:
        return PYTHON if package in sys.stdlib_module_names else None
    return _library_at(package, location)


def is_library_file(path: str) -> bool:
    folders = path.split(os.sep)
    for at, folder in enumerate(folders[:-1]):
        if folder in _SITES:
            return folders[at + 1] not in _own_packages
    return path.startswith(_STANDARD)


def version_of(library: str) -> bytes:
    """A digest of its version, and of the versions of what it requires."""
    if library == PYTHON:
        return text_digest(sys.version)
    module = sys.modules.get(library)
    location = _location_in(vars(module)) if module else _location_of(library)
    return _installed_version(library, _site_of(location)) if location else b""


def compiled_file(module_name: object) -> str | None:
    """The file of one of the user's modules that is native code."""
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)) else None


def _location_in(namespace: Mapping[str, Any]) -> str | None:
    """A module's file, or a package's folder."""
    folders = namespace.get("__path__")
    location = next(iter(folders), None) if folders else namespace.get("__file__")
    return location if isinstance(location, str) else None


def _location_of(package: str) -> str | None:
    """Finds one that has not been imported, without importing it."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            file = spec.origin if spec.has_location else None
            return next(iter(spec.submodule_search_locations or ()), file)
    return None


def _site_of(location: str) -> Path:
    return Path(location).parent


@cache
def _library_at(package: str, location: str) -> str | None:
    site = _site_of(location)
    if _SITES.intersection(site.parts) or _distributions_of(package, site):
        return package
    return PYTHON if location.startswith(_STANDARD) else None


def _normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@cache
def _distributions_in(site: Path) -> dict[str, str]:
    """Their metadata's folders, whose names have their versions."""
    suffixes = (".dist-info", ".egg-info") if site.name in _SITES else (".dist-info",)
    try:
        folders = sorted(name for name in os.listdir(site) if name.endswith(suffixes))
    except OSError:
        return {}
    return {_normalize(os.path.splitext(name)[0].partition("-")[0]): name for name in folders}


def _contents_of(site: Path, folder: str, name: str) -> bytes:
    try:
        with open(f"{site}/{folder}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


@cache
def _distributions_of(package: str, site: Path) -> list[str]:
    known = _distributions_in(site)
    if folder := known.get(_normalize(package)):
        return [folder]
    starts = os.fsencode(f"\n{package}/"), os.fsencode(f"\n{package}.")
    records = ((own, b"\n" + _contents_of(site, own, "RECORD")) for own in known.values())
    return [folder for folder, record in records if any(start in record for start in starts)]


@cache
def _installed_version(package: str, site: Path) -> bytes:
    """The hashes of its files count too, since people install again without a new version."""
    folders = list(_distributions_of(package, site))
    own_hashes = re.compile(b"\n" + re.escape(os.fsencode(package)) + rb"[^,\n]*,sha256=.*")
    pieces = []
    for folder in folders:
        hashes = own_hashes.findall(b"\n" + _contents_of(site, folder, "RECORD"))
        pieces.append(xxh3_128_digest(b"".join(hashes)))
    for folder in folders:  # which grows
        headers = _contents_of(site, folder, "METADATA").partition(b"\n\n")[0]
        pieces.append(digest_of(os.fsencode(folder), *_VERSION.findall(headers)))
        for name in _REQUIRED.findall(headers):
            required = _distributions_in(site).get(_normalize(name.decode()))
            if required and required not in folders:
                folders.append(required)
    return digest_of(*pieces)
