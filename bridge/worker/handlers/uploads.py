"""Exports on the inline route, whose bytes come in ZeroMQ frames. It copies tensor data."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from bridge._native import ExportOptions
from bridge.errors import BadRequest
from bridge.wire import dtypes
from bridge.wire import messages as m
from bridge.wire.buffers import Buffers, buffer_sizes
from bridge.wire.descriptor import Details, Layout, encode, make_ref, tensor_bytes
from bridge.wire.export_options import check_data_dir, encode_key, make_options
from bridge.worker.handlers.objects import ObjectHandlers
from bridge.worker.handlers.parts import Parts
from bridge.worker.recovery.journal import Step
from bridge.worker.store.transfers import Transfer
from bridge.worker.store.wait_queue import PendingRequest


@dataclass(slots=True)
class _Upload(Transfer):
    details: Details
    options: ExportOptions


class UploadHandlers:
    def __init__(self, parts: Parts, objects: ObjectHandlers) -> None:
        self._store, self._journal, self._policy = parts.store, parts.journal, parts.policy
        self._marks, self._max_frame_bytes = parts.marks, parts.settings.max_frame_bytes
        self._objects, self._caches, self._has_data_dir = objects, parts.caches, bool(parts.disk)
        self._registry = parts.registry

    def export(self, request: m.Export, pending: PendingRequest, now: float) -> m.Written:
        session, piece, trace = pending.session, pending.piece, self._marks.trace("export", request)
        if not request.retry and session.was_cancelled(request.id, pending.connection):
            raise BadRequest(f"id: request {request.id} has been cancelled")
        self._policy.check_fallback(request.reason)
        layout = _layout_of(request, len(piece))
        self._policy.check_size(layout.size_bytes)
        options = make_options(
            request.owner,
            request.metadata,
            request.name,
            request.ttl_s,
            request.transient,
            session.id,
            request.persist,
        )
        if request.persist:
            check_data_dir(self._has_data_dir)
        if request.key is not None:
            if request.name is not None:
                raise BadRequest("key: the entry of a cache has no name")
            options = options.for_cache(self._caches.check(request.cache), encode_key(request.key))
        layout = replace(
            layout,
            framework=request.framework,
            name=options.name,
            python_type=request.python_type,
            rebuilt_bytes=request.rebuilt_bytes,
        )
        details = Details(owner=options.owner, metadata=options.metadata, fields=request.fields)
        if done := self._journal.find(Step.EXPORT, session.id, request):
            return self._written(done[0], layout, details, options, pending, now)
        self._check_piece(piece, 0, layout)
        buffers = Buffers(
            self._store.handles.borrow(buffer_sizes(request.buffers, layout.size_bytes))
        )
        span = trace.start() if trace.sink else 0
        upload = _Upload(
            request.id, buffers, layout, request.reason, trace, span, 0, None, details, options
        )
        return self._accept(upload, pending, now) or m.Written(
            transfer=session.transfers.add(upload)
        )

    def write(self, request: m.Write, pending: PendingRequest, now: float) -> m.Written:
        session, piece = pending.session, pending.piece
        upload = session.transfers.find(request, _Upload)
        self._check_piece(piece, upload.offset, upload.layout)
        if upload.offset + len(piece) == upload.layout.size_bytes:
            del session.transfers[request.transfer]
        return self._accept(upload, pending, now) or m.Written(transfer=request.transfer)

    def _check_piece(self, piece: memoryview, offset: int, layout: Layout) -> None:
        if len(piece) > self._max_frame_bytes:
            raise BadRequest(
                f"the piece has {len(piece)} bytes, and max_frame_bytes is {self._max_frame_bytes}"
            )
        if (end := offset + len(piece)) > layout.size_bytes:
            raise BadRequest(f"the piece ends at byte {end}, and the data has {layout.size_bytes}")

    def _accept(self, upload: _Upload, pending: PendingRequest, now: float) -> m.Written | None:
        """Sealing waits for the last byte, so a handle never shows a block's earlier contents."""
        session, piece = pending.session, pending.piece
        upload.buffers.write(upload.offset, piece)
        upload.offset += len(piece)
        if upload.offset < upload.layout.size_bytes:
            return None
        # The options add the name, the owner and the metadata.
        descriptor = (
            encode(replace(upload.layout, name=None)),
            encode(Details(fields=upload.details.fields)),
        )
        begin = partial(self._journal.begin, Step.EXPORT, session.id, upload.request)
        handle = self._store.handles.seal(
            upload.buffers.regions, descriptor, upload.options, now, begin
        )
        self._journal.end(True)
        self._objects.publish_transfer(session, upload, handle)
        for either in (upload.request, pending.request.id):
            session.remember(either, partial(self._objects.undo_export, session, handle))
        return self._written(handle, upload.layout, upload.details, upload.options, pending, now)

    def _written(
        self,
        handle: int,
        layout: Layout,
        details: Details,
        options: ExportOptions,
        pending: PendingRequest,
        now: float,
    ) -> m.Written:
        written = m.Written(make_ref(self._store.ids.format(handle), layout, details))
        if layout.name is None:
            return written
        naming = self._registry.publish(handle, options.persist, pending.session.caller, now)
        return pending.resume_with(partial(naming.then_give, written))


def _layout_of(request: m.Export, piece_bytes: int) -> Layout:
    """Check a peer's description. What it leaves out follows from the piece that came with it."""
    size = piece_bytes if request.size_bytes is None else request.size_bytes
    if request.buffers and request.kind != "tree":
        raise BadRequest(f"buffers: only a tree may have several, and this is {request.kind} data")
    if request.kind != "dlpack":
        tensor_bytes(shape := request.shape or (), 0)
        return Layout(request.kind, request.dtype, shape, size, "inline", form=request.form)
    dtype = request.dtype or "uint8"
    item_bytes = dtypes.item_bytes(dtype)
    if request.fields is not None:
        dtypes.check_fields(dtype, request.fields)
    shape = (size // max(item_bytes, 1),) if request.shape is None else request.shape
    if (needed := tensor_bytes(shape, item_bytes)) != size:
        raise BadRequest(f"shape: {list(shape)} of {dtype} takes {needed} bytes, not {size}")
    device, uuid = (request.home.device, request.home.uuid) if request.home else ("cpu", None)
    return Layout("dlpack", dtype, shape, size, "inline", device=device, uuid=uuid)
