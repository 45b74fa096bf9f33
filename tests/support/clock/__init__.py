"""A clock that a test moves forward, in place of waiting for a worker's timers."""

import mmap
import os

from tests.support.common import ROOT, eventually

_FOLDER = str(ROOT / "tests/support/clock")


class Clock:
    """It is the clock of the workers that start from now on. Between jumps it runs as usual."""

    def __init__(self, path, monkeypatch):
        path.write_bytes(bytes(16))
        with path.open("r+b") as file:
            # How far it is ahead, and how many rounds of housekeeping the worker has begun
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        monkeypatch.setenv("TEST_CLOCK", str(path))
        monkeypatch.setenv("PYTHONPATH", _FOLDER, os.pathsep)
        monkeypatch.syspath_prepend(_FOLDER)

    def jump(self, seconds):
        self._shared[0] += seconds

    def advance(self, seconds, steps=1):
        """Returns once the worker has acted. It takes one long step for a pause of its own."""
        for _ in range(steps):
            self.jump(seconds / steps)
            enough = self._shared[1] + 3
            eventually(lambda enough=enough: self._shared[1] >= enough)
