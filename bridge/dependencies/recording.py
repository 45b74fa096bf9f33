"""Records the files and environment variables that one build reads."""

import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from bridge.dependencies import files, inputs, paths, watching
from bridge.dependencies.files import Scan
from bridge.dependencies.kinds import users_function
from bridge.dependencies.scratch import Scratch
from bridge.dependencies.snapshot import Snapshot
from bridge.dependencies.watching import Access
from bridge.wire.manifest import Input, InputKind

_MOST_NAMED = 16  # paths of one variable that are listed one by one
_MOST_FILES = 256  # of one build
_MOST_OUTPUTS = 64
_NOTE_BYTES = 4096  # a file of the build's own that is no larger is taken for a counter or a mark
_NEVER = b"never"  # a digest that nothing has


class Recording:
    def __init__(self, snapshot: Snapshot, declared: Sequence[str]) -> None:
        """`declared` are the paths in `depends_on`."""
        self.expires_at = math.inf  # with the first of the built values that it has used
        self._snapshot = snapshot
        self._folder = files.working_folder()
        self._earlier_threads = set(threading.enumerate())
        self._earlier_sources = set(inputs.users_sources()) if snapshot.imports_by_name else set()
        self._files: dict[str, files.State] = {}  # as they were before they were read
        self._scans: dict[tuple[InputKind, str], Scan | None] = {}
        self._others: dict[tuple[InputKind, str], Input] = {}
        self._set_variables: set[str] = set()
        # By absolute path: how the build last used each file that it has written
        self._outputs: dict[str, Access] = {}
        self._scratch = Scratch()
        self._declared = set(declared)
        for path in declared:
            self._name(path, "*" in path)
        self._name_paths()
        if snapshot.uses_working_folder:
            self.note("variable", inputs.WORKING_FOLDER)

    # Before the build

    def _name_paths(self) -> None:
        """A native library opens files unseen, so every path that the build has counts."""
        groups = self._snapshot.string_groups()
        for folder in self._snapshot.folders_of_code():
            for path in self._within_program(folder):
                self._name(path, paths.is_pattern(path))
        for name, strings in groups:
            found = strings if paths.are_many(strings) else paths.paths_among(strings)
            if len(found) > _MOST_NAMED:
                self._scan("named", name)
                continue
            for path in found:
                if path in sys.argv[:1]:  # the program, which counts by its code
                    continue
                inner = self._within_program(path) if os.path.isdir(path) else []
                for own in inner or [path]:
                    self._name(own, paths.is_pattern(own))

    def _within_program(self, folder: str) -> list[str]:
        groups = (own for _, own in self._snapshot.string_groups() if not paths.are_many(own))
        strings = (text for group in groups for text in group)
        return paths.within_program(folder, self._snapshot.sources(), strings)

    def _name(self, path: str, is_pattern: bool) -> None:
        if self._is_ignored(path):
            return
        if os.path.isdir(path):
            self._scan("folder", path)
        elif is_pattern:
            self._scan("pattern", path)
        else:
            self._read_file(path)

    def _is_ignored(self, subject: str) -> bool:
        ignore = self._snapshot.ignore
        if not ignore or subject in self._declared:
            return False
        whole = os.path.join(self._absolute(subject), "")
        is_under = (whole.startswith(os.path.join(self._absolute(own), "")) for own in ignore)
        return os.path.basename(subject) in ignore or any(is_under)

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._folder, path))

    def _read_file(self, path: str) -> None:
        if path in self._files:
            return
        state = files.state_of(path)
        if files.let_settle(state):
            state = files.state_of(path)
        if not files.is_folder(state):
            self._files[path] = state

    def _scan(self, kind: InputKind, subject: str, worth_s: float = 0) -> None:
        if (kind, subject) in self._scans:
            return
        self._scans[kind, subject] = None  # scanning may itself be reported
        found = inputs.scan(kind, subject, self._snapshot, worth_s)
        if files.let_settle(found.newest):
            found = inputs.scan(kind, subject, self._snapshot, math.inf)
        self._scans[kind, subject] = found

    # During it

    def claims(self, access: Access, frame: FrameType | None) -> bool:
        """For a thread that is in no build's context. A read too many only causes a rebuild."""
        is_write = access in ("write", "append", "make_folder", "set_variable")
        if not is_write and threading.current_thread() not in self._earlier_threads:
            return True
        while frame and not self._snapshot.has_code(id(frame.f_code)):
            frame = frame.f_back
        return frame is not None

    def note(self, access: Access, subject: str) -> None:
        if access == "set_variable":
            self._set_variables.add(subject)
        elif access == "variable":
            if not (subject in self._set_variables or subject in self._snapshot.ignore):
                self._add("variable", subject, inputs.variable_digest(subject))
        elif paths.is_data(subject) and not self._is_ignored(subject):
            has_moved = not os.path.isabs(subject) and files.working_folder() != self._folder
            self._note_path(access, os.path.abspath(subject) if has_moved else subject)

    def _note_path(self, access: Access, path: str) -> None:
        absolute = self._absolute(path)
        earlier = self._outputs.get(absolute)
        if access == "make_folder":
            self._scratch.add(absolute)
            self._outputs[absolute] = "write"
        elif access in ("write", "append"):
            self._outputs[absolute] = access
        elif earlier:
            self._outputs[absolute] = "append" if earlier == "append" else "read"
        else:
            self._note_input(access, path)
            if target := self._scratch.target_outside(absolute):
                self.note(access, target)

    def _note_input(self, access: Access, path: str) -> None:
        if access == "read":
            self._read_file(path)
        else:
            self._scan("pattern" if access == "pattern" else "listing", path)

    def _add(self, kind: InputKind, subject: str, digest: bytes) -> None:
        self._others.setdefault((kind, subject), Input(kind, os.fsencode(subject), digest))

    def adopt(self, used: Sequence[Input], snapshot: Snapshot, expires_at: float | None) -> None:
        """For a built value that this build has used."""
        self.expires_at = min(self.expires_at, expires_at or math.inf)
        for own in used:
            subject = os.fsdecode(own.subject)
            if own.kind == "output":
                self._outputs.setdefault(subject, "append")
            elif own.kind == "file":
                self._files.setdefault(subject, own.digest)
            elif own.kind == "named":
                self._files |= inputs.scan("named", subject, snapshot, 0).states
            else:
                self._others.setdefault((own.kind, subject), own)

    def reaches(self, function: Any) -> bool:
        """Whether the build's code names that memoized function."""
        own = users_function(function)
        return own is not None and self._snapshot.has_code(id(own.__code__))

    def distrust(self, subject: str) -> None:
        """For an input that cannot be checked later, so that the value is never reused."""
        self._add("unchecked", subject, _NEVER)

    # After it

    def inputs(self) -> tuple[Input, ...]:
        for name in self._set_variables:
            self._others.pop(("variable", name), None)
        if self._snapshot.imports_by_name:
            self._add_sources()
        self._forget_temporary_files()
        left_out = self._settle_outputs()
        if len(self._files) > _MOST_FILES:
            self._gather_files()
        found = [Input("file", os.fsencode(path), state) for path, state in self._files.items()]
        scanned = [self._of_scan(*key, scan) for key, scan in list(self._scans.items()) if scan]
        found += filter(None, scanned)
        found += [Input("output", os.fsencode(path), b"") for path in left_out[:_MOST_OUTPUTS]]
        return (*self._others.values(), *found)

    def _add_sources(self) -> None:
        """Any module may be the one that it imported by name."""
        for path in inputs.users_sources():
            is_as_loaded = path not in self._earlier_sources or inputs.predates_process(path)
            self._add("source", path, inputs.source_digest(path) if is_as_loaded else _NEVER)

    def _forget_temporary_files(self) -> None:
        """A native library or a child may have written them, so they are not among the outputs."""
        for path, state in list(self._files.items()):
            if state and self._scratch.were_temporary([self._absolute(path)]):
                del self._files[path]
        for key, scan in list(self._scans.items()):
            if scan and self._scratch.were_temporary([*map(self._absolute, scan.states)]):
                del self._scans[key]

    def _settle_outputs(self) -> list[str]:
        """A file that it wrote counts as it is now, unless it is a log or a counter.

        Gives those that do not count.
        """
        named = {self._absolute(path): path for path in self._files}
        for path, state in list(self._files.items()):
            if self._absolute(path) in self._outputs:
                del self._files[path]
            elif not state and files.state_of(path):  # a native library or a child has made it
                del self._files[path]
                self._outputs[self._absolute(path)] = "read"
        left_out = []
        for path, access in self._outputs.items():
            state = files.state_of(path)
            is_large = path in named and files.size_of(state) > _NOTE_BYTES
            if state and (access == "read" or (access == "write" and is_large)):
                self._read_file(named.get(path, path))
            elif state and not files.is_folder(state):
                left_out.append(path)
        return left_out

    def _gather_files(self) -> None:
        """Lets their folders stand for a great many files."""
        states = {
            path: state
            for path, state in self._files.items()
            if files.counts_in_folder(os.path.basename(path))
        }
        kind: InputKind = "listing"
        folders = {os.path.dirname(path) or "." for path in states}
        while len(folders) > _MOST_FILES:
            kind = "folder"
            deepest = max(folder.count(os.sep) for folder in folders)
            folders = {
                (os.path.dirname(own) or ".") if own.count(os.sep) == deepest else own
                for own in folders
            }
        for folder in folders:
            self._scan(kind, folder, math.inf)
        changed = (path for path, state in states.items() if files.state_of(path) != state)
        kept = next(changed, None)  # one that has changed since is enough
        self._files = {
            path: state for path, state in self._files.items() if path == kept or path not in states
        }

    def _of_scan(self, kind: InputKind, subject: str, before: Scan) -> Input | None:
        if not self._outputs:
            return Input(kind, os.fsencode(subject), before.digest)
        if (
            kind != "named"
            and self._absolute(subject) in self._outputs
            and not os.path.exists(subject)
        ):
            return None  # a temporary folder
        after = inputs.scan(kind, subject, self._snapshot, 0)
        outputs = self._outputs_among(kind, subject, after)
        if len(outputs) > _MOST_OUTPUTS:
            digest = inputs.scan(kind, subject, self._snapshot, math.inf).digest
            return Input(kind, os.fsencode(subject), digest)
        encoded = tuple(map(os.fsencode, sorted(outputs)))
        return Input(kind, os.fsencode(subject), before.without(outputs), encoded)

    def _outputs_among(self, kind: InputKind, subject: str, found: Scan) -> set[str]:
        """The files that the build wrote, spelt as that scan spells them."""
        if kind in ("folder", "listing"):
            prefix = os.path.join(self._absolute(subject), "")
            inside = [path for path in self._outputs if path.startswith(prefix)]
            spelt = (os.path.join(subject, path.removeprefix(prefix)) for path in inside)
            return set(filter(os.path.exists, spelt))
        return {path for path in found.states if self._absolute(path) in self._outputs}


