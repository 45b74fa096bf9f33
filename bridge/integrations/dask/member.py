"""A Dask worker that has joined its host's bridge."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import distributed

from bridge._native import trim_heap
from bridge.client.builds.private import WORTH_RETURNING_BYTES
from bridge.integrations.dask.host import Host

T = TypeVar("T")

log = logging.getLogger("bridge.dask")


class Member:
    """Make it on the worker's event loop. Its methods are for the threads of tasks."""

    def __init__(self, worker: Any, host: Host, unused_ttl_s: float | None) -> None:
        self.worker = worker
        self.host = host
        self.unused_ttl_s = unused_ttl_s
        self._large_put_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    @property
    def can_wait(self) -> bool:
        """A task that is a coroutine runs on the loop that would bring the answer."""
        return threading.get_ident() != self._loop_thread

    def note_put(self, size_bytes: int) -> None:
        if size_bytes >= WORTH_RETURNING_BYTES:
            self._large_put_at = time.time()

    def on_task_ended(self, key: Any) -> None:
        """On the loop. The allocator would keep the pages of the original that a task has put."""
        task = self.worker.state.tasks.get(key)
        if task and task.start_time and task.start_time <= self._large_put_at:
            self._loop.run_in_executor(None, trim_heap)

    def ask(self, op: str, **fields: Any) -> Any:
        """Calls a handler of the scheduler's."""
        handler = getattr(self.worker.scheduler, op)
        return self._wait_for(handler(**fields))

    def on_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """For the worker's own state, which is not safe from threads."""

        async def call() -> T:
            return function(*arguments)

        return self._wait_for(call())

    def _wait_for(self, answer: Coroutine[Any, Any, T]) -> T:
        """Outside the caller's context, or what Dask reads would count as a build's input."""
        pending = Context().run(asyncio.run_coroutine_threadsafe, answer, self._loop)
        return pending.result()


members: dict[Any, Member] = {}  # by their Dask workers. As a rule, a process has one.


def current_member() -> Member | None:
    """That of the running task. Dask does not know the threads that a task has started."""
    with suppress(ValueError):
        return members.get(distributed.get_worker())
    return next(reversed([*members.values()]), None)


def host_for(host_id: str = "") -> Host | None:
    """The one with that id, if this process has joined it, and otherwise the current member's."""
    named = (member for member in [*members.values()] if member.host.id == host_id)
    member = next(named, None) or current_member()
    return member.host if member else None


def restart(worker: Any) -> None:
    """For one whose results have gone with the bridge. Dask then computes those again."""
    log.error("the host's bridge has ended with values that only it had, so this worker restarts")
    worker.loop.add_callback(worker.close, nanny=False, reason="bridge-lost")
