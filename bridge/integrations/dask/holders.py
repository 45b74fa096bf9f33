"""Lets the processes of one host find each other's handles by a value's key."""

import os
from contextlib import suppress
from pathlib import Path


class Holders:
    """A folder with a link for each handle. A killed process leaves its links, so each is a hint.

    A bridge's names cannot serve, since a handle that has a name outlasts its process.
    """

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def agree_on_id(self, proposed: str) -> str:
        """The host's id, which is the first that any of its processes has proposed."""
        self.folder.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(proposed, self.folder / "id")
        return os.readlink(self.folder / "id")

    def add(self, key: str, ref_id: str) -> None:
        with suppress(OSError):  # on a full disk, the value is still this process's
            self._shelf(key).mkdir(parents=True, exist_ok=True)
            os.symlink(ref_id, self._link(key, ref_id))

    def remove(self, key: str, ref_id: str) -> None:
        with suppress(OSError):
            self._link(key, ref_id).unlink()

    def ref_ids(self, key: str) -> list[str]:
        try:
            names = os.listdir(self._shelf(key))
        except FileNotFoundError:
            return []
        return [name.removeprefix(f"{key}.") for name in names if name.startswith(key)]

    def _shelf(self, key: str) -> Path:
        return self.folder / key[:2]

    def _link(self, key: str, ref_id: str) -> Path:
        return self._shelf(key) / f"{key}.{ref_id}"
