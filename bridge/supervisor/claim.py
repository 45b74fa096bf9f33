"""One worker to an endpoint. ZeroMQ would bind a live worker's path again without a word."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bridge.endpoint import Endpoint
from bridge.errors import BadRequest

RESTARTING = "restarting the worker"  # a log with nothing else is not worth keeping


class EndpointInUse(BadRequest):
    pass


@contextmanager
def claim(endpoint: Endpoint) -> Iterator[int]:
    """Hold the endpoint's lock, with a dead worker's sockets cleared before and ours after."""
    lock = _lock(endpoint)
    try:
        if endpoint.is_live():
            raise EndpointInUse(f"another program is listening at {endpoint.url}")
        _remove_sockets(endpoint)
        try:
            yield lock
        finally:
            with suppress(BadRequest):
                _remove_sockets(endpoint)
            with suppress(OSError), open(endpoint.log_path, errors="replace") as log:
                if all(line.startswith(RESTARTING) for line in log):
                    os.unlink(endpoint.log_path)
    finally:
        with suppress(OSError):
            os.unlink(endpoint.lock_path)
        os.close(lock)


def set_holder(lock: int, pid: int) -> None:
    """In one write of one length, so that a reader never sees a part."""
    os.pwrite(lock, b"%-10d\n" % pid, 0)


def clear(endpoint: Endpoint) -> None:
    """Remove what a killed worker left behind. Raises `EndpointInUse` if one is alive."""
    with claim(endpoint):
        pass


def _lock(endpoint: Endpoint) -> int:
    """The kernel drops the lock with its holder, so a killed worker blocks nobody."""
    while True:
        try:
            os.makedirs(os.path.dirname(endpoint.path), 0o700, exist_ok=True)
            lock = os.open(endpoint.lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise BadRequest(f"cannot serve at {endpoint.url}: {error}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.pread(lock, 32, 0).decode(errors="replace").strip() or "not known yet"
            os.close(lock)
            raise EndpointInUse(
                f"a worker (pid {pid}) is already running at {endpoint.url}"
            ) from None
        if os.fstat(lock).st_nlink:  # else its last holder removed the file as we opened it
            os.ftruncate(lock, 0)
            set_holder(lock, os.getpid())
            return lock
        os.close(lock)


def _remove_sockets(endpoint: Endpoint) -> None:
    for path in (endpoint.path, endpoint.attach_path, endpoint.telemetry_path):
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise BadRequest(f"cannot serve at {endpoint.url}: {path} is not a socket")
            os.unlink(path)