# A context has only keys, since each task or callback that a build starts keeps a copy of it.
_enclosing: ContextVar[tuple[object, ...]] = ContextVar("bridge.recordings", default=())
_running: dict[object, Recording] = {}
_lock = threading.RLock()


def enclosing() -> Sequence[Recording]:
    """Those of the unfinished builds that the caller is inside."""
    keys = _enclosing.get()
    return [*filter(None, map(_running.get, keys))] if keys else ()


@contextmanager
def running(recording: Recording) -> Iterator[None]:
    key = object()
    token = _enclosing.set((*_enclosing.get(), key))
    try:
        with _lock:
            _running[key] = recording
            watching.start(_report)
        yield
    finally:
        _enclosing.reset(token)
        with _lock:
            _running.pop(key, None)
            if not _running:
                watching.stop()


def _report(access: Access, subject: str, frame: FrameType) -> None:
    recordings = enclosing() or [own for own in [*_running.values()] if own.claims(access, frame)]
    for recording in recordings:
        recording.note(access, subject)


def _after_fork() -> None:
    """The builds of other threads will never end here."""
    global _lock
    _lock = threading.RLock()
    if _running:
        for key in _running.keys() - _enclosing.get():
            del _running[key]
        if not _running:
            watching.stop()


os.register_at_fork(after_in_child=_after_fork)
