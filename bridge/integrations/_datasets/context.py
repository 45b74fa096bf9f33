"""A `multiprocessing` context whose processes get a dataset's arrays through the arena."""

import multiprocessing
import multiprocessing.queues
import weakref
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from bridge.integrations import _private_parts
from bridge.integrations._datasets import sending
from bridge.integrations._datasets.copies import Copies


def sharing_context(given: BaseContext | None, endpoint: str | None) -> BaseContext | None:
    """Another library's context is left as it is."""
    if given is None or type(given).__module__ == BaseContext.__module__:
        return SharingContext(given, endpoint)
    return given


class _Queue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    copies: Copies | None = None  # of all the workers, if this gives the first its tasks
    first_queue: "weakref.ref[_Queue] | None" = None  # that one, if this takes their batches

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if self.copies and type(obj).__name__ == "_ResumeIteration":  # a new epoch begins
            self.copies.refresh_tensors()
        super().put(obj, block, timeout)

    def close(self) -> None:
        self.copies = None
        super().close()


class SharingContext(BaseContext):
    def __init__(self, given: BaseContext | None, endpoint: str | None) -> None:
        self._given = given
        self._endpoint = endpoint

    def get_context(self, method: str | None = None) -> Any:
        return (self._given or multiprocessing).get_context(method)

    def get_start_method(self, allow_none: bool = False) -> Any:
        return (self._given or multiprocessing).get_start_method(allow_none)

    def Queue(self, maxsize: int = 0) -> _Queue:
        return _Queue(maxsize, ctx=self.get_context())

    def Process(self, *positional: Any, **keywords: Any) -> BaseProcess:
        process: BaseProcess = self.get_context().Process(*positional, **keywords)
        if self.get_start_method() == "fork":
            return process
        if copies := self._copies_for(keywords.get("args", ())):
            sending.install()
            sending.loader_workers[process] = copies
        return process

    def _copies_for(self, arguments: tuple[Any, ...]) -> Copies | None:
        """A worker is given a queue of its own, and then one that all of the workers have."""
        queues = [argument for argument in arguments if isinstance(argument, _Queue)]
        if len(queues) != 2:
            _private_parts.warn_of_change("the way in which a loader starts its workers")
            return None
        own, common = queues
        first = common.first_queue and common.first_queue()
        if not first:
            first = own
            first.copies = Copies(self._endpoint)
            common.first_queue = weakref.ref(first)
        return first.copies
