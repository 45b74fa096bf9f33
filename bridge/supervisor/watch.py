"""Forks a worker, keeps what it leaves, and forks another when it crashes."""

import gc
import os
import resource
import select
import shutil
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from bridge import _native
from bridge.common import keys
from bridge.common.config import Settings
from bridge.common.endpoint import GAVE_UP, UNSAVED, UNSAVED_STATUS, Endpoint
from bridge.common.sizes import short_size
from bridge.errors import BridgeError, WorkerUnavailable
from bridge.supervisor import listeners
from bridge.supervisor.endpoint_lock import RESTARTING, EndpointLock
from bridge.supervisor.hangs import HangDetector
from bridge.worker.disk.directory import open_data_dir
from bridge.worker.guard import log, log_to_stderr
from bridge.worker.net import loop
from bridge.worker.net.supervisor_socket import SupervisorSocket
from bridge.worker.recovery import checkpoint, journal
from bridge.worker.recovery.inherited import InheritedState
from bridge.worker.recovery.journal import Counter
from bridge.worker.store.host import make_resident
from bridge.worker.store.memory_limits import HostMemory
from bridge.worker.store.store import new_memory

_STEADY_S = 0.25  # a worker that has served this long ends a run of crashes
_AT_ONCE = 3  # restarts in such a run, before they back off
_MOST_BACKOFF_S = 0.25
_STOP_S = 5.0
_DUMP_S = 0.25  # for a hung worker to log where it is
_STOPPING = (signal.SIGINT, signal.SIGTERM)
_CHECK_S = 0.5  # how often it looks for its owner and its socket files


def run(
    endpoint: Endpoint,
    settings: Settings,
    on_ready: Callable[[InheritedState], None],
    owner_pid: int | None = None,
    on_locked: Callable[[], None] = lambda: None,
    scratch: Sequence[str] = (),
) -> None:
    """Serve until stopped. Exits with status 1 if the worker keeps crashing.

    `scratch` are folders that mean nothing without this service, and that it removes as it ends.
    """
    gc.freeze()  # the modules are never garbage, and a collection would copy their pages in a fork
    os.umask(0o077)
    log_to_stderr()
    with suppress(ValueError, OSError):  # each client takes a few descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    own_keys = keys.for_worker(settings)
    with ExitStack() as stack:
        lock = stack.enter_context(EndpointLock(endpoint))
        on_locked()
        removals = stack.enter_context(ExitStack())  # while no successor can have started
        inherited = _gather(stack, lock, settings, own_keys)
        for folder in scratch:
            removals.callback(shutil.rmtree, folder, ignore_errors=True)
        _Supervisor(stack, inherited, lock, owner_pid, on_ready).run()


def _gather(
    stack: ExitStack, lock: EndpointLock, settings: Settings, own_keys: keys.Keys | None
) -> InheritedState:
    endpoint = lock.endpoint
    capacity = settings.capacity or HostMemory().limit() // 2
    where = endpoint.url + (f" and {settings.listen}" if settings.listen else "")
    data_dir = stack.enter_context(open_data_dir(settings))
    try:
        shared = new_memory(capacity)
        make_resident(shared, settings.reserve, capacity, HostMemory().headroom)
        remote = listeners.on_ports(stack, settings.listen) if settings.listen else []
        attach = lock.listen(endpoint.attach_path)
        events = {endpoint.telemetry_url: lock.listen(endpoint.telemetry_path)}
        requests = {endpoint.url: lock.listen(endpoint.path)}
        memory = journal.new_memory(), checkpoint.new_memory()
    except OSError as error:
        raise WorkerUnavailable(
            f"cannot serve at {where} with a capacity of {short_size(capacity)}: {error}"
        ) from None
    requests.update(remote[:1])
    events.update(remote[1:])
    return InheritedState(
        endpoint, settings, capacity, shared, *memory, requests, events, attach, own_keys, data_dir
    )


def _cause(exit_code: int) -> str:
    try:
        return f"it was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"its exit status was {exit_code}"


