"""Keeps the GPU memory that JAX has let go of until its kernels have finished with it.

JAX names a stream as it imports a tensor, but computes on another, and calls the deleter with
kernels still queued there. XLA reuses its own memory only behind that stream, and so does this.
"""

import atexit
import threading
import time
from functools import cache

from bridge import _native
from bridge._native import DeviceRegion
from bridge.frameworks.known import JAX

_RETRY_S = 0.5
_EXIT_WAIT_S = 5.0

_calling_jax = threading.Lock()


def lend(memory: DeviceRegion) -> DeviceRegion:
    _start()
    return memory.reported_when_dropped()


@cache
def _start() -> None:
    # This runs before JAX's own exit handler, after which nothing may call JAX.
    atexit.register(_calling_jax.acquire, timeout=_EXIT_WAIT_S)
    threading.Thread(target=_run, name="bridge-jax", daemon=True).start()


def _run() -> None:
    while True:
        _outlast_kernels(_native.await_dropped())


def _outlast_kernels(dropped: list[DeviceRegion]) -> None:
    ordinals = {memory.ordinal for memory in dropped}
    while ordinals:
        try:
            with _calling_jax:
                JAX.await_kernels(ordinal := min(ordinals))
            ordinals.remove(ordinal)
        except RuntimeError:  # such as for lack of memory
            time.sleep(_RETRY_S)
