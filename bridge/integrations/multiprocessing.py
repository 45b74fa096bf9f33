"""Has `multiprocessing`'s queues and pools pass large arrays and tables through the bridge."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.queues
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any

from bridge import api
from bridge.client.lowlevel import LowLevel
from bridge.common.policy import explain
from bridge.common.sizes import parse_size
from bridge.common.warning import never_raising
from bridge.errors import BadRequest, BridgeError, ZeroCopyUnavailable
from bridge.integrations import _pool_messages, _private_parts
from bridge.integrations._pickling import Pickler, client_at
from bridge.integrations._repeats import repeats
from bridge.integrations._unread import unread

__all__ = ["disable", "enable"]

# The standard library has no hook that leaves connections to other machines alone.
_PRIVATE_PARTS = (
    "multiprocessing.pool:Pool._setup_queues(self)",
    "multiprocessing.pool:worker",
    "multiprocessing.process:_current_process._config",
    "multiprocessing.queues:Queue._feed(buffer, notempty, send_bytes)",
    "multiprocessing.queues:_ForkingPickler",
)
_queues: Any = multiprocessing.queues
_Connection: Any = multiprocessing.connection.Connection
_Executor: Any = ProcessPoolExecutor
_Pool: Any = multiprocessing.pool.Pool

_replaced: dict[tuple[Any, str], Any] = {}  # what each had, or None if it inherited it


class _Writing(threading.local):
    """What this thread pickles for."""

    pipe: Any = None
    is_for_pool = False

    def begin(self, pipe: Any) -> None:
        """For a method that has been asked to send something."""
        self.pipe = pipe
        self.is_for_pool = sys._getframe(2).f_globals.get("__name__") == "multiprocessing.pool"


_writing = _Writing()


@dataclass(frozen=True)
class _Setting:
    """It stands in for the queues' pickler."""

    endpoint: str
    least_bytes: int
    session: int  # of the process that first called `enable`
    older_pipes: frozenset[int]  # the inodes of those whose reader may outlive that process
    pool_sessions: dict[int, int]  # each of which ends with its pool, by the inodes of its pipes

    def __reduce__(self) -> Any:
        """So that a spawned child, which is sent its parent's configuration, takes part."""
        sessions = self.pool_sessions.copy()  # another thread may be ending a pool
        return _install, astuple(replace(self, pool_sessions=sessions))

    def dumps(self, value: Any, protocol: int | None = None) -> memoryview:
        pipe = _writing.pipe
        is_for_pool = _writing.is_for_pool
        _writing.is_for_pool = False
        inode = _inode_of(pipe) if pipe and (self.older_pipes or self.pool_sessions) else None
        if value is None or (self.older_pipes and (inode is None or inode in self.older_pipes)):
            return ForkingPickler.dumps(value, protocol)
        session = self.pool_sessions.get(inode or 0, self.session)
        pickler = _Bounded(self.endpoint, self.least_bytes, session, protocol)
        if is_for_pool or _pool_messages.is_an_executors(value):
            pickled = _pack_for_pool(pickler, value, protocol)
        else:
            pickled = pickler.pack(value)
        unread.add(pickler.sent)
        return pickled

    def adopt(self, pool: Any, tasks_name: str, results_name: str) -> Callable[[], None] | None:
        """Has whatever is left in a pool's two queues freed when it drops that of its results.

        The function that this returns frees it at once.
        """
        try:
            results = getattr(pool, results_name)
            inodes = [_inode_of(queue._writer) for queue in (getattr(pool, tasks_name), results)]
        except AttributeError:
            disable()
            _private_parts.warn_of_change("the way in which a pool keeps its queues")
            return None
        with never_raising(), suppress(BridgeError):  # its data will be pickled
            return self._begin_session(inodes, results)
        return None

    def _begin_session(self, inodes: list[int], holder: Any) -> Callable[[], None]:
        """For those pipes. It ends with `holder`."""
        owner = api.connect(self.endpoint)
        self.pool_sessions.update(dict.fromkeys(inodes, LowLevel(owner).session_id))

        def end() -> None:
            for inode in inodes:
                del self.pool_sessions[inode]
            owner.disconnect()

        finalizer = weakref.finalize(holder, end)
        finalizer.atexit = False  # the program's own exit handlers may use the pool
        return finalizer

    loads = staticmethod(ForkingPickler.loads)


def _inode_of(pipe: Any) -> int:
    return os.fstat(pipe.fileno()).st_ino


