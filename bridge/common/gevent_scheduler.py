"""The scheduler of a process that gevent has patched. Nothing loads it unless gevent is loaded."""

import weakref
from collections.abc import Callable
from typing import Any

import gevent
from gevent import monkey
from gevent.event import Event

from bridge.common.cooperative import Scheduler, Stop, or_forever

_READ = 1


class _Gate:
    def __init__(self) -> None:
        self._event = Event()

    def open(self) -> None:
        self._event.set()

    def wait(self, timeout_s: float) -> None:
        self._event.wait(or_forever(timeout_s))


class _Gevent(Scheduler):
    def gate(self) -> _Gate:
        return _Gate()

    def watch(self, fd: int, callback: Callable[[], None]) -> Stop:
        return _started(gevent.get_hub().loop.io(fd, _READ), callback)

    def later(self, delay_s: float, callback: Callable[[], None]) -> Stop:
        return _started(gevent.get_hub().loop.timer(delay_s), callback)

    def spawn(self, call: Callable[[], None]) -> None:
        gevent.spawn(call)

    def caller(self) -> int:
        return id(gevent.getcurrent())


def _started(watcher: Any, callback: Callable[[], None]) -> Stop:
    watcher.start(callback)
    return lambda: (watcher.stop(), watcher.close())


_by_hub: weakref.WeakKeyDictionary[Any, _Gevent] = weakref.WeakKeyDictionary()


def current() -> Scheduler | None:
    """None in the hub itself, where a finalizer may run, and which must never switch."""
    if not monkey.is_anything_patched() or (hub := gevent.get_hub()) is gevent.getcurrent():
        return None
    return _by_hub.get(hub) or _by_hub.setdefault(hub, _Gevent())
