"""One worker to an endpoint. ZeroMQ would bind a live worker's path again without a word."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from bridge.common.endpoint import Endpoint
from bridge.errors import BadRequest

RESTARTING = "restarting the worker"  # a log with nothing else is not worth keeping


class EndpointInUse(BadRequest):
    pass


class EndpointLock:
    """Holds the endpoint's lock, with a dead worker's sockets cleared before and ours after."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._lock, self._holder = _lock(endpoint), os.getpid()
        self._listeners: dict[str, socket.socket] = {}
        try:
            self.set_holder(self._holder)
            if endpoint.is_live():
                raise EndpointInUse(f"another program is listening at {endpoint.url}")
            _remove_sockets(endpoint)
        except BaseException:
            self._unlock()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self._listeners.values():
            listener.close()
        if self._has_lock():  # or else the files are another worker's by now
            with suppress(BadRequest):
                _remove_sockets(self.endpoint)
            with suppress(OSError), open(self.endpoint.log_path, errors="replace") as log:
                if all(RESTARTING in line for line in log):
                    os.unlink(self.endpoint.log_path)
        self._unlock()

    def set_holder(self, pid: int) -> None:
        """In one write of one length, so that a reader never sees a part."""
        self._holder = pid
        os.pwrite(self._lock, b"%-10d\n" % pid, 0)

    def listen(self, path: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            raise
        listener.setblocking(False)
        if old := self._listeners.get(path):
            old.close()
        self._listeners[path] = listener
        return listener

    def restore(self) -> Iterator[tuple[str, socket.socket]]:
        """Make the files again that have been removed, and give each new listener.

        Raises `EndpointInUse` while another worker has taken the endpoint.
        """
        if not self._has_lock():
            old, self._lock = self._lock, _lock(self.endpoint)
            os.close(old)
            self.set_holder(self._holder)
            if not self.endpoint.is_live():  # such a worker may have been killed
                _remove_sockets(self.endpoint)
        for path in list(self._listeners):
            if not os.path.lexists(path):
                yield path, self.listen(path)

    def _has_lock(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._lock), os.stat(self.endpoint.lock_path))
        return False

    def _unlock(self) -> None:
        with suppress(OSError):
            if self._has_lock():
                os.unlink(self.endpoint.lock_path)
        os.close(self._lock)


def clear(endpoint: Endpoint) -> None:
    """Remove what a killed worker left behind. Raises `EndpointInUse` if one is alive."""
    with EndpointLock(endpoint):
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
            return lock
        os.close(lock)


def _remove_sockets(endpoint: Endpoint) -> None:
    for path in (endpoint.path, endpoint.attach_path, endpoint.telemetry_path):
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise BadRequest(f"cannot serve at {endpoint.url}: {path} is not a socket")
            os.unlink(path)
