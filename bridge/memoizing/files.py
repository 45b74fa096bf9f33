"""A file's bytes, loaded once for all processes."""

import os
import stat
from pathlib import Path

import numpy as np

from bridge.client.allocating import allocating
from bridge.client.client import Client
from bridge.client.connection import Live
from bridge.errors import BadRequest
from bridge.memoizing.decorator import live_of, memoize
from bridge.tensors.sources import Array


def load_file(path: str | os.PathLike[str], *, client: Client | None = None) -> memoryview:
    """A file's bytes in shared memory, for a library that can open a buffer in place.

    One process reads the file, and all others share that copy. As for a memoized function, it is
    read again once it has changed, and its memory comes back when nobody uses it.

    Args:
        path: A regular file.
        client: The client to use. By default it connects as `bridge.connect()` does.

    Returns:
        A read-only view, which stays as it is whatever becomes of the file.

    Raises:
        OSError: As `open` would.
        BadRequest: The path is of no regular file, or the file changed as it was read.
    """
    read = memoize(ignore="live", client=client)(file_bytes)
    return read(regular_file(path).resolve(), live_of(client)).data.toreadonly()


def regular_file(path: str | os.PathLike[str]) -> Path:
    """Its path from the root. If the file is a link it stays one, and so keeps its neighbours."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BadRequest(f"{os.fsdecode(path)}: expected a regular file")
    given = Path(os.fsdecode(path))
    return given.parent.resolve() / given.name


def file_bytes(path: Path, live: Live) -> Array:
    """It reads straight into the arena, if that has room."""
    with open(path, "rb") as file:
        with allocating(live()):
            data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
        if file.readinto(data.data) != data.size or file.read(1):
            raise BadRequest(f"{path}: it changed while it was read, or has no fixed size")
    return data
