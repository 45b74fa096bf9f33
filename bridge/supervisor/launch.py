"""Starting worker processes: one that the caller owns, or this user's default worker."""

import fcntl
import os
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Self

import msgspec

from bridge.common import config
from bridge.common.config import Settings
from bridge.common.endpoint import UNSAVED, UNSAVED_STATUS, Endpoint
from bridge.errors import BadRequest, StorageError, WorkerTimeout, WorkerUnavailable
from bridge.supervisor.endpoint_lock import EndpointInUse, clear
from bridge.wire import encoding
from bridge.wire.messages import Failure, Retire, Retired
from bridge.wire.release import build_id
from bridge.wire.transport import Transport

_START_S = 60.0
_STOP_S = 10.0
_ASK_S = 2.0
_GPU_FILTERS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Worker:
    """A worker and its supervisor, from `bridge.serve`. Leaving its `with` block stops it."""

    def __init__(self, endpoint: Endpoint, settings: Settings) -> None:
        self._endpoint = endpoint
        self._owner_pid = os.getpid()
        self._stop_s = None if settings.data_dir else _STOP_S  # saving may take any time
        self._process, self._urls = _spawn(endpoint, settings, os.environ, self._owner_pid)
        self._pid = endpoint.worker_pid() or 0
        # Reaps it however it ends, so that it never lingers as a zombie.
        self._reaper = threading.Thread(target=self._process.wait, daemon=True, name="bridge-reap")
        self._reaper.start()

    @property
    def endpoint(self) -> str:
        return self._endpoint.url

    @property
    def pid(self) -> int:
        """The current worker's, which changes when it is restarted."""
        if self._process.returncode is None:
            self._pid = self._endpoint.worker_pid() or self._pid
        return self._pid

    @property
    def listen(self) -> str | None:
        """The URL for remote clients, with the port that it got."""
        return next(iter(self._urls[1:]), None)

    def stop(self) -> None:
        """Stop the worker and wait for it. Views stay valid. In a forked child, does nothing.

        Raises `StorageError` if it has a `data_dir`, and could not save a durable group's items.
        """
        if os.getpid() != self._owner_pid:
            return
        was_running = self._process.returncode is None
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self._reaper.join(self._stop_s)
        self._process.kill()
        self._reaper.join()
        if self._process.returncode and os.path.exists(self._endpoint.lock_path):
            with suppress(BadRequest):  # another worker has taken its place
                clear(self._endpoint)
        if was_running and self._process.returncode == UNSAVED_STATUS:
            raise StorageError(f"{UNSAVED}; {self._endpoint.log_path} says why")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<bridge.Worker pid={self.pid} endpoint={self.endpoint!r}>"


def ensure_default(endpoint: Endpoint, config_path: object) -> None:
    """Start the default worker unless it runs. It takes the place of one that can retire."""
    inherited = _retire(endpoint) if endpoint.is_live() else None
    if inherited is None and endpoint.is_live():
        return
    # It serves all this user's programs, so the first one's switches and choice of GPUs must not
    # become its own. But a process sees only one MIG instance, and that had better be this one.
    environ = {
        name: value
        for name, value in os.environ.items()
        if name not in _GPU_FILTERS or value.startswith("MIG-")
    }
    loaded = inherited or config.load("worker", {"config": config_path})
    settings = msgspec.structs.replace(
        loaded,
        **msgspec.structs.asdict(config.Switches()),
        listen=None,  # a port is opened only on purpose
        idle_exit_s=config.IDLE_EXIT_S if loaded.idle_exit_s is None else loaded.idle_exit_s,
    )
    ensure(endpoint, settings, environ)


def _retire(endpoint: Endpoint) -> Settings | None:
    """The settings of a worker of another build, if that has agreed to stop and has done so."""
    try:
        with Transport(endpoint, _ASK_S) as transport:
            answer = transport.ask(Retire(build_id()), Retired)
    except (BadRequest, WorkerUnavailable):  # connecting will meet whatever is wrong
        return None
    if not answer.is_stopping:
        return None
    old_pid = endpoint.worker_pid()
    deadline = time.monotonic() + _START_S
    while endpoint.is_live() and endpoint.worker_pid() in (None, old_pid):
        if time.monotonic() > deadline:
            raise WorkerTimeout(f"the worker at {endpoint.url} was asked to stop, and has not")
        time.sleep(0.02)
    return msgspec.convert(answer.settings, Settings)


def ensure(
    endpoint: Endpoint, settings: Settings, environ: Mapping[str, str], scratch: Sequence[str] = ()
) -> None:
    """Start a worker that nobody owns. Of many callers at once, one does the starting.

    The `scratch` folders are removed when its service ends.
    """
    deadline = time.monotonic() + _START_S
    directory = os.open(os.path.dirname(endpoint.path), os.O_RDONLY)
    try:
        while not endpoint.is_live():
            try:
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                clear(endpoint)
                with suppress(BadRequest):  # `bridge serve` got there since; look again
                    _spawn(endpoint, settings, environ, scratch=scratch)[0].wait()
                    return
            except (BlockingIOError, EndpointInUse):
                pass  # someone else is starting it, or the last worker is still on its way out
            if time.monotonic() > deadline:
                raise WorkerTimeout(f"no worker came up at {endpoint.url}")
            time.sleep(0.02)
    finally:
        fcntl.flock(directory, fcntl.LOCK_UN)  # closing would leave it with a forked child
        os.close(directory)


def _spawn(
    endpoint: Endpoint,
    settings: Settings,
    environ: Mapping[str, str],
    owner_pid: int = 0,
    scratch: Sequence[str] = (),
) -> tuple[subprocess.Popen[bytes], list[str]]:
    """Start a supervisor in a session of its own, and wait for the URLs that it serves."""
    encoded = msgspec.json.encode(msgspec.structs.replace(settings, endpoint=endpoint.url))
    arguments = [encoded.decode(), str(owner_pid), *scratch]
    search_path = os.pathsep.join(_search_path())
    process = subprocess.Popen(
        [_interpreter(), "-P", "-m", "bridge.supervisor", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env={**environ, "PYTHONPATH": search_path},
        start_new_session=True,
    )
    try:
        return process, _await_report(process, endpoint)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()
        raise


def _search_path() -> Iterator[str]:
    for entry in sys.path:
        with suppress(FileNotFoundError):  # it is relative, and the working directory has gone
            yield os.path.abspath(entry)


def _interpreter() -> str:
    """Where Python is embedded, as in uWSGI, `sys.executable` is the host program or nothing."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    folders = [os.path.join(prefix, "bin") for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    if found := shutil.which(name, path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return found
    raise WorkerUnavailable(
        f"cannot start a worker: {sys.executable!r} is not Python, and there is no {name} in "
        f"{folders[0]} or on the PATH. Start one with `bridge serve`"
    )


def _await_report(process: subprocess.Popen[bytes], endpoint: Endpoint) -> list[str]:
    assert process.stdout is not None
    output = b""
    with process.stdout as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while selector.select(_START_S) and (more := os.read(pipe.fileno(), 65536)):
            output += more
            with suppress(msgspec.DecodeError):
                report = _decode_report(output.splitlines()[-1])
                if isinstance(report, Failure):
                    raise encoding.to_error(report)
                urls: list[str] = report
                return urls
    text = output.decode(errors="replace").strip()[-2000:] or "it gave no reason"
    raise WorkerUnavailable(f"the worker for {endpoint.url} did not start: {text}")


_decode_report = msgspec.json.Decoder(Failure | list[str]).decode
