"""The state of files and folders: each file's size, inode and times."""

import glob
import os
import stat
import struct
import time
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

from bridge.dependencies.allowance import Allowance
from bridge.dependencies.hashing import digest_of

State = bytes  # empty where there is no file

_LARGE_FILES = 256
_MOST_SCANS = 64
_NOT_DATA = (".py", ".pyc", ".ipynb", "__pycache__", "node_modules", "site-packages")
_TICK_NS = int((time.clock_getres(5) + 0.001) * 1e9)  # of the coarse clock, which stamps files
_FIELDS = struct.Struct("QqQQ")
_FOLDER = _FIELDS.pack(0, 0, 0, 0)


class Scan(NamedTuple):
    """Some files, by their paths."""

    states: dict[str, State]
    digest: bytes
    newest: State

    @classmethod
    def of(cls, states: dict[str, State]) -> "Scan":
        named = sorted(os.fsencode(path) + b"\0" + state for path, state in states.items() if state)
        newest = max(states.values(), key=changed_at_ns, default=b"")
        return cls(states, digest_of(*named), newest)

    def without(self, paths: Collection[str]) -> bytes:
        """The digest of the others."""
        if not any(path in self.states for path in paths):
            return self.digest
        return Scan.of({own: at for own, at in self.states.items() if own not in paths}).digest


def state_of(path: str) -> State:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return b""
    if not stat.S_ISREG(found.st_mode):
        return _FOLDER if stat.S_ISDIR(found.st_mode) else b""
    return _FIELDS.pack(found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino)


def is_folder(state: State) -> bool:
    return state == _FOLDER


def changed_at_ns(state: State) -> int:
    return int(_FIELDS.unpack(state)[0]) if state else 0


def size_of(state: State) -> int:
    return int(_FIELDS.unpack(state)[2]) if state else 0


def counts_in_folder(name: str) -> bool:
    """A folder's hidden files and its source code do not, unless the build opens them."""
    return not (name.startswith(".") or name.endswith(_NOT_DATA))


def let_settle(state: State) -> bool:
    """Waits until a further change would give the file other times. True if it had to."""
    changed_ns = changed_at_ns(state)
    tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else 1_000_000_000  # some disks keep seconds
    left_ns = changed_ns + tick_ns - time.time_ns()
    if 0 < left_ns <= tick_ns:
        time.sleep(left_ns / 1e9)
    return 0 < left_ns <= tick_ns


def listing(folder: str) -> dict[str, State]:
    """What is directly in it."""
    with suppress(OSError, ValueError):
        names = sorted(filter(counts_in_folder, os.listdir(folder)))
        paths = (os.path.join(folder, name) for name in names)
        return {path: state_of(path) for path in paths}
    return {}


def tree(folder: str) -> dict[str, State]:
    """Every file under it, also through links."""
    states = {}
    folders = [folder]
    seen = {os.path.realpath(folder)}
    for inner in folders:  # which grows
        for path, state in listing(inner).items():
            if not is_folder(state):
                states[path] = state
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                if not os.path.exists(os.path.join(path, "pyvenv.cfg")):
                    folders.append(path)
    return states


def matches(pattern: str) -> dict[str, State]:
    return each(glob.glob(pattern, recursive=True, include_hidden=True))


def each(paths: Iterable[str]) -> dict[str, State]:
    return {path: state_of(path) for path in paths}


_large: dict[Hashable, tuple[Scan, Allowance]] = {}


def scan(key: Hashable, look: Callable[[], dict[str, State]], worth_s: float) -> Scan:
    """What `look` finds, or what it found a moment ago if that was a great many files.

    It always looks again if that takes less than `worth_s`, which is the time of the build.
    """
    if _large and (known := _large.get((key, working_folder()))):
        found, allowance = known
        if allowance.cost_s > worth_s and not allowance.take():
            return found
    started = time.monotonic()
    found = Scan.of(look())
    if len(found.states) > _LARGE_FILES:
        place = key, working_folder()
        allowance = _large[place][1] if place in _large else Allowance()
        allowance.cost_s = time.monotonic() - started
        if len(_large) >= _MOST_SCANS:
            _large.clear()
        _large[place] = found, allowance
    return found


def working_folder() -> str:
    with suppress(OSError):
        return os.getcwd()
    return ""
