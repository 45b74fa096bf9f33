"""Tells a build's temporary files from its inputs, whoever has written them."""

import os
from collections.abc import Collection
from pathlib import PurePath


class Scratch:
    """The folders that one build has made. All paths are absolute."""

    def __init__(self) -> None:
        self._folders: set[str] = set()

    def add(self, folder: str) -> None:
        """Just before the build makes it. One that is there already may hold inputs."""
        if not os.path.lexists(folder):
            self._folders |= {folder, os.path.realpath(folder)}

    def _has(self, path: str) -> bool:
        if not self._folders:
            return False
        enclosing = map(str, PurePath(path).parents)
        return not self._folders.isdisjoint(enclosing)

    def target_outside(self, path: str) -> str | None:
        """Where a path leads, if a link takes it out of these folders."""
        if not self._has(path):
            return None
        target = os.path.realpath(path)
        return None if self._has(target) else target

    def were_temporary(self, paths: Collection[str]) -> bool:
        """Whether there are such files, and each was in these folders and has gone."""
        return bool(paths) and all(self._has(path) and not os.path.lexists(path) for path in paths)
