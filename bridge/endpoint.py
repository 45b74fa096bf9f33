"""Where a worker's sockets are."""

import hashlib
import os
import socket
import stat
import sys
from dataclasses import dataclass

from bridge.errors import BadRequest, NotAuthorized, WorkerUnavailable

# What `sockaddr_un` holds, less the suffix of the side sockets.
MAX_PATH_BYTES = (107 if sys.platform == "linux" else 103) - len(".att")
_LONGEST_NAME = "/w-0123456789"


@dataclass(frozen=True)
class Endpoint:
    path: str

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        """Read `ipc://PATH`, or a bare path."""
        path = url.removeprefix("ipc://")
        if "://" in path or path[:1] in ("", "@", "*") or "\0" in path:
            raise BadRequest(f"endpoint: expected ipc:// and a file path, got {url!r}")
        path = os.path.abspath(os.path.expanduser(path))
        if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
            raise BadRequest(
                f"endpoint: the socket path {path!r} is too long: it has {length} bytes, "
                f"and the limit is {MAX_PATH_BYTES}"
            )
        return cls(path)

    @classmethod
    def resolve(cls, url: str | None) -> "Endpoint":
        """The given endpoint, or else that of this user's default worker."""
        return cls.parse(url if url is not None else f"{runtime_directory()}/default")

    @classmethod
    def private(cls) -> "Endpoint":
        return cls.parse(f"{runtime_directory()}/w-{os.urandom(5).hex()}")

    @property
    def url(self) -> str:
        return f"ipc://{self.path}"

    @property
    def attach_path(self) -> str:
        return f"{self.path}.att"

    @property
    def telemetry_path(self) -> str:
        return f"{self.path}.pub"

    @property
    def lock_path(self) -> str:
        return f"{self.path}.lock"

    @property
    def log_path(self) -> str:
        return f"{self.path}.log"

    def probe(self) -> None:
        """Raise unless something listens here. ZeroMQ itself would wait for ever, in silence."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(self.path)
            except BlockingIOError:
                pass  # a listener with a full backlog
            except PermissionError:
                raise NotAuthorized(f"the worker at {self.url} belongs to another user") from None
            except OSError as error:
                raise WorkerUnavailable(
                    f"no worker is running at {self.url} ({error.strerror}); "
                    "start one with `bridge serve`"
                ) from None

    def is_live(self) -> bool:
        try:
            self.probe()
        except WorkerUnavailable:
            return False
        return True


def runtime_directory() -> str:
    """A directory that only this user can enter, short enough to hold sockets."""
    name = f"bridge-{os.geteuid()}"
    bases = (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"))
    usable = (base for base in bases if base and os.access(base, os.W_OK | os.X_OK))
    path = os.path.abspath(os.path.join(next(usable, "/tmp"), name))
    if len(os.fsencode(path + _LONGEST_NAME)) > MAX_PATH_BYTES:
        path = f"/tmp/{name}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:10]}"
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
    except OSError as error:
        raise WorkerUnavailable(f"cannot create {path} for sockets: {error.strerror}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise NotAuthorized(
            f"{path} must be a directory that only this user can enter; "
            "remove it, or set XDG_RUNTIME_DIR"
        )
    return path
