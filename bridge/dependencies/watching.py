"""Sees what the process opens and which environment variables it reads, while any build runs."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

from bridge import _native
from bridge.dependencies import libraries
from bridge.dependencies.inputs import ALL_VARIABLES

Access = Literal[
    "read", "write", "append", "make_folder", "listing", "pattern", "variable", "set_variable"
]
Report = Callable[[Access, str, FrameType], None]

_EVENTS = [
    "open",
    "os.listdir",
    "os.scandir",
    "os.rename",
    "os.mkdir",
    "glob.glob/2",
    "pathlib.Path.glob",
    "pathlib.Path.rglob",
]
# These read the source of code, which counts in another way.
_READ_CODE = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "tokenize", "linecache")
# These read the environment for whoever calls them.
_READ_FOR_CALLER = {
    *("os", "collections", "posixpath", "pathlib"),
    *("decouple", "dotenv", "environ", "environs", "pydantic", "pydantic_settings"),
}
_HELPERS = {*sys.stdlib_module_names, "psutil", "zmq"} - {"__main__"}
_PLUMBING = re.compile(
    r"bridge\.(client\.attach|common\.(config|endpoint|keys)|dependencies|gpu|supervisor|wire"
    r"|integrations\.dask\.holders)"
)

_report: Report | None = None


def start(report: Report) -> None:
    global _report
    _report = report
    _native.watch_audit(_EVENTS, _on_event)
    _set_environment_class(_WatchedEnvironment)


def stop() -> None:
    _native.watch_audit([], None)
    _set_environment_class(os._Environ)


def _set_environment_class(kind: type) -> None:
    """Python has no audit event for reading a variable."""
    for environment in (os.environ, os.environb):
        if type(environment) in (os._Environ, _WatchedEnvironment):
            environment.__class__ = kind


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    frame = sys._getframe().f_back
    if frame is None or _report is None:
        return
    module = _module_of(frame)
    if module.startswith(_READ_CODE) or _is_bridges_own(frame):
        return
    access, path = _access_of(event, arguments, module, frame.f_code.co_name)
    if access and isinstance(path, str | bytes | os.PathLike):
        _report(access, os.fsdecode(path), frame)


def _is_bridges_own(frame: FrameType) -> bool:
    """A build may connect, or use another built value. Neither reads its data."""
    while frame.f_back and _module_of(frame).partition(".")[0] in _HELPERS:
        frame = frame.f_back
    return _PLUMBING.match(_module_of(frame)) is not None


def _access_of(
    event: str, arguments: tuple[Any, ...], module: str, function: str
) -> tuple[Access | None, Any]:
    if event == "open":
        path, _, flags = arguments
        if flags & os.O_APPEND:
            return "append", path
        is_write = flags & os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL)
        return "write" if is_write else "read", path
    if event == "os.rename":
        return "write", arguments[1]
    if event == "os.mkdir":
        return "make_folder", arguments[0]
    if event in ("os.listdir", "os.scandir"):
        is_pattern = module == "glob" or (module.startswith("pathlib") and function != "iterdir")
        return None if is_pattern else "listing", "." if arguments[0] is None else arguments[0]
    if event == "glob.glob/2":
        return "pattern", os.path.join(os.fsdecode(arguments[2] or ""), os.fsdecode(arguments[0]))
    folder, pattern = arguments
    return "pattern", os.path.join(folder, "**" if event.endswith("rglob") else "", pattern)


def _report_variable(access: Access, name: Any) -> None:
    """Only the user's code counts, since libraries read many that change no result."""
    frame: FrameType | None = sys._getframe(2)
    while frame and _module_of(frame).partition(".")[0] in _READ_FOR_CALLER:
        frame = frame.f_back
    if not (frame and _report and isinstance(name, str | bytes)):
        return
    if access == "set_variable" or not libraries.library_of(_module_of(frame), frame.f_globals):
        _report(access, os.fsdecode(name), frame)


class _WatchedEnvironment(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        _report_variable("variable", name)
        return super().__getitem__(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        _report_variable("set_variable", name)
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[Any]:
        _report_variable("variable", ALL_VARIABLES)
        return super().__iter__()
