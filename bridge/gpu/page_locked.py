"""Arena arrays that a framework can copy to a GPU without blocking, as from its pinned memory."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress

from bridge import _native
from bridge._native import Driver, Region
from bridge.errors import DeviceError, DeviceMemoryError
from bridge.gpu import copies, devices
from bridge.tensors.sources import Array, array_over

_dropped: list[object] = []


def page_locked(region: Region, is_capturing: Callable[[], bool]) -> Array | None:
    """The region's bytes, or None if they cannot be locked, or the driver could not guard them.

    A framework keeps only its own pinned memory until a copy from it has run, and that copy may be
    on any stream. So once the array has been dropped, its block is kept until they all have passed.
    Asking for that would break the capture of a graph, and is left to a later array during one.
    """
    try:
        can_guard = Driver.get().can_watch_contexts
        pages = copies.locked(devices.of_stream(0), region) if can_guard else None
    except (DeviceError, DeviceMemoryError):
        return None
    if pages is None:
        return None
    array = array_over(region.size, "uint8", pages)
    weakref.finalize(array, _retire, (region, pages), is_capturing, os.getpid()).atexit = False
    return array


def _retire(memory: object, is_capturing: Callable[[], bool], pid: int) -> None:
    if pid != os.getpid():
        return
    _dropped.append(memory)
    if is_capturing():
        return
    retired = []
    with suppress(IndexError):  # other threads, and finalizers, may do the same meanwhile
        while True:
            retired.append(_dropped.pop())
    try:
        _native.after_all_work(retired)
    except (DeviceError, DeviceMemoryError):
        _dropped.extend(retired)
    copies.releaser.wake()
