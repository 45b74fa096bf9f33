"""The inline route: exports and imports whose bytes travel in ZeroMQ frames, piece by piece.

Everything here copies tensor data.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from bridge import dtypes
from bridge._native import Region, Strided, now_ns
from bridge.descriptor import Labels, Layout, make_labels, make_ref, tensor_bytes
from bridge.errors import BadRequest, CapacityExceeded, handle_not_found, invalid_kind
from bridge.policy import Policy
from bridge.telemetry import events
from bridge.telemetry.events import Caller
from bridge.telemetry.publisher import Publisher
from bridge.trace import Trace
from bridge.wire.messages import (
    Close,
    Done,
    Export,
    Home,
    Import,
    Opened,
    Read,
    Receive,
    Release,
    Write,
    Written,
)
from bridge.worker.fetches import Fetch
from bridge.worker.journal import Journal, Step
from bridge.worker.names import Names
from bridge.worker.replies import Piece
from bridge.worker.sessions import Session
from bridge.worker.store import Store

MAX_TRANSFERS = 1024  # in progress, for each client


@dataclass(slots=True)
class Transfer:
    request: int  # the id of the request that began it
    region: Region
    layout: Layout
    reason: str
    trace: Trace
    span: int  # its start mark, if it has one
    offset: int
    undo: Callable[[float], None] | None  # for when it is abandoned


@dataclass(slots=True)
class _Upload(Transfer):
    labels: Labels


@dataclass(slots=True)
class _Download(Transfer):
    handle: int
    closes: int  # with its last piece: that handle, an item's receipt, or zero
    piece_bytes: int


T = TypeVar("T", bound=Transfer)


class Transfers:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        names: Names,
        policy: Policy,
        publisher: Publisher,
        max_frame_bytes: int,
    ) -> None:
        self._store = store
        self._journal = journal
        self._names = names
        self._policy = policy
        self._publisher = publisher
        self._max_frame_bytes = max_frame_bytes
        self._ids = itertools.count(now_ns() >> 10)  # past those of the last worker

    def export(
        self, session: Session, request: Export, piece: memoryview, trace: Trace, now: float
    ) -> Written:
        self._policy.check_fallback(request.reason)
        layout = _layout_of(request, len(piece))
        self._policy.check_size(layout.size_bytes)
        labels = make_labels(
            request.owner,
            request.metadata,
            request.fields,
            request.ttl_s,
            request.framework,
            request.name,
            request.transient,
        )
        layout = replace(layout, name=labels.details.name)
        if done := self._journal.find(Step.EXPORT, session.id, request):
            return Written(make_ref(self._store.ids.format(done[0]), layout, labels.details))
        self._check_piece(piece, 0, layout)
        _, region = self._store.borrow(layout.size_bytes, now)
        span = trace.start() if trace.sink else 0
        upload = _Upload(request.id, region, layout, request.reason, trace, span, 0, None, labels)
        if written := self._accept(session, upload, request.id, piece, now):
            return written
        return Written(transfer=self._keep(session, upload))

    def write(self, session: Session, request: Write, piece: memoryview, now: float) -> Written:
        upload = _find(session, request, _Upload)
        self._check_piece(piece, upload.offset, upload.layout)
        if upload.offset + len(piece) == upload.layout.size_bytes:
            del session.transfers[request.transfer]
        written = self._accept(session, upload, request.id, piece, now)
        return written or Written(transfer=request.transfer)

    def open(
        self, session: Session, request: Import, trace: Trace, fetch: Fetch | None, now: float
    ) -> tuple[Opened, Piece]:
        self._policy.check_fallback(request.reason)
        if fetch is None:
            handle = self._names.handle_of(request.ref)
            ref_id = self._store.ids.format(handle) if handle else request.ref
            fetch = Fetch.begin(self._store, ref_id, trace, request.wait_s, now)
        if request.kind not in (None, fetch.layout.kind):
            raise invalid_kind(request.ref, fetch.layout.kind)
        closes = fetch.handle if request.take else 0
        return self.deliver(session, request, fetch, fetch.on_host(now), closes, None, now)

    def admit(self, session: Session, reason: str) -> None:
        """Raise what `deliver` would, before an item is claimed."""
        self._policy.check_fallback(reason)
        _check_count(session)

    def deliver(
        self,
        session: Session,
        request: Import | Receive,
        fetch: Fetch,
        region: Region,
        closes: int,
        undo: Callable[[float], None] | None,
        now: float,
    ) -> tuple[Opened, Piece]:
        handle, layout, details, trace = fetch.handle, fetch.layout, fetch.details, fetch.trace
        span = trace.start() if trace.sink else 0
        size = min(request.piece_bytes or self._max_frame_bytes, self._max_frame_bytes)
        download = _Download(
            request.id, region, layout, request.reason, trace, span, 0, undo, handle, closes, size
        )
        transfer = self._keep(session, download) if layout.size_bytes > size else 0
        ref = make_ref(fetch.ref_id, layout, details)
        piece = self._next_piece(session, download, now)
        home = Home(layout.device, layout.uuid) if layout.uuid else None
        described = (layout.form, details.fields, transfer, home, details.framework)
        return Opened(ref, *described, name=details.name), piece

    def read(self, session: Session, request: Read, now: float) -> tuple[Done, Piece]:
        download = _find(session, request, _Download)
        if download.offset + download.piece_bytes >= download.layout.size_bytes:
            del session.transfers[request.transfer]
        return Done(), self._next_piece(session, download, now)

    def close(self, handle: int, reason: str, caller: Caller, now: float) -> bool:
        """True if this call is the one that closed it."""
        started_ns = now_ns()
        if (layout := self._store.close(handle, now)) is not None:
            self._publisher.publish(events.CLOSE, handle, layout, caller, started_ns, reason=reason)
        return layout is not None

    def take(self, session: Session | None, request: Close, caller: Caller, now: float) -> None:
        """Close it, or raise if another has."""
        handle, started_ns = self._names.handle_of(request.ref), now_ns()
        if layout := self.take_once(session, request, request.ref, now):
            self._publisher.publish(
                events.CLOSE, handle, layout, caller, started_ns, reason="taken"
            )

    def take_once(
        self, session: Session | None, request: Close | Release, ref: str, now: float
    ) -> Layout | None:
        """None for a retry of a request that has taken it already."""
        journal, own_ids = self._journal, (session.id, session.former_id) if session else (0,)
        if any(own and journal.find(Step.TAKE, own, request) for own in own_ids):
            return None
        handle, taken = self._names.handle_of(ref), False
        if described := self._store.describe(handle):
            journal.begin(Step.TAKE, own_ids[0], request.id, handle)
            journal.end(taken := self._store.discard(handle))
        if not (described and taken):
            raise handle_not_found(ref)
        self._store.table.reconcile(handle, now)
        return described[0]

    def undo_export(self, session: Session, handle: int, now: float) -> None:
        """Unless it has been sent or named since."""
        if not self._store.queues.is_placed(handle):
            self.close(handle, "cancelled", session.caller, now)

    def give_name(self, caller: Caller, handle: int, now: float) -> None:
        self._names.publish(handle, lambda old, reason: self.close(old, reason, caller, now))

    def _check_piece(self, piece: memoryview, offset: int, layout: Layout) -> None:
        if len(piece) > self._max_frame_bytes:
            raise BadRequest(
                f"the piece has {len(piece)} bytes, and max_frame_bytes is {self._max_frame_bytes}"
            )
        if (end := offset + len(piece)) > layout.size_bytes:
            raise BadRequest(f"the piece ends at byte {end}, and the data has {layout.size_bytes}")

    def _keep(self, session: Session, transfer: Transfer) -> int:
        _check_count(session)
        session.transfers[transfer_id := next(self._ids)] = transfer
        return transfer_id

    def _accept(
        self, session: Session, upload: _Upload, request: int, piece: memoryview, now: float
    ) -> Written | None:
        """Sealing waits for the last byte, so a handle never shows a block's earlier contents."""
        memoryview(upload.region.slice(upload.offset, len(piece)))[:] = piece
        upload.offset += len(piece)
        if upload.offset < upload.layout.size_bytes:
            return None
        begin = partial(self._journal.begin, Step.EXPORT, session.id, upload.request)
        handle = self._store.seal(
            upload.region, upload.layout, upload.labels, session.id, now, begin
        )
        self._journal.end(True)
        self._publish(session, upload, handle)
        if upload.labels.details.name:
            self.give_name(session.caller, handle, now)  # for good, since it closes the old version
        else:
            for either in (upload.request, request):
                session.remember(either, partial(self.undo_export, session, handle))
        ref_id = self._store.ids.format(handle)
        return Written(make_ref(ref_id, upload.layout, upload.labels.details))

    def _next_piece(self, session: Session, download: _Download, now: float) -> Piece:
        layout, start = download.layout, download.offset
        size = min(download.piece_bytes, layout.size_bytes - start)
        if layout.strides is None:
            piece = download.region.slice(start, size)
        else:
            piece = Region.allocate(size)
            item_bytes = dtypes.item_bytes(layout.dtype or "")
            source = Strided.of_region(download.region, layout.shape, layout.strides, item_bytes)
            source.copy_to(piece, start, False)
        download.offset += size
        leave = partial(download.undo, now) if download.undo and download.closes else None
        if download.offset < layout.size_bytes:
            return Piece(piece, None, leave)
        return Piece(piece, partial(self._finish, session, download, now), leave)

    def _finish(self, session: Session, download: _Download, now: float) -> None:
        """A take closes only as its last reply is queued, so a reader that goes loses nothing."""
        handle, closes, started_ns = download.handle, download.closes, now_ns()
        if closes and self._store.close(closes, now) is None:
            raise handle_not_found(self._store.ids.format(handle))
        session.receipts.discard(closes)
        self._publish(session, download, handle)
        if closes == handle:
            self._publisher.publish(
                events.CLOSE, handle, download.layout, session.caller, started_ns, reason="taken"
            )

    def _publish(self, session: Session, transfer: Transfer, handle: int) -> None:
        trace = transfer.trace
        if transfer.span:
            trace.end(transfer.span, transfer.layout.size_bytes)
        self._publisher.publish(
            events.FALLBACK,
            handle,
            transfer.layout,
            session.caller,
            trace.started_ns,
            route="inline",
            operation=trace.operation,
            reason=transfer.reason,
            correlation_id=trace.id,
        )


def _check_count(session: Session) -> None:
    if len(session.transfers) >= MAX_TRANSFERS:
        raise CapacityExceeded(f"a client may have {MAX_TRANSFERS} transfers in progress")


def _find(session: Session, request: Read | Write, expected: type[T]) -> T:
    transfer = session.transfers.get(request.transfer)
    if not isinstance(transfer, expected):
        raise BadRequest(
            f"transfer: {request.transfer} is not in progress; it may have outlasted its lease"
        )
    if request.offset != transfer.offset:
        raise BadRequest(f"offset: expected {transfer.offset}, got {request.offset}")
    return transfer


def _layout_of(request: Export, piece_bytes: int) -> Layout:
    """Check a peer's description. What it leaves out follows from the piece that came with it."""
    size = piece_bytes if request.size_bytes is None else request.size_bytes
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
