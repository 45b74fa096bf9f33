"""A thread that exists only while it has work."""

import os
import threading
import time
from collections.abc import Callable

_TICK_S = 0.01
_LINGER_S = 1.0


class Background:
    """Calls `step` every few milliseconds after a `wake`, until it has long returned False.

    The thread is no daemon, because `multiprocessing` ends a child without running `atexit` but
    does wait for threads. Once the main thread has ended, it goes on only while `delays_exit`, and
    for `patience_s` at most. There is no lock, so a finalizer may call `wake` at any point.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], bool],
        delays_exit: Callable[[], bool],
        patience_s: float = 1.0,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self.patience_s = patience_s
        self._name = name
        self._step = step
        self._delays_exit = delays_exit
        self._on_idle = on_idle
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._wanted = False
        self._running = threading.Lock()  # only ever tried

    def wake(self) -> None:
        self._wanted = True
        if self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name=self._name, daemon=False).start()
            except RuntimeError:  # the interpreter is shutting down, or out of threads
                self._running.release()

    def _run(self) -> None:
        while True:
            try:
                self._work()
                self._on_idle()
            finally:
                self._running.release()
            if not (self._wanted and self._running.acquire(blocking=False)):
                return

    def _work(self) -> None:
        last_busy = last_alive = time.monotonic()
        while True:
            time.sleep(_TICK_S)
            now, alive = time.monotonic(), threading.main_thread().is_alive()
            last_round = not alive and (
                now - last_alive > self.patience_s or not self._delays_exit()
            )
            wanted, self._wanted = self._wanted, False
            if self._step() or wanted:
                last_busy = now
            if alive:
                last_alive = now
            if last_round or now - last_busy > _LINGER_S:
                return
