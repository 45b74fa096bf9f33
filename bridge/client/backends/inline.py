"""The inline route: the bytes travel in ZeroMQ frames. Everything here copies tensor data."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

from bridge._native import ExportOptions, Progress, Region
from bridge.client.decoder import Copy
from bridge.common import interrupt
from bridge.common.waiting import wait_s_of
from bridge.errors import BadRequest, WaitTimeout
from bridge.ref import Ref
from bridge.telemetry import hooks
from bridge.tensors.context import Context
from bridge.tensors.payload import BasePayload, Payload
from bridge.tensors.pieces import Pieces
from bridge.wire import messages as m
from bridge.wire.descriptor import Details, Kind, Layout
from bridge.wire.export_options import decode_key, make_options
from bridge.wire.limits import EAGER_BYTES, PIECE_BYTES
from bridge.wire.transport import recorded

T = TypeVar("T")


class _Fetched(BasePayload):
    def __init__(self, copy: Copy) -> None:
        self.layout, self.fields, self._region = copy.layout, copy.details.fields, copy.region

    def stage(self, blocks: Sequence[Region]) -> None:
        memoryview(blocks[0])[:] = memoryview(self._region)

    def write_to(self, pieces: Pieces) -> None:
        pieces.write(self._region)


class InlineRoute:
    def __init__(self, context: Context, max_frame_bytes: int) -> None:
        self._context, self._transport = context, context.transport
        self._piece_bytes = min(max_frame_bytes, PIECE_BYTES)

    def export(self, payload: Payload, options: ExportOptions, progress: Progress) -> Ref:
        layout, sizes = payload.layout, payload.sizes
        request = m.Export(
            kind=layout.kind,
            dtype=layout.dtype,
            shape=layout.shape,
            size_bytes=layout.size_bytes,
            fields=payload.fields,
            form=layout.form,
            owner=options.owner,
            metadata=options.metadata,
            ttl_s=options.ttl_s,
            wait_s=wait_s_of(progress),
            reason=progress.reason,
            home=m.Home(layout.device, layout.uuid) if layout.uuid else None,
            framework=layout.framework,
            correlation_id=progress.id,
            marks=self._context.policy.marks,
            name=options.name,
            transient=options.transient,
            buffers=sizes if len(sizes) > 1 else None,
            persist=options.persist,
            cache=options.cache,
            python_type=layout.python_type,
            rebuilt_bytes=layout.rebuilt_bytes,
            key=decode_key(options.key) if options.key else None,
        )
        ref = self._whole(recorded(progress, request), lambda: self._upload(request, payload))
        progress.handle = self._context.ids.parse(ref.ref)
        hooks.report_inline(ref, options.name, "export", progress)
        return ref

    def send_back(self, copy: Copy) -> str:
        """Gives the id of a transient handle of what was fetched."""
        options = make_options(copy.details.owner, copy.details.metadata, transient=True)
        progress = Progress(self._transport.patience_s or 0)
        progress.reason = copy.progress.reason
        return self.export(_Fetched(copy), options, progress).ref

    def fetch(self, request: m.Import | m.Receive, reason: str) -> tuple[m.Opened, Copy]:
        """The caller releases a receipt."""
        progress = Progress()
        request.piece_bytes, request.marks = self._piece_bytes, self._context.policy.marks
        request.reason = progress.reason = reason
        request.correlation_id = progress.id
        try:
            opened, region = self._whole(request, lambda: self._download(request))
        except WaitTimeout:
            raise
        except BaseException:
            self._transport.abandon(request)
            raise
        hooks.report_inline(ref := opened.ref, opened.name, "import", progress)
        layout = Layout(
            cast(Kind, ref.kind),
            ref.dtype,
            ref.shape,
            ref.bytes,
            ref.route,
            form=opened.form,
            device=ref.device,
            uuid=opened.home.uuid if opened.home else None,
            framework=opened.framework,
        )
        details = Details(owner=ref.owner, metadata=ref.metadata, fields=opened.fields)
        return opened, Copy(ref.ref, region, layout, details, progress)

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
        is_small = 0 < size <= min(EAGER_BYTES, self._piece_bytes)
        replaces = request.name is not None or request.key is not None
        if replaces and not size:
            interrupt.commit()
        written = m.Written() if is_small else transport.ask(request, m.Written)
        transfer = written.transfer

        def send(piece: Region) -> None:
            nonlocal written, offset
            if replaces and offset + piece.size == size:
                interrupt.commit()
            written = transport.ask(
                request if is_small else m.Write(transfer, offset), m.Written, piece
            )
            offset += piece.size

        if written.ref is None:
            payload.write_to(pieces := Pieces(min(size, self._piece_bytes), send))
            pieces.finish()
        assert written.ref is not None
        return written.ref

    def _download(self, request: m.Import | m.Receive) -> tuple[m.Opened, Region]:
        opened, first = self._transport.fetch(request, m.Opened)
        region = Region.allocate(size := opened.ref.bytes)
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
