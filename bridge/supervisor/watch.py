"""Forks a worker, keeps what it leaves, and forks another when it crashes."""

import mmap
import os
import resource
import select
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from bridge import _native, keys
from bridge.config import Settings
from bridge.endpoint import GAVE_UP, Endpoint
from bridge.errors import WorkerUnavailable
from bridge.sizes import round_up, short_size
from bridge.supervisor import listeners
from bridge.supervisor.claim import RESTARTING, claim, set_holder
from bridge.wire import codec
from bridge.wire.messages import Seat
from bridge.worker import journal, loop
from bridge.worker.estate import Estate
from bridge.worker.host import HostMemory
from bridge.worker.journal import Counter
from bridge.worker.service import log
from bridge.worker.store import BOARDS, ENTRIES

_STEADY_S = 0.25  # a worker that has served this long ends a run of crashes
_AT_ONCE = 3  # restarts in such a run, before they back off
_MOST_BACKOFF_S = 0.25
_STOP_S = 5.0
_STOPPING = (signal.SIGINT, signal.SIGTERM)
_MESSAGE_BYTES = 128 << 10


def run(
    endpoint: Endpoint,
    settings: Settings,
    on_ready: Callable[[Estate], None],
    owner_pid: int | None = None,
    on_claimed: Callable[[], None] = lambda: None,
) -> None:
    """Serve until stopped. Exits with status 1 if the worker keeps crashing."""
    os.umask(0o077)
    with suppress(ValueError, OSError):  # each client takes a few descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    own_keys = keys.for_worker(settings)
    with ExitStack() as stack:
        lock = stack.enter_context(claim(endpoint))
        on_claimed()
        estate = _gather(stack, endpoint, settings, own_keys)
        _Supervisor(stack, estate, lock, owner_pid, on_ready).run()


def _gather(
    stack: ExitStack, endpoint: Endpoint, settings: Settings, own_keys: keys.Keys | None
) -> Estate:
    capacity = settings.capacity or HostMemory().limit() // 2
    where = endpoint.url + (f" and {settings.listen}" if settings.listen else "")
    try:
        size = round_up(capacity, mmap.PAGESIZE)
        segments = _native.Segments(int.from_bytes(os.urandom(8)), ENTRIES, BOARDS, size)
        remote = listeners.on_ports(stack, settings.listen) if settings.listen else []
        attach = listeners.on_path(stack, endpoint.attach_path)
        events = {endpoint.telemetry_url: listeners.on_path(stack, endpoint.telemetry_path)}
        requests = {endpoint.url: listeners.on_path(stack, endpoint.path)}
    except OSError as error:
        raise WorkerUnavailable(
            f"cannot serve at {where} with a capacity of {short_size(capacity)}: {error}"
        ) from None
    requests.update(remote[:1])
    events.update(remote[1:])
    words = journal.new_memory()
    return Estate(endpoint, settings, capacity, segments, words, requests, events, attach, own_keys)


def _cause(exit_code: int) -> str:
    try:
        return f"it was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"its exit status was {exit_code}"


class _Supervisor:
    def __init__(
        self,
        stack: ExitStack,
        estate: Estate,
        lock: int,
        owner_pid: int | None,
        on_ready: Callable[[Estate], None],
    ) -> None:
        self._estate = estate
        self._lock = lock
        self._owner_pid = owner_pid
        self._on_ready: Callable[[Estate], None] | None = on_ready
        self._stopping = False
        self._ready_at: float | None = None
        self._failure = ""  # the last worker's own account
        self._inbox, self._outbox = map(
            stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM)
        )
        self._outbox.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _MESSAGE_BYTES)
        self._signals, writer = map(stack.enter_context, socket.socketpair())
        for end in (self._inbox, self._signals, writer):
            end.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _STOPPING:
            signal.signal(number, self._stop)
        # A mask is inherited from whichever thread started us.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD, *_STOPPING))

    def run(self) -> None:
        crashes, estate = 0, self._estate
        while not self._stopping:
            code = self._watch(self._fork())
            if code == 0 or self._stopping:
                return
            cause = self._failure or _cause(code)
            if self._on_ready:
                size = short_size(estate.capacity_bytes)
                raise WorkerUnavailable(
                    f"cannot serve at {estate.endpoint.url} with a capacity of {size}: {cause}"
                )
            is_steady = self._ready_at and time.monotonic() - self._ready_at > _STEADY_S
            crashes = 1 if is_steady else crashes + 1
            if crashes > estate.settings.max_restarts:
                message = f"{GAVE_UP} after {crashes} crashes in a row; the last time, {cause}"
                log.error("%s", message)  # clients find it there
                raise SystemExit(1)
            log.warning("%s, because %s", RESTARTING, cause)
            if crashes > _AT_ONCE:
                time.sleep(min(0.005 * 2 ** min(crashes - _AT_ONCE, 9), _MOST_BACKOFF_S))

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _fork(self) -> int:
        self._ready_at, self._failure, own_pid = None, "", os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING)  # until the worker has its own handlers
        with warnings.catch_warnings(action="ignore"):  # our other thread only sleeps
            pid = os.fork()
        if pid == 0:
            code = 1
            try:
                _native.die_with_parent()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                code = loop.run(self._estate, self._outbox, own_pid)
                sys.stderr.flush()
            finally:
                os._exit(code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPING)
        set_holder(self._lock, pid)
        return pid

    def _watch(self, pid: int) -> int:
        """Gives its exit code."""
        kill_at = None
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG)
            self._read_inbox()  # after that, so that its last words count
            if ended:
                return os.waitstatus_to_exitcode(status)
            if self._owner_pid is not None and os.getppid() != self._owner_pid:
                self._estate.journal_words[Counter.ORPHANED] = 1
            if self._stopping and kill_at is None:
                kill_at = time.monotonic() + _STOP_S
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
            elif kill_at and time.monotonic() > kill_at:
                os.kill(pid, signal.SIGKILL)
            select.select([self._inbox, self._signals], [], [], 1)
            with suppress(BlockingIOError):
                self._signals.recv(4096)

    def _read_inbox(self) -> None:
        with suppress(BlockingIOError):
            while True:
                message, fds, _, _ = socket.recv_fds(self._inbox, _MESSAGE_BYTES, 1)
                topic, key, value = msgspec.msgpack.decode(message)
                self._keep(topic, key, value, fds)

    def _keep(self, topic: str, key: int, value: Any, fds: list[int]) -> None:
        if topic == "failure":
            self._failure = value
        elif topic == "ready":
            self._ready_at = time.monotonic()
            if on_ready := self._on_ready:
                self._on_ready = None
                on_ready(self._estate)
        elif value is None:
            self._estate.facts.get(topic, {}).pop(key, None)
            if topic == "seat" and key in self._estate.seats:
                self._estate.seats.pop(key).close()
        elif topic != "seat" or fds:
            self._estate.facts.setdefault(topic, {})[key] = value
            if fds:
                self._seat(key, value, socket.socket(fileno=fds[0]))

    def _seat(self, board: int, fact: list[Any], peer: socket.socket) -> None:
        """A client gets its seat from here, so it has one only if the next worker knows of it."""
        self._estate.seats[board] = peer
        try:
            socket.send_fds(peer, [codec.encode(Seat(board, *fact[:2]))], self._estate.segments.fds)
        except OSError:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
