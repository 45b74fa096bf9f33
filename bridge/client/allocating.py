"""Has NumPy allocate its large arrays in the arena."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bridge import _native
from bridge._native import Region
from bridge.client.connection import Connection
from bridge.errors import BridgeError

LEAST_BYTES = 64 << 10  # below this, staging costs less than the bookkeeping


@contextmanager
def allocating(connection: Connection) -> Iterator[None]:
    if connection.direct_for("dlpack") is None:
        connection.fall_back(connection.obstacle("dlpack"))
    alive = weakref.ref(connection)  # NumPy keeps the handler for as long as any array

    def borrow(size_bytes: int) -> Region | None:
        """It never waits: with no room, the array is an ordinary one, and its export is staged."""
        owner = alive()
        try:
            direct = owner and size_bytes <= owner.policy.max_bytes and owner.direct_for("dlpack")
            if not (owner and direct):
                return None
            return owner.exporting(partial(direct.borrow, "dlpack", size_bytes, False), 0)
        except BridgeError:
            return None

    previous = _native.set_numpy_handler(_native.make_numpy_handler(borrow, LEAST_BYTES))
    try:
        yield
    finally:
        _native.set_numpy_handler(previous)
