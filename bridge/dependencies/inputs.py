"""What a build has read from outside its process, and whether that is still as it was."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import psutil

from bridge.dependencies import files, libraries, paths
from bridge.dependencies.bytecode import summarize
from bridge.dependencies.files import Scan
from bridge.dependencies.hashing import text_digest
from bridge.dependencies.snapshot import Snapshot
from bridge.wire.manifest import Input, InputKind

WORKING_FOLDER = "."  # as the subject of a variable
ALL_VARIABLES = "*"
_START_ERROR_S = 1.0  # the system rounds the time of its boot


def holds(recorded: Input, snapshot: Snapshot | None, worth_s: float) -> bool:
    """`worth_s` is the time that the build took. Files that a variable names need a snapshot."""
    kind, subject = recorded.kind, os.fsdecode(recorded.subject)
    if kind == "file":
        return files.state_of(subject) == recorded.digest
    if kind == "variable":
        return variable_digest(subject) == recorded.digest
    if kind == "source":
        return source_digest(subject) == recorded.digest
    if kind in ("output", "unchecked"):
        return kind == "output"
    outputs = {os.fsdecode(path) for path in recorded.outputs}
    return scan(kind, subject, snapshot, worth_s).without(outputs) == recorded.digest


def scan(kind: InputKind, subject: str, snapshot: Snapshot | None, worth_s: float) -> Scan:
    """The files of a folder, a listing or a pattern, or the many that one variable names."""
    if kind != "named":
        look = {"folder": files.tree, "listing": files.listing, "pattern": files.matches}[kind]
        return files.scan((kind, subject), partial(look, subject), worth_s)
    if snapshot is None:
        return Scan({}, b"unknown", b"")
    groups = [strings for name, strings in snapshot.string_groups() if name == subject]
    key = snapshot.fingerprint, subject, tuple((len(own), own[:1], own[-1:]) for own in groups)
    return files.scan(key, partial(_named, groups), worth_s)


def _named(groups: list[tuple[object, ...]]) -> dict[str, files.State]:
    states = files.each(path for strings in groups for path in paths.paths_among(strings))
    for path, state in list(states.items()):
        if files.is_folder(state):
            states |= files.tree(path)
    return states


def variable_digest(name: str) -> bytes:
    if name == WORKING_FOLDER:
        return text_digest(files.working_folder())
    if name == ALL_VARIABLES:
        return text_digest("\0".join(sorted(os.environ)))
    value = os.environ.get(name)
    return b"" if value is None else text_digest(value)


def users_sources() -> Iterator[str]:
    """The files of the user's modules that are loaded, but for the main one."""
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__") if "main__" not in name else None
        if isinstance(file, str) and file.endswith(".py") and not libraries.library_of(name):
            yield file


def predates_process(path: str) -> bool:
    """If so, what was loaded from the file is what it has now."""
    started_s: float = psutil.Process().create_time()
    return files.changed_at_ns(files.state_of(path)) / 1e9 < started_s + _START_ERROR_S


def source_digest(path: str) -> bytes:
    return _compiled_digest(path, files.state_of(path))


@lru_cache(maxsize=1024)
def _compiled_digest(path: str, state: files.State) -> bytes:
    with suppress(OSError, SyntaxError, ValueError):
        if state:
            return summarize(compile(Path(path).read_bytes(), path, "exec", optimize=2)).digest
    return state


def describe(recorded: Input) -> str:
    subject = os.fsdecode(recorded.subject)
    if recorded.kind == "named":
        return f"a file that `{subject}` names"
    if recorded.kind != "variable":
        return os.path.join(subject, "") if recorded.kind in ("folder", "listing") else subject
    special = {WORKING_FOLDER: "the working folder", ALL_VARIABLES: "the environment"}
    return special.get(subject, f"${subject}")
