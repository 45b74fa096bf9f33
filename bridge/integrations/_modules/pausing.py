"""Keeps other threads out of a module while it is changed, at no cost the rest of the time.

A request is a call of any method of the module or of a submodule. Those that have begun run to
their end. A new one waits at the first attribute that it reads, so it has seen nothing of the old
version. Hooks could not do that, since they miss `generate` and a direct call of `forward`.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from types import FrameType
from typing import Any

from torch.nn import Module

from bridge.errors import WaitTimeout

_POLL_S = 0.001


class _Gate:
    def __init__(self, owners: Iterable[Any]) -> None:
        self._owners = set(map(id, owners))
        self._changer = threading.get_ident()
        self._begun: set[FrameType] = set()  # a frame of each request that may run to its end
        self._has_looked = threading.Event()
        self._is_open = threading.Event()
        self._own_getter = vars(Module).get("__getattribute__")

    def close(self) -> None:
        usual = Module.__getattribute__

        def get(module: Any, name: str) -> Any:
            if id(module) in self._owners and threading.get_ident() != self._changer:
                self._wait_unless_begun()
            return usual(module, name)

        Module.__getattribute__ = get

    def await_requests(self, timeout_s: float | None) -> None:
        self._begun = set(self._requests())
        self._has_looked.set()
        started = time.monotonic()
        while any(not self._begun.isdisjoint(stack) for stack in _other_stacks()):
            if timeout_s is not None and time.monotonic() - started > timeout_s:
                raise WaitTimeout(
                    f"another thread has been in a method of the module for {timeout_s:g} s, so "
                    "the module was left as it was"
                )
            time.sleep(_POLL_S)

    def open(self) -> None:
        self.remove()
        self._has_looked.set()
        self._is_open.set()

    def remove(self) -> None:
        if self._own_getter:
            Module.__getattribute__ = self._own_getter
        elif "__getattribute__" in vars(Module):
            del Module.__getattribute__

    def _requests(self) -> Iterator[FrameType]:
        for stack in _other_stacks():
            for frame in reversed(stack):
                is_method = frame.f_code.co_varnames[:1] == ("self",)
                if is_method and id(frame.f_locals.get("self")) in self._owners:
                    yield frame
                    break

    def _wait_unless_begun(self) -> None:
        self._has_looked.wait()
        if self._begun.isdisjoint(_stack_of(sys._getframe())):
            self._is_open.wait()


def _stack_of(frame: FrameType) -> list[FrameType]:
    return [own for own, _ in traceback.walk_stack(frame)]


def _other_stacks() -> list[list[FrameType]]:
    """Not those of threads that want to change a module, which could wait for each other.

    No variable has this thread's own stack, which would be a cycle that keeps old weights alive.
    """
    return list(filterfalse(_is_pausing, map(_stack_of, sys._current_frames().values())))


def _is_pausing(stack: list[FrameType]) -> bool:
    return any(frame.f_code is _pause.__code__ for frame in stack)


_turn = threading.RLock()
_closed: list[_Gate] = []


def _pause(owners: Iterable[Any], timeout_s: float | None) -> Iterator[None]:
    """Raises `WaitTimeout` if a request that has begun does not end in time."""
    with _turn:
        gate = _Gate(owners)
        try:
            _closed.append(gate)
            gate.close()
            gate.await_requests(timeout_s)
            yield
        finally:
            gate.open()
            _closed.remove(gate)


paused = contextmanager(_pause)


def _reset_in_child() -> None:
    global _turn
    _turn = threading.RLock()
    while _closed:
        _closed.pop().remove()


os.register_at_fork(after_in_child=_reset_in_child)