def _pack_for_pool(pickler: Pickler, value: Any, protocol: int | None) -> memoryview:
    message = _pool_messages.recognize(value)
    if message is None:
        with never_raising():
            _private_parts.warn_of_change("the form of a pool's messages")
        return ForkingPickler.dumps(value, protocol)
    pickler.is_task = message.is_task
    try:
        pickled = pickler.pack(value)
    finally:
        if message.is_task:
            repeats.end_task()
    if not pickler.sent:
        return pickled
    return ForkingPickler.dumps(pickler.guarded(pickled, message.failed), protocol)


class _Bounded(Pickler):
    def has_room(self, client: LowLevel, size_bytes: int) -> bool:
        return unread.has_room(client, size_bytes)


def enable(endpoint: str | None = None, *, least_bytes: int | str = "256KiB") -> None:
    """From now on, in this process and the children that it starts.

    NumPy arrays and Arrow buffers of `least_bytes` or more go through the worker that
    `bridge.connect(endpoint)` finds. What nobody has received is freed with its pool, or else when
    this process ends, or the ancestor that called this first.
    """
    try:
        least = parse_size(least_bytes)
    except ValueError as error:
        raise BadRequest(f"least_bytes: expected {error}, got {least_bytes!r}") from None
    if not _replaced and not _private_parts.are_there(*_PRIVATE_PARTS):
        return
    client = client_at(endpoint)
    if reason := LowLevel(client).fallback_reason():
        raise ZeroCopyUnavailable(f"this needs shared memory, but {explain(reason)}", reason)
    inherited = _configuration().get("bridge") if _is_child() else None
    if inherited and inherited.endpoint == client.endpoint:
        owner = inherited.session, inherited.older_pipes, inherited.pool_sessions
    else:
        owner = LowLevel(client).session_id, _open_pipes() if _is_child() else frozenset(), {}
    _configuration()["bridge"] = _install(client.endpoint, least, *owner)


def disable() -> None:
    """Pickle everything again. What is on its way still arrives."""
    if _replaced:
        _configuration().pop("bridge", None)
    while _replaced:
        (owner, name), usual = _replaced.popitem()
        if usual is None:
            delattr(owner, name)
        else:
            setattr(owner, name, usual)


def _is_child() -> bool:
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_starting or multiprocessing.parent_process() is not None


def _open_pipes() -> frozenset[int]:
    inodes = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISFIFO((status := os.fstat(int(name))).st_mode):
                inodes.add(status.st_ino)
    return frozenset(inodes)


def _configuration() -> dict[str, Any]:
    process: Any = multiprocessing.current_process()
    found: dict[str, Any] = process._config
    return found


def _usual(owner: Any, name: str) -> Any:
    """What it had before `enable`."""
    _replaced.setdefault((owner, name), vars(owner).get(name))
    usual = _replaced[owner, name] or getattr(super(owner, owner), name)
    return getattr(usual, "__func__", usual)


def _install(*fields: Any) -> _Setting:
    setting = _Setting(*fields)
    usual_send = _usual(_Connection, "send")
    usual_feed = _usual(_queues.Queue, "_feed")
    usual_put = _usual(_queues.SimpleQueue, "put")
    usual_set_up = _usual(_Pool, "_setup_queues")
    usual_terminate = _usual(_Pool, "terminate")
    usual_init = _usual(_Executor, "__init__")
    _usual(_queues, "_ForkingPickler")

    def send(self: Any, obj: Any) -> None:
        if self.readable:  # a pool writes to a one-way pipe; anything else may be a socket
            usual_send(self, obj)
        else:
            _writing.begin(self)
            self.send_bytes(setting.dumps(obj))

    def feed(buffer: Any, notempty: Any, send_bytes: Any, *others: Any) -> None:
        _writing.begin(getattr(send_bytes, "__self__", None))
        usual_feed(buffer, notempty, send_bytes, *others)

    def put(self: Any, obj: Any) -> None:
        _writing.begin(getattr(self, "_writer", None))
        usual_put(self, obj)

    def set_up(self: Any) -> None:
        usual_set_up(self)
        self._end_bridge_session = setting.adopt(self, "_inqueue", "_outqueue")

    @wraps(usual_init)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        usual_init(self, *arguments, **options)
        setting.adopt(self, "_call_queue", "_result_queue")

    def terminate(self: Any) -> None:
        usual_terminate(self)
        if end := getattr(self, "_end_bridge_session", None):
            end()

    _Connection.send = send
    _queues.Queue._feed = staticmethod(feed)
    _queues.SimpleQueue.put = put
    _Pool._setup_queues = set_up
    _Pool.terminate = terminate
    _Executor.__init__ = init
    _queues._ForkingPickler = setting
    return setting
