"""The attached routes: `shared` and `staged`. Only an unforeseen loan waits for the worker."""

from collections.abc import Callable
from itertools import starmap
from typing import Any, TypeVar

from msgspec.structs import replace

from bridge import _native
from bridge._native import Attachment, Detached, NoSlots, Post, Region, RingFull
from bridge.client.attach import ask_for_another_seat
from bridge.client.pending import Outgoing
from bridge.descriptor import Kind, Labels, Layout, encode
from bridge.formats.payload import Payload
from bridge.policy import Policy
from bridge.telemetry import hooks
from bridge.telemetry.hooks import handlers
from bridge.trace import Trace
from bridge.wire.messages import Done, Lent, Loan, Ping, Reserve
from bridge.wire.transport import Transport

T = TypeVar("T")


class Direct:
    def __init__(self, attachment: Attachment, transport: Transport, policy: Policy) -> None:
        self.attachment = attachment
        self.post = Post(attachment)
        self.transport = transport
        self._policy = policy
        self.reset()

    def reset(self) -> None:
        """Take on the attachment's seat. In a forked child that is a new one."""
        self.transport.identity = {"token": self.attachment.token, "rank": _native.process_rank()}
        self.transport.prepare = self._take_seat if self.attachment.is_severed else None

    def _take_seat(self) -> None:
        """In a child whose parent got none for it in time."""
        attachment, transport = self.attachment, self.transport
        try:
            ask_for_another_seat(attachment, attachment.take_seat, transport.patience_s)
        except TimeoutError:
            raise transport.timed_out(transport.patience_s or 0) from None
        except OSError as error:
            raise transport.gone(f"cannot be attached to by this forked child ({error})") from None
        self.reset()

    def run(self, step: Callable[..., T], *arguments: Any) -> T:
        """Call one of the attachment's methods."""
        while True:
            try:
                return step(*arguments)
            except RingFull:
                self.transport.call(Ping(), Done)
            except Detached as error:
                if self.transport.prepare is None:
                    raise self.transport.gone(str(error)) from None
                self._take_seat()
            finally:
                if handlers:
                    hooks.flush()

    def run_into(self, results: list[int], step: Callable[..., int], *arguments: Any) -> int:
        """`run`, with no bytecode between the step and the list, so no signal can come between."""
        self.run(lambda: results.extend(starmap(step, [arguments])))
        return results[-1]

    def borrow(self, kind: Kind, size_bytes: int, staged: bool, outgoing: Outgoing) -> Region:
        """A block to fill."""
        block = self.run(self.attachment.borrow, size_bytes, staged)
        while block is None:  # a restart takes back the loans that are not yet claimed
            request = outgoing.note(Loan(kind, size_bytes, staged, outgoing.wait_s()))
            lent = self.transport.call(request, Lent)
            block = self.attachment.claim(lent.block, size_bytes, staged)
        return block

    def export(
        self, payload: Payload, labels: Labels, trace: Trace, outgoing: Outgoing, reason: str
    ) -> tuple[int, Layout]:
        layout = payload.layout
        if self.transport.prepare:
            self._take_seat()
        in_place = payload.in_place()
        region = self.attachment.locate(in_place[0]) if in_place else None
        if in_place and region and (region.writable or not layout.mutable):
            layout = replace(layout, route="shared", strides=in_place[1])
        else:
            self._policy.check_staging()
            region = self.borrow(layout.kind, layout.size_bytes, True, outgoing)
            layout = replace(layout, route="staged", strides=payload.stage(region, region.is_cold))
        step = self.attachment.seal
        return self.seal(step, (region,), layout, labels, trace, outgoing, reason), layout

    def seal(
        self,
        step: Callable[..., int],
        where: tuple[object, ...],
        layout: Layout,
        labels: Labels,
        trace: Trace,
        outgoing: Outgoing,
        reason: str = "",
    ) -> int:
        """Make a handle with `step(*where, sealing)`. A `reason` says that it is a fallback."""
        if name := labels.details.name:
            layout = replace(layout, name=name)
        encoded, (_, details, ttl_s, transient, producer) = encode(layout), labels
        ttl = -1.0 if ttl_s is None else ttl_s
        sealing = (encoded, details, ttl, producer, trace.started_ns, trace.id, reason, transient)
        while True:
            try:
                return self.run_into(outgoing.handles, step, *where, sealing)
            except NoSlots:
                request = Reserve(_native.slots_for(len(encoded) + len(details)))
                self.attachment.add_slots(self.transport.call(request, Lent).slots)
