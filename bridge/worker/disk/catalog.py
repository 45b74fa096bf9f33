"""The folder of persisted values. Use it from one thread at a time, except to open a file.

A value exists from the moment that its file is renamed to `N.value`, until that is renamed to
`N.old`. Of two with one name, the higher number counts. An SQLite catalog repeats each file's
trailer, so that starting reads no value, and so that a file which has gone missing is noticed.
"""

import os
import re
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bridge.worker.disk import value_file
from bridge.worker.disk.directory import sync_folder
from bridge.worker.disk.pieces import Data
from bridge.worker.disk.value_file import Stored
from bridge.worker.guard import log

_FILE = re.compile(r"([1-9][0-9]{0,17})\.(value|old|new)")
_SET_UP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA wal_autocheckpoint = 32;
    CREATE TABLE IF NOT EXISTS trailers (file INTEGER PRIMARY KEY, trailer BLOB NOT NULL);
"""


class Catalog:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._database: sqlite3.Connection | None = None
        self._current: dict[str, int] = {}  # each name's file

    def path_of(self, file: int, state: str = "value") -> Path:
        return self._folder / f"{file}.{state}"

    def scan(self) -> tuple[dict[int, Stored], list[int], int]:
        """Gives the values, the files that await `delete`, and the highest number in use."""
        files: dict[str, set[int]] = {"value": set(), "old": set(), "new": set()}
        for found in filter(None, map(_FILE.fullmatch, os.listdir(self._folder))):
            files[found[2]].add(int(found[1]))
        for file in files["new"]:
            self.path_of(file, "new").unlink()
        rows, values, removed = self._read_rows(), dict[int, Stored](), [*files["old"]]
        for file in sorted((files["value"] | rows.keys()) - files["old"]):
            if stored := value_file.parse(rows.get(file, b"")) or self._describe(file):
                if earlier := self._current.get(stored.name):
                    del values[earlier]
                    self._rename_old(earlier)
                    removed.append(earlier)
                values[file], self._current[stored.name] = stored, file
        return values, removed, max(set(rows).union(*files.values()), default=0)

    def add(self, file: int, stored: Stored, buffers: Sequence[Data]) -> Stored:
        """Once this returns, the value is safe, in place of any other of its name."""
        try:
            stored = value_file.write(self.path_of(file, "new"), stored, buffers)
            self.path_of(file, "new").rename(self.path_of(file))
            sync_folder(self._folder)
        except Exception:
            for state in ("new", "value"):
                self.path_of(file, state).unlink(missing_ok=True)
            raise
        self._record(file, value_file.trailer_of(stored))
        if earlier := self._current.get(stored.name):
            with suppress(OSError):  # the next start would do it
                self._rename_old(earlier)
        self._current[stored.name] = file
        return stored

    def remove(self, file: int, name: str) -> None:
        """Once this returns, the value will not come back. Its file stays until `delete`."""
        self._rename_old(file)
        if self._current.get(name) == file:
            del self._current[name]
        sync_folder(self._folder)

    def delete(self, file: int) -> None:
        """Its bytes go first, since the catalog needs room even to forget it."""
        with suppress(FileNotFoundError):
            os.truncate(self.path_of(file, "old"), 0)
        if self._execute("DELETE FROM trailers WHERE file = ?", file):
            self.path_of(file, "old").unlink(missing_ok=True)

    def open(self, file: int) -> int:
        """A removed value is still read while some other handle shares its blocks."""
        try:
            return os.open(self.path_of(file), os.O_RDONLY)
        except FileNotFoundError as error:
            with suppress(FileNotFoundError):
                return os.open(self.path_of(file, "old"), os.O_RDONLY)
            raise error

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _rename_old(self, file: int) -> None:
        try:
            self.path_of(file).rename(self.path_of(file, "old"))
        except FileNotFoundError:  # done already, or missing: then only the catalog has it
            if not self.path_of(file, "old").exists():
                self._execute("DELETE FROM trailers WHERE file = ?", file)

    def _describe(self, file: int) -> Stored | None:
        """For a file that the catalog does not know."""
        stored = None
        with suppress(OSError):
            stored = value_file.parse(trailer := value_file.read_trailer(self.path_of(file)))
        if stored:
            self._record(file, trailer)
        else:
            log.error(
                "%s is damaged, and its name is unknown. It is left alone", self.path_of(file)
            )
        return stored

    def _record(self, file: int, trailer: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO trailers VALUES (?, ?)", file, trailer)

    def _execute(self, statement: str, *values: object) -> bool:
        """A failure loses nothing, since the files have it all."""
        try:
            return bool(self._database and self._database.execute(statement, values))
        except sqlite3.Error as error:
            log.warning("could not update the catalog in %s: %s", self._folder, error)
            return False

    def _read_rows(self, is_new: bool = False) -> dict[int, bytes]:
        path = self._folder / "catalog.sqlite"
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._database.executescript(_SET_UP)
            query = "SELECT file, trailer FROM trailers WHERE typeof(trailer) = 'blob' AND file > 1"
            return dict(self._database.execute(query))
        except (sqlite3.Error, UnicodeError) as error:
            log.warning("%s cannot be read, so the values' own files are: %s", path, error)
            self.close()
            self._database = None
        if is_new:
            return {}
        for ending in ("", "-wal"):
            Path(f"{path}{ending}").unlink(missing_ok=True)
        return self._read_rows(True)
