"""The inline route: the bytes travel in ZeroMQ frames. Everything here copies tensor data."""

from typing import cast

from bridge._native import Region
from bridge.descriptor import Details, Kind, Labels, Layout
from bridge.formats.payload import Payload
from bridge.ref import Ref
from bridge.trace import Trace
from bridge.wire.messages import Done, Export, Home, Import, Opened, Read, Receive, Write, Written
from bridge.wire.transport import Transport

# The worker copies a piece on its one thread, so larger ones would hold other clients up.
_PIECE_BYTES = 4 << 20
# Anything larger is sent only once the worker has found room for it.
_EAGER_BYTES = 64 << 10


class Inline:
    def __init__(self, transport: Transport, max_frame_bytes: int, marks: bool) -> None:
        self._marks = marks
        self._transport = transport
        self._piece_bytes = min(max_frame_bytes, _PIECE_BYTES)

    def export(self, payload: Payload, labels: Labels, trace: Trace, reason: str) -> Ref:
        layout, details, transport = payload.layout, labels.details, self._transport
        size = layout.size_bytes
        request = Export(
            kind=layout.kind,
            dtype=layout.dtype,
            shape=layout.shape,
            size_bytes=size,
            fields=details.fields,
            form=layout.form,
            owner=details.owner,
            metadata=details.metadata,
            ttl_s=labels.ttl_s,
            wait_s=transport.timeout_s,
            reason=reason,
            home=Home(layout.device, layout.uuid) if layout.uuid else None,
            framework=details.framework,
            correlation_id=trace.id,
            marks=self._marks,
            name=details.name,
            transient=labels.transient,
        )
        buffer = Region.allocate(min(size, self._piece_bytes))
        if size <= min(_EAGER_BYTES, self._piece_bytes):
            payload.packed().copy_to(buffer, 0, False)
            written = transport.call(request, Written, buffer)
        else:
            written = transport.call(request, Written)
            with transport.transfer(transfer := written.transfer):
                source = payload.packed()
                for offset in range(0, size, buffer.size):
                    piece = buffer.slice(0, min(buffer.size, size - offset))
                    source.copy_to(piece, offset, False)
                    written = transport.call(Write(transfer, offset), Written, piece)
        assert written.ref is not None
        return written.ref

    def fetch(
        self, request: Import | Receive, trace: Trace, reason: str
    ) -> tuple[Opened, Region, Layout, Details]:
        """The region is a private, writable copy."""
        transport = self._transport
        request.piece_bytes, request.reason = self._piece_bytes, reason
        request.correlation_id, request.marks = trace.id, self._marks
        opened, piece = transport.fetch(request, Opened)
        ref = opened.ref
        with transport.transfer(opened.transfer):
            region = Region.allocate(ref.bytes)
            target, offset = memoryview(region), len(piece)
            target[:offset] = piece
            while offset < ref.bytes:
                _, piece = transport.fetch(Read(opened.transfer, offset), Done)
                target[offset : offset + len(piece)] = piece
                offset += len(piece)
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
