"""The `data_dir` itself, which the supervisor makes and locks."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bridge.common.config import Settings
from bridge.errors import BadRequest, NotAuthorized, StorageError

_LOCK_WAIT_S = 2.0  # the worker of a supervisor that was killed takes a moment to follow it


@dataclass(frozen=True, slots=True)
class DataDir:
    path: Path
    capacity_bytes: int
    spill_fd: int

    @property
    def values(self) -> Path:
        return self.path / "values"


@contextmanager
def open_data_dir(settings: Settings) -> Iterator[DataDir | None]:
    if settings.data_dir is None:
        if settings.disk_capacity is not None:
            raise BadRequest("disk_capacity: has no effect without a data_dir")
        yield None
        return
    with ExitStack() as stack:
        try:
            data_dir = _open(stack, Path(settings.data_dir), settings.disk_capacity)
        except OSError as error:
            raise StorageError(f"data_dir: cannot use {settings.data_dir}: {error}") from None
        yield data_dir


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _open(stack: ExitStack, path: Path, capacity_bytes: int | None) -> DataDir:
    values = path / "values"
    new = [folder for folder in (values, *values.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    values.mkdir(exist_ok=True)
    if values.stat().st_uid != os.geteuid():
        raise NotAuthorized(f"data_dir: {values} belongs to another user")
    values.chmod(0o700)
    # A folder with other things in it, or a volume that the user does not own, keeps its mode.
    if os.listdir(path) == [values.name] and path.stat().st_uid == os.geteuid():
        path.chmod(0o700)
    for folder in new:
        sync_folder(folder.parent)
    _lock(_create(stack, values / "lock"), path)
    os.ftruncate(spill_fd := _create(stack, values / "spill"), 0)
    stack.callback(_remove, values / "spill")
    if capacity_bytes is None:
        own = sum(entry.stat().st_size for entry in os.scandir(values))
        capacity_bytes = max((shutil.disk_usage(path).free + own) * 9 // 10, 1)
    return DataDir(path, min(capacity_bytes, 1 << 45), spill_fd)


def _create(stack: ExitStack, path: Path) -> int:
    stack.callback(os.close, fd := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
    return fd


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _lock(fd: int, path: Path) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if time.monotonic() > deadline:
            raise BadRequest(f"data_dir: {path} is in use by another worker")
        time.sleep(0.02)
