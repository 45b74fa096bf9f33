"""The inline route: the bytes travel in ZeroMQ frames. Everything here copies tensor data."""

from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from bridge._native import Region, now_ns
from bridge.client.pending import Outgoing
from bridge.descriptor import Details, Kind, Labels, Layout
from bridge.errors import BadRequest, WaitTimeout
from bridge.formats.payload import Payload
from bridge.formats.pieces import Pieces
from bridge.ref import Ref
from bridge.telemetry import hooks
from bridge.trace import Trace
from bridge.wire import messages as m
from bridge.wire.transport import Transport

T = TypeVar("T")
Allocate = Callable[[int], Region]

# The worker copies a piece on its one thread, so larger ones would hold other clients up.
_PIECE_BYTES = 4 << 20
# Anything larger is sent only once the worker has found room for it.
_EAGER_BYTES = 64 << 10


class Inline:
    def __init__(self, transport: Transport, max_frame_bytes: int, marks: bool) -> None:
        self._marks = marks
        self._transport = transport
        self._piece_bytes = min(max_frame_bytes, _PIECE_BYTES)

    def export(
        self, payload: Payload, labels: Labels, trace: Trace, outgoing: Outgoing, reason: str
    ) -> Ref:
        layout, details = payload.layout, labels.details
        request = m.Export(
            kind=layout.kind,
            dtype=layout.dtype,
            shape=layout.shape,
            size_bytes=layout.size_bytes,
            fields=details.fields,
            form=layout.form,
            owner=details.owner,
            metadata=details.metadata,
            ttl_s=labels.ttl_s,
            wait_s=outgoing.wait_s(),
            reason=reason,
            home=m.Home(layout.device, layout.uuid) if layout.uuid else None,
            framework=details.framework,
            correlation_id=trace.id,
            marks=self._marks,
            name=details.name,
            transient=labels.transient,
        )
        ref = self._whole(outgoing.note(request), lambda: self._upload(request, payload))
        hooks.report_inline(ref, details.name, trace, reason)
        return ref

    def fetch(
        self,
        request: m.Import | m.Receive,
        trace: Trace,
        reason: str,
        allocate: Allocate = Region.allocate,
    ) -> tuple[m.Opened, Region, Layout, Details]:
        """The region, from `allocate`, holds a copy. The caller releases a receipt."""
        request.piece_bytes, request.reason = self._piece_bytes, reason
        request.correlation_id, request.marks = trace.id, self._marks
        try:
            opened, region = self._whole(request, lambda: self._download(request, allocate))
        except WaitTimeout:
            raise
        except BaseException:
            self._transport.abandon(request)
            raise
        hooks.report_inline(ref := opened.ref, opened.name, trace, reason)
        layout = Layout(
            cast(Kind, ref.kind),
            ref.dtype,
            ref.shape,
            ref.bytes,
            ref.route,
            form=opened.form,
            device=ref.device,
            uuid=opened.home.uuid if opened.home else None,
        )
        details = Details(ref.owner, ref.metadata, opened.fields, opened.framework)
        return opened, region, layout, details

    def close(self, id_or_name: str, take: bool) -> None:
        started_ns, request = now_ns(), m.Close(id_or_name, take, bool(hooks.handlers))
        if (closed := self._transport.call(request, m.Closed)).ref:
            hooks.report_close(closed.ref, closed.name, started_ns, "taken" if take else "closed")

    def _whole(self, request: m.Request, transfer: Callable[[], T]) -> T:
        """A transfer in pieces ends with its worker, so it starts over on the next."""
        while True:
            changes = self._transport.changes
            try:
                return transfer()
            except BadRequest:
                if changes == self._transport.changes:
                    raise
                request.retry = self._transport.arena

    def _upload(self, request: m.Export, payload: Payload) -> Ref:
        transport, size, offset = self._transport, payload.layout.size_bytes, 0
        is_small = 0 < size <= min(_EAGER_BYTES, self._piece_bytes)
        written = m.Written() if is_small else transport.call(request, m.Written)
        transfer = written.transfer

        def send(piece: Region) -> None:
            nonlocal written, offset
            written = transport.call(
                request if is_small else m.Write(transfer, offset), m.Written, piece
            )
            offset += piece.size

        if written.ref is None:
            payload.write_to(pieces := Pieces(min(size, self._piece_bytes), send))
            pieces.finish()
        assert written.ref is not None
        return written.ref

    def _download(
        self, request: m.Import | m.Receive, allocate: Allocate
    ) -> tuple[m.Opened, Region]:
        opened, first = self._transport.fetch(request, m.Opened)
        region = allocate(size := opened.ref.bytes)
        target, offset = memoryview(region), 0
        for piece in self._pieces(opened.transfer, first, size):
            target[offset : offset + len(piece)] = piece
            offset += len(piece)
        return opened, region

    def _pieces(self, transfer: int, first: memoryview, size: int) -> Iterator[memoryview]:
        """All but the last are as long as the first."""
        yield first
        offsets = range(len(first), size, len(first) or 1)
        reads, done = [m.Read(transfer, offset) for offset in offsets], 0
        for piece in self._transport.fetch_ahead(reads) if reads else ():
            done += 1
            yield piece
        for read in reads[done:]:
            yield self._transport.fetch(read, m.Done)[1]
