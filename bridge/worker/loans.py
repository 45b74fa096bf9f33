"""Lends blocks and slots to attached clients."""

from bridge.errors import BadRequest, NotAuthorized, ZeroCopyUnavailable
from bridge.policy import REASONS, Policy
from bridge.trace import Trace
from bridge.wire.messages import (
    Download,
    GetSegment,
    Lent,
    Loan,
    Reserve,
    Segment,
)
from bridge.worker.fetches import Fetch
from bridge.worker.sessions import Session
from bridge.worker.store import Store


class Loans:
    def __init__(self, store: Store, policy: Policy) -> None:
        self._store = store
        self._policy = policy

    def lend(self, session: Session, request: Loan, now: float) -> Lent:
        board, store, size_bytes = _board_of(session), self._store, request.size_bytes
        if reason := self._policy.obstacles[request.kind]:
            raise ZeroCopyUnavailable(f"on the worker, {REASONS[reason]}", reason)
        if request.gpu is None:
            self._policy.check_size(size_bytes)
        if request.staged:
            self._policy.check_staging()
        if request.gpu is None:
            block = store.lend(board, size_bytes, now)
            store.advance.asked_for_block(board, size_bytes, now)
        else:
            arena = store.devices.arena(request.gpu)
            self._policy.check_device_size(size_bytes, arena.capacity_bytes)
            block = store.lend_on_device(board, arena, size_bytes, now)
            store.advance.asked_for_slots(board, now)
        session.remember(request.id, lambda _: store.table.revoke_block(block))
        return Lent(block)

    def reserve(self, session: Session, request: Reserve, now: float) -> Lent:
        board, store = _board_of(session), self._store
        slots = store.lend_slots(board, request.slots, now)
        store.advance.asked_for_slots(board, now)

        def undo(_: float) -> None:
            for slot in slots:
                store.table.revoke_slot(slot)

        session.remember(request.id, undo)
        return Lent(slots=slots)

    def segment(self, session: Session, request: GetSegment) -> Segment:
        _board_of(session)
        segment = self._store.devices.segment(request.segment)
        return Segment(segment.ipc_handle, segment.allocator.size_bytes)

    def download(
        self, session: Session, request: Download, trace: Trace, fetch: Fetch | None, now: float
    ) -> Lent:
        """The block is the worker's until the copy is done, so no death frees it under the GPU."""
        board, store = _board_of(session), self._store
        self._policy.check_move(request.reason)
        fetch = fetch or Fetch.begin(store, request.ref, trace, request.wait_s, now)
        fetch.on_host(now)
        if not (block := fetch.block):
            raise BadRequest(f"handle {request.ref} is not on a GPU")
        store.keeper.hand_over(block, board)
        session.remember(request.id, lambda _: store.table.revoke_block(block))
        return Lent(block)


def _board_of(session: Session) -> int:
    if session.board is None:
        raise NotAuthorized("only an attached client may borrow memory; this request has no token")
    return session.board
