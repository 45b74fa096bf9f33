"""The worker's own use of handles, on behalf of clients that are not attached.

It takes the same steps as an attached client, and then brings the indexes up to date at once.
"""

from collections.abc import Callable, Sequence

import msgspec

from bridge import _native
from bridge._native import DeviceBlock, ExportOptions, HandleIndex, Progress, Region, TableAdmin
from bridge.errors import HandleNotFound, handle_not_found
from bridge.ref import Ref, RefIds
from bridge.wire.descriptor import Details, Layout, decode_details, decode_layout, make_ref

# Makes the atomic write that closes a handle, and records whether it did, before its slot is freed.
Journalling = Callable[[Callable[[], bool]], bool]


def unjournalled(close: Callable[[], bool]) -> bool:
    return close()


class Handles:
    def __init__(
        self, session: _native.Session, admin: TableAdmin, index: HandleIndex, ids: RefIds
    ) -> None:
        self.session, self.attachment = session, session.attachment
        self._admin, self._index, self._ids = admin, index, ids

    def borrow(self, sizes: Sequence[int]) -> list[Region]:
        return self.session.allocate("", sizes, False, Progress())

    def seal(
        self,
        buffers: Sequence[Region | DeviceBlock],
        descriptor: tuple[bytes, bytes],
        options: ExportOptions,
        now: float,
        before: Callable[[int], None] | None = None,
    ) -> int:
        """`before` is told the handle just before it exists."""
        self.session.seal(buffers, *descriptor, options, progress := Progress(), before)
        self._index.reconcile(progress.handle, now)
        return progress.handle

    def is_ready(self, handle: int) -> bool | None:
        """None while its producer's stream has yet to write it, and False once it is closed."""
        return self.session.await_ready(handle, 0)

    def describe(self, handle: int) -> tuple[Layout, Details, int] | None:
        """A sealed handle's description, and the size of its details. Sets a corrupt one aside."""
        if (descriptor := self._admin.descriptor(handle)) is None:
            return None
        try:
            return decode_layout(descriptor[0]), decode_details(descriptor[1]), len(descriptor[1])
        except (msgspec.DecodeError, ValueError):
            self._index.set_aside(handle)
            return None

    def ref_of(self, handle: int) -> tuple[Ref, str | None, int]:
        """A sealed handle's ref, its name, and the size of its details."""
        if (described := self.describe(handle)) is None:
            raise self.not_found(self._ids.format(handle))
        layout, details, details_bytes = described
        return make_ref(self._ids.format(handle), layout, details), layout.name, details_bytes

    def close(
        self, handle: int, ending: str, now: float, journal: Journalling = unjournalled
    ) -> Layout | None:
        """The handle's layout, if this call is the one that closed it."""
        described = self.describe(handle)
        was_open = described and journal(lambda: self.session.close_as(handle, ending))
        self._index.reconcile(handle, now)
        return described[0] if described and was_open else None

    def ending_of(self, handle: int) -> str:
        """Why it was closed, as events say it."""
        return self.attachment.ending_of(handle)[0]

    def cause_of_ending(self, handle: int) -> str:
        return self.attachment.ending_of(handle)[1]

    def not_found(self, ref_id: str) -> HandleNotFound:
        return handle_not_found(ref_id, self.cause_of_ending(self._ids.parse(ref_id)))