class _Supervisor:
    def __init__(
        self,
        stack: ExitStack,
        inherited: InheritedState,
        lock: EndpointLock,
        owner_pid: int | None,
        on_ready: Callable[[InheritedState], None],
    ) -> None:
        self._inherited = inherited
        self._lock = lock
        self._is_reachable = True
        self._owner_pid = owner_pid
        self._on_ready: Callable[[InheritedState], None] | None = on_ready
        self._stopping = False
        self._ready_at: float | None = None
        self._failure = ""  # the last worker's own account
        ends = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        self._socket, self._workers_socket = map(SupervisorSocket, ends)
        self._signals, writer = map(stack.enter_context, socket.socketpair())
        for end in (self._signals, writer):
            end.setblocking(False)
        self._poll, self._session_of = select.poll(), dict[int, int]()  # sessions, by descriptor
        for end in (self._socket.socket, self._signals):
            self._poll.register(end, select.POLLIN)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _STOPPING:
            signal.signal(number, self._stop)
        # A mask is inherited from whichever thread started us.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD, *_STOPPING))

    def run(self) -> None:
        crashes, inherited = 0, self._inherited
        inherited.journal_words[Counter.STARTED_NS] = _native.now_ns()
        while not self._is_stopping:
            code = self._watch(self._fork())
            if code == 0:
                return
            if self._is_stopping:
                break
            cause = self._failure or _cause(code)
            if self._on_ready:
                size = short_size(inherited.capacity_bytes)
                raise WorkerUnavailable(
                    f"cannot serve at {inherited.endpoint.url} with a capacity of {size}: {cause}"
                )
            is_steady = self._ready_at and time.monotonic() - self._ready_at > _STEADY_S
            crashes = 1 if is_steady else crashes + 1
            if crashes > inherited.settings.max_restarts:
                message = f"{GAVE_UP} after {crashes} crashes in a row; the last time, {cause}"
                log.error("%s", message)  # clients find it there
                raise SystemExit(1)
            log.warning("%s, because %s", RESTARTING, cause)
            inherited.journal_words[Counter.RESTARTS] += 1
            if crashes > _AT_ONCE:
                time.sleep(min(0.005 * 2 ** min(crashes - _AT_ONCE, 9), _MOST_BACKOFF_S))
        if inherited.data_dir and not self._on_ready:
            self._save_with_another_worker()

    @property
    def _is_stopping(self) -> bool:
        return self._stopping or bool(self._inherited.journal_words[Counter.STOPPING])

    @property
    def _is_saving(self) -> bool:
        """That may take any time."""
        return bool(self._inherited.data_dir and self._inherited.journal_words[Counter.STOPPING])

    def _save_with_another_worker(self) -> None:
        """The last one has crashed, hung or failed before it had saved the durable groups."""
        self._inherited.journal_words[Counter.STOPPING] = 1
        self._inherited.journal_words[Counter.RESTARTS] += 1
        if code := self._watch(self._fork()):
            log.error("%s: %s", UNSAVED, self._failure or _cause(code))
            raise SystemExit(UNSAVED_STATUS)

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _fork(self) -> int:
        self._ready_at, self._failure, own_pid = None, "", os.getpid()
        self._inherited.journal_words[Counter.HEARTBEAT] = 0
        for _, _, unread in self._workers_socket.receive():  # the inherited state has them
            for listener in unread:
                listener.close()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)  # until the worker has its own handlers
        with warnings.catch_warnings(action="ignore"):  # our other thread only sleeps
            pid = os.fork()
        if pid == 0:
            code = 1
            try:
                _native.die_with_parent()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                code = loop.run(self._inherited, self._workers_socket, own_pid)
                sys.stderr.flush()
            finally:
                os._exit(code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)
        self._lock.set_holder(pid)
        return pid

    def _watch(self, pid: int) -> int:
        """Gives its exit code."""
        kill_at, check_at = None, time.monotonic() + _CHECK_S
        hangs = HangDetector(pid, self._inherited.settings.hang_timeout_s)
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            self._read_messages()  # after that, so that its last message counts
            if ended:
                return os.waitstatus_to_exitcode(status)
            if self._owner_pid is not None and os.getppid() != self._owner_pid:
                self._inherited.journal_words[Counter.ORPHANED] = 1
            if self._stopping and kill_at is None:
                kill_at = time.monotonic() + _STOP_S
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
            elif kill_at and time.monotonic() > kill_at and not self._is_saving:
                os.kill(pid, signal.SIGKILL)
            if time.monotonic() >= check_at and not self._stopping:
                check_at = time.monotonic() + _CHECK_S
                self._stay_reachable()
                if not kill_at and hangs.has_hung(self._inherited.journal_words[Counter.HEARTBEAT]):
                    self._failure = f"it had hung for {hangs.silent_s:.0f} s"
                    os.kill(pid, loop.DUMP_SIGNAL)
                    kill_at = time.monotonic() + _DUMP_S
            for fd, _ in self._poll.poll(1000 * _CHECK_S):
                if fd in self._session_of:  # the client or the worker has hung up
                    self._poll.unregister(fd)
                    self._inherited.attach_sockets.pop(self._session_of.pop(fd)).close()
            with suppress(BlockingIOError):
                self._signals.recv(4096)

    def _read_messages(self) -> None:
        for topic, value, sockets in self._socket.receive():
            if topic == "failure":
                self._failure = value
            elif topic == "ready":
                self._ready_at = time.monotonic()
                if on_ready := self._on_ready:
                    self._on_ready = None
                    on_ready(self._inherited)
            for peer in sockets:  # an attach socket, which must stay open while there is no worker
                self._inherited.attach_sockets[value], self._session_of[peer.fileno()] = peer, value
                self._poll.register(peer, select.POLLHUP)

    def _stay_reachable(self) -> None:
        """Listen again if a cleaner of temporary files has removed a socket."""
        inherited, endpoint = self._inherited, self._inherited.endpoint
        try:
            for path, listener in self._lock.restore():
                if path == endpoint.attach_path:
                    inherited.attach = listener
                else:
                    by_url = inherited.requests if path == endpoint.path else inherited.events
                    by_url[f"ipc://{path}"] = listener
                self._socket.send("listener", path, [listener])
        except (OSError, BridgeError) as error:
            if self._is_reachable:
                log.error("the sockets were removed, and cannot be made again yet: %s", error)
            self._is_reachable = False
        else:
            self._is_reachable = True
