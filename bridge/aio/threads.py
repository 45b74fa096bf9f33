"""Runs the blocking client's calls off the loop, so that cancelling one leaves nothing behind."""

import asyncio
import os
import threading
import traceback
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from typing import Any, Generic, Self, TypeVar

from bridge.common import interrupt
from bridge.errors import BadRequest, BridgeError
from bridge.gpu.api import carry_streams

T = TypeVar("T")

_MOST_THREADS = 4096  # each wait has one, and with too few they would starve what they wait for
_SETTLE_S = 1.0

_flags: weakref.WeakSet[threading.Event] = weakref.WeakSet()


def _interrupt_all() -> None:
    """A loop may stop without cancelling its tasks, and Python would wait for their threads."""
    for flag in list(_flags):
        flag.set()


threading._register_atexit(_interrupt_all)  # type: ignore[attr-defined]  # `atexit` is too late


@cache
def _pool(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS, "bridge-aio")


class _Job(Generic[T]):
    def __init__(self, call: Callable[[], T], undo: Callable[[T], object] | None) -> None:
        self.cancelled = threading.Event()
        _flags.add(self.cancelled)
        self.results: list[T] = []  # whoever pops it answers for it
        self.errors: list[BaseException] = []
        self._call, self._undo, self._streams = call, undo, carry_streams()

    def run(self) -> None:
        token = interrupt.flag.set(self.cancelled)
        try:
            with self._streams:
                interrupt.check()
                self.results.append(self._call())
        except BaseException as error:
            self.errors.append(error)
        finally:
            interrupt.flag.reset(token)
            del self._call
        if self.cancelled.is_set():
            self.undo()

    def undo(self) -> None:
        with suppress(IndexError):
            traceback.clear_frames(self.errors.pop().__traceback__)  # they may pin blocks
        with suppress(IndexError, BridgeError):
            result = self.results.pop()
            if self._undo:
                self._undo(result)


async def run(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """`undo` is given the result of a call that was cancelled too late.

    Cancelling waits for the call to give up, which takes a moment unless the worker is stuck.
    """
    loop, pool, job = asyncio.get_running_loop(), _pool(os.getpid()), _Job(call, undo)
    done = loop.run_in_executor(pool, job.run)
    try:
        await asyncio.shield(done)
    except asyncio.CancelledError:
        job.cancelled.set()
        await asyncio.wait([done, loop.run_in_executor(pool, job.undo)], timeout=_SETTLE_S)
        raise
    if job.errors:
        raise job.errors.pop()
    return job.results.pop()


async def finish(call: Callable[[], object]) -> None:
    """For a call that lets go of something, and so goes on even if it is cancelled."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(_pool(os.getpid()), call))


def on_loop_if_async(function: Callable[[], Any]) -> Callable[[], Any]:
    """The function, for a thread to call. A coroutine that it gives is run on this loop."""
    loop = asyncio.get_running_loop()

    def call() -> Any:
        if not asyncio.iscoroutine(result := function()):
            return result
        future = asyncio.run_coroutine_threadsafe(result, loop)
        try:
            while not wait([future], interrupt.SLICE_S).done:
                interrupt.check()
        finally:
            future.cancel()
        return future.result()

    return call if callable(function) else function


class Opening(Generic[T]):
    """Opens its blocking counterpart when it is awaited, entered or first used."""

    def __init__(self, opener: Callable[[], Awaitable[T]], close: Callable[[T], object]) -> None:
        self._opened: T | None = None
        self._opener, self._close = opener, close
        self._lock = asyncio.Lock()

    async def _open(self) -> T:
        if self._opened is None:
            async with self._lock:
                if self._opened is None:
                    self._opened = await self._opener()
        return self._opened

    async def _shut(self) -> None:
        if self._opened is not None:
            await finish(partial(self._close, self._opened))

    @property
    def _blocking(self) -> T:
        if self._opened is None:
            raise BadRequest(f"await this {type(self).__name__} first, or use `async with`")
        return self._opened

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shut()
