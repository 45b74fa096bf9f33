"""Appends lines to files from a thread, through a bounded buffer."""

import fcntl
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FLUSH_S = 5.0
MOST_CHARACTERS = 32 << 20


class File(NamedTuple):
    path: Path
    header: str  # a whole line, for a file that is empty


Lines = Mapping[File, list[str]]


class FileWriter:
    """`lost` counts the lines that found the buffer or the disk full."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.written = self._dropped = self._failed = 0
        self._report = report
        self._lock = threading.Lock()  # never held during a write
        self._waiting: dict[File, list[str]] = {}
        self._characters = 0
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="bridge-trace", daemon=True)
        self._thread.start()

    @property
    def lost(self) -> int:
        return self._dropped + self._failed

    def add(self, lines: Lines) -> None:
        size = sum(sum(map(len, own)) for own in lines.values())
        with self._lock:
            if self._characters + size > MOST_CHARACTERS:
                self._dropped += sum(map(len, lines.values()))
                return
            for file, own in lines.items():
                self._waiting.setdefault(file, []).extend(own)
            self._characters += size
            if self._characters > MOST_CHARACTERS // 2:
                self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        last, reported = False, 0
        while not last:
            self._wake.wait(FLUSH_S)
            self._wake.clear()
            last = self._closing
            with self._lock:
                waiting, self._waiting, self._characters = self._waiting, {}, 0
                dropped = self._dropped
            if dropped > reported:
                self._report(f"Writing fell behind, and lost {dropped - reported} rows")
                reported = dropped
            for file, lines in waiting.items():
                try:
                    _append(file, "".join(lines).encode())
                    self.written += len(lines)
                except OSError as error:
                    self._failed += len(lines)
                    self._report(f"Lost {len(lines)} rows of {file.path}: {error.strerror}")


def _append(file: File, data: bytes) -> None:
    """All or nothing, so that a full disk leaves no torn row."""
    with open(file.path, "a+b", buffering=0) as out:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(out, fcntl.LOCK_EX)
        size = os.fstat(out.fileno()).st_size
        if not size:
            data = file.header.encode() + data
        elif os.pread(out.fileno(), 1, size - 1) != b"\n":  # its last writer was killed
            data = b"\n" + data
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[out.write(rest) :]
        except OSError:
            with suppress(OSError):
                out.truncate(size)
            raise
