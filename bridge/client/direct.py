"""The attached routes: `shared` and `staged`. Only a loan waits for the worker."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from bridge import _native
from bridge._native import Attachment, Detached, Region, RingFull
from bridge.descriptor import Kind, Labels, Layout, encode
from bridge.errors import DeviceError
from bridge.formats.payload import Payload
from bridge.policy import Policy
from bridge.trace import Trace
from bridge.wire.messages import SMALL_LOAN_BYTES, Done, Lent, Loan, Ping, Reserve
from bridge.wire.transport import Transport

T = TypeVar("T")

_SPARE_SLOTS = 16  # asked for with a loan, so that sealing needs no request of its own
# A round trip costs a small export more than all the rest of it. So after this many loans of one
# size, each request also asks for a batch in advance.
_STEADY_AFTER = 16
_AHEAD = 32


class Direct:
    def __init__(self, attachment: Attachment, transport: Transport, policy: Policy) -> None:
        self.attachment = attachment
        self.transport = transport
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        """Take on the attachment's seat. In a forked child that is a new one."""
        self._slots: list[int] = []
        # The last loan asked for, and more blocks like it.
        self._ahead: tuple[object, list[int]] = None, []
        self._streak = 0
        self._session = self.attachment.session
        self.transport.identity = {"token": self.attachment.token}

    def run(self, step: Callable[..., T], *arguments: Any) -> T:
        """Call one of the attachment's methods."""
        while True:
            try:
                return step(*arguments)
            except RingFull:
                self.transport.call(Ping(), Done)
            except Detached as error:
                raise self.transport.gone(str(error)) from None

    def borrow(self, kind: Kind, size_bytes: int, staged: bool, slots: int) -> tuple[Region, bool]:
        """A block to fill, and whether it lacks pages."""
        self.run(self.attachment.require_worker)
        last, ahead = self._ahead
        if (again := last == (size_bytes, staged)) and ahead:
            with suppress(IndexError):  # another thread took the last
                if block := self.attachment.claim(ahead.pop()):
                    return block.slice(0, size_bytes), False
        self._streak = self._streak + 1 if again else 0
        steady = self._streak >= _STEADY_AFTER and size_bytes <= SMALL_LOAN_BYTES
        wanted = _AHEAD if steady else 0
        slots = self.slots_wanted(slots + wanted)
        lent = self.ask(Loan(kind, size_bytes, staged, slots, self.transport.timeout_s, wanted))
        block = self.attachment.claim(lent.block)
        self._ahead = (size_bytes, staged), lent.ahead
        if block is None:
            raise self.transport.gone("took its loan back")
        return block.slice(0, size_bytes), lent.cold

    def slots_wanted(self, needed: int) -> int:
        return needed + _SPARE_SLOTS if len(self._slots) < needed else 0

    def ask(self, request: Loan | Reserve) -> Lent:
        lent = self.transport.call(request, Lent)
        self._slots.extend(lent.slots)
        return lent

    def export(
        self, payload: Payload, labels: Labels, trace: Trace, reason: str
    ) -> tuple[int, Layout]:
        layout = payload.layout
        in_place = payload.in_place()
        region = self.attachment.locate(in_place[0]) if in_place else None
        if in_place and region and (region.writable or not layout.mutable):
            layout = replace(layout, route="shared", strides=in_place[1])
        else:
            self._policy.check_staging()
            # Enough for the descriptor whatever strides staging gives it.
            slots = _native.slots_for(len(labels.encoded) + 256 + 18 * len(layout.shape))
            region, cold = self.borrow(layout.kind, layout.size_bytes, True, slots)
            layout = replace(layout, route="staged", strides=payload.stage(region, cold))
        return self.seal(self.attachment.seal, (region,), layout, labels, trace, reason), layout

    def seal(
        self,
        step: Callable[..., None],
        where: tuple[object, ...],
        layout: Layout,
        labels: Labels,
        trace: Trace,
        reason: str = "",
    ) -> int:
        """Make a handle with `step(*where, sealing)`. A `reason` says that it is a fallback."""
        encoded, (_, details, ttl_s) = encode(layout), labels
        taken = self._take_slots(_native.slots_for(len(encoded) + len(details)))
        ttl = -1.0 if ttl_s is None else ttl_s
        sealing = (taken, encoded, details, ttl, self._session, trace.started_ns, trace.id, reason)
        try:
            self.run(step, *where, sealing)
        except DeviceError:  # raised before anything is sealed
            self._slots.extend(taken)
            raise
        return taken[0]

    def _take_slots(self, count: int) -> list[int]:
        """One `pop` at a time, since other threads take from the same list."""
        taken: list[int] = []
        while len(taken) < count:
            try:
                taken.append(self._slots.pop())
            except IndexError:
                self._slots.extend(taken)
                taken = []
                self.ask(Reserve(count + _SPARE_SLOTS))
        return taken
