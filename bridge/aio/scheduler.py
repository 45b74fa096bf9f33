"""Runs a blocking call in a greenlet on the loop's own thread, and awaits whatever it waits for."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import greenlet
from greenlet import getcurrent

from bridge.aio import threads
from bridge.common.cooperative import RUN_S, Scheduler, Stop, or_forever, running

T = TypeVar("T")

_KEPT_GREENLETS = 8


class _Gate:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._future = loop, loop.create_future()

    def open(self) -> None:
        if not (self._future.done() or self._loop.is_closed()):
            self._future.set_result(None)

    def wait(self, timeout_s: float) -> None:
        delay_s = or_forever(timeout_s)
        timer = None if delay_s is None else self._loop.call_later(delay_s, self.open)
        try:
            wait_for(self._future)
        finally:
            if timer:
                timer.cancel()


class _Asyncio(Scheduler):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.loop = loop
        self.idle: list[Any] = []  # greenlets
        self._tasks: set[asyncio.Task[None]] = set()

    def gate(self) -> _Gate:
        return _Gate(self.loop)

    def watch(self, fd: int, callback: Callable[[], None]) -> Stop:
        self.loop.add_reader(fd, callback)
        return partial(self.loop.remove_reader, fd)

    def later(self, delay_s: float, callback: Callable[[], None]) -> Stop:
        return self.loop.call_later(delay_s, callback).cancel

    def spawn(self, call: Callable[[], None]) -> None:
        self._tasks.add(task := self.loop.create_task(run(call)))
        task.add_done_callback(self._tasks.discard)

    @property
    def is_closed(self) -> bool:
        return self.loop.is_closed()

    def caller(self) -> int:
        return id(asyncio.current_task())

    def offload(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        return wait_for(threads.run(call, undo, threads.COPIES))

    def run_build(self, build: Callable[[], Any]) -> Any:
        """A coroutine function runs on the loop, and any other on a thread."""
        if inspect.iscoroutinefunction(build):
            made = build()
        else:
            made = wait_for(threads.run(build, context=copy_context()))
        return wait_for(made) if inspect.iscoroutine(made) else made


class _Latest(threading.local):
    scheduler: _Asyncio | None = None


latest = _Latest()


def wait_for(awaitable: Awaitable[T]) -> T:
    """From inside a call that `run` runs."""
    result: T = getcurrent().parent.switch(awaitable)
    return result


def _serve(calls: list[Any]) -> None:
    """Puts its result or error in the call's place. While idle, it refers to neither."""
    while True:
        try:
            calls.append(calls.pop()(*calls))
        except greenlet.GreenletExit:
            raise
        except BaseException as error:
            calls += (error, _FAILED)
        calls = getcurrent().parent.switch(None)


_FAILED = object()


async def run(call: Callable[..., T], *arguments: Any, completes: bool = False) -> T:
    """Cancelling it acts as Ctrl-C does, at a wait. If it `completes`, that comes at its end."""
    loop, scheduler = asyncio.get_running_loop(), latest.scheduler
    if scheduler is None or scheduler.loop is not loop:
        scheduler = latest.scheduler = _Asyncio(loop)
    if not completes and time.monotonic() - scheduler.yielded_at > RUN_S:
        await asyncio.sleep(0)  # or a channel that is never empty would starve the other tasks
        scheduler.yielded_at = time.monotonic()
    outcome: list[Any] = [*arguments, call]
    idle, cancelled = scheduler.idle, None
    runner = idle.pop() if idle else greenlet.greenlet(_serve)
    step = runner.switch
    value: Any = outcome
    while True:
        runner.parent = own = getcurrent()
        runner.gr_context, running.scheduler = own.gr_context, scheduler
        try:
            awaited = step(value)
        finally:
            running.scheduler = None
        if awaited is None:
            break
        try:
            step, value = runner.switch, await awaited
        except GeneratorExit:  # the task is being collected, so nothing may wait any more
            with suppress(greenlet.error, ValueError):
                runner.parent = getcurrent()
                runner.throw()
            raise
        except asyncio.CancelledError as error:
            cancelled = error if completes else None
            step, value = (runner.switch, None) if completes else (runner.throw, error)
        except BaseException as error:
            step, value = runner.throw, error
        scheduler.yielded_at = time.monotonic()
    runner.gr_context = value = None
    if len(idle) < _KEPT_GREENLETS:
        idle.append(runner)
    result: T = outcome.pop()
    if result is _FAILED:
        raise outcome.pop()
    if cancelled:
        raise cancelled
    return result
