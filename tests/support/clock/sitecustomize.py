"""Python runs this as a process starts. It gives a worker the clock that the test moves."""

import mmap
import os
import sys
import time

if "bridge.supervisor" in sys.orig_argv:
    from bridge.worker.net import loop

    with open(os.environ["TEST_CLOCK"], "r+b") as file:
        shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    monotonic, housekeeping = time.monotonic, loop._Loop.housekeeping

    def counted(self, now):
        shared[1] += 1
        return min(housekeeping(self, now), 0.01)  # so that it soon notices a jump

    time.monotonic, loop._Loop.housekeeping = lambda: monotonic() + shared[0], counted
