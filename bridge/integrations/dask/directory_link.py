"""A Dask worker's side of the directory. Its methods are for any thread."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import cloudpickle

from bridge.integrations.dask import directory
from bridge.integrations.dask.cluster import Source
from bridge.integrations.dask.directory import Answer, Directory, Question

_POLL_S = 0.5  # of a wait in the scheduler, which must end well before the asker's patience

cloudpickle.register_pickle_by_value(directory)


class DirectoryLink:
    def __init__(self, worker: Any) -> None:
        """On the worker's event loop."""
        self.address: str = worker.contact_address or worker.address
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._jobs: dict[str, str] = {}  # each ticket's key

    async def install(self) -> None:
        await self._worker.scheduler.register_scheduler_plugin(
            plugin=cloudpickle.dumps(Directory()), name=Directory.name, idempotent=True
        )

    @property
    def can_wait(self) -> bool:
        """A task that is a coroutine runs on the loop that would bring the answer."""
        return threading.get_ident() != self._loop_thread

    def ask(self, key: str, question: Question, wait_s: float) -> Answer | None:
        """None if the scheduler does not answer. Otherwise, the caller must `end` the ticket."""
        self._jobs[question.ticket] = key
        locate = self._worker.scheduler.bridge_locate
        reply = self._call(locate, key=key, question=tuple(question), wait_s=_POLL_S)
        try:
            return Answer(*reply.result(wait_s))
        except BaseException as error:
            reply.add_done_callback(lambda _: self.end(question.ticket, 0))
            if not isinstance(error, OSError):  # which a time-out is too
                raise
        return None

    def key_of(self, name: str, version: object, wait_s: float | None) -> str:
        """Raises `OSError` if the scheduler does not answer."""
        ask = self._worker.scheduler.bridge_key
        reply = self._call(ask, name=name, version=version, worker=self.address)
        return str(reply.result(wait_s))

    def end(self, ticket: str, silent_s: float, had_job: bool = True) -> None:
        key = self._jobs.pop(ticket)
        if had_job:
            self._send("bridge_end", key=key, ticket=ticket, silent_s=silent_s)

    def have(self, key: str, source: Source) -> None:
        self._send("bridge_have", key=key, place=tuple(source))

    def release(self, key: str, source: Source) -> None:
        self._send("bridge_release", key=key, ref_id=source.ref_id)

    def renew(self) -> None:
        if jobs := list(self._jobs.items()):
            self._send("bridge_renew", jobs=jobs)

    def _call(self, method: Callable[..., Coroutine[Any, Any, Any]], **fields: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(method(**fields), self._loop)

    def _send(self, op: str, **fields: Any) -> None:
        """These arrive in order, on the stream that Dask's own reports take."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._worker.batched_send, {"op": op, **fields})
