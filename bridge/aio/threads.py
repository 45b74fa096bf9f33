"""Runs long work on a thread, so that cancelling one leaves nothing behind."""

import asyncio
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache, partial
from typing import Generic, TypeVar

from bridge.common import interrupt
from bridge.errors import BridgeError
from bridge.gpu.api import carry_streams

T = TypeVar("T")

COPIES = 16  # threads
_OTHERS = 4096  # for builds and first connections, which may wait for each other
_SETTLE_S = 1.0

_flags: weakref.WeakSet[interrupt.Flag] = weakref.WeakSet()


def _interrupt_all() -> None:
    """A loop may stop without cancelling its tasks, and Python would wait for their threads."""
    for flag in list(_flags):
        flag.is_set = True


threading._register_atexit(_interrupt_all)  # type: ignore[attr-defined]  # `atexit` is too late


@cache
def _pool(_pid: int, size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "bridge-aio")


class _Job(Generic[T]):
    def __init__(self, call: Callable[[], T], undo: Callable[[T], object] | None) -> None:
        self.cancelled = interrupt.Flag()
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
        if self.cancelled.is_set:
            self.undo()

    def undo(self) -> None:
        with suppress(IndexError):
            traceback.clear_frames(self.errors.pop().__traceback__)  # they may pin blocks
        with suppress(IndexError, BridgeError):
            result = self.results.pop()
            if self._undo:
                self._undo(result)


async def run(
    call: Callable[[], T],
    undo: Callable[[T], object] | None = None,
    threads: int = _OTHERS,
    context: Context | None = None,
) -> T:
    """`undo` is given the result of a call that was cancelled too late.

    Cancelling waits for the call to give up, which takes a moment unless the worker is stuck.
    Cancelling again ends that wait, unless the call has committed: its effect must not come later.
    """
    loop, pool, job = asyncio.get_running_loop(), _pool(os.getpid(), threads), _Job(call, undo)
    done = loop.run_in_executor(pool, job.run if context is None else partial(context.run, job.run))
    try:
        await asyncio.shield(done)
    except asyncio.CancelledError:
        job.cancelled.is_set = True
        undone = loop.run_in_executor(_pool(os.getpid(), _OTHERS), job.undo)
        while job.cancelled.has_committed and not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(done)
        await asyncio.wait([done, undone], timeout=_SETTLE_S)
        raise
    if job.errors:
        raise job.errors.pop()
    return job.results.pop()
