"""Lends blocks and slots to attached clients."""

from contextlib import suppress

from bridge.errors import BadRequest, CapacityExceeded, NotAuthorized, ZeroCopyUnavailable
from bridge.policy import REASONS, Policy
from bridge.trace import Trace
from bridge.wire.messages import (
    SMALL_LOAN_BYTES,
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
from bridge.worker.waits import NoRoom


class Loans:
    def __init__(self, store: Store, policy: Policy) -> None:
        self._store = store
        self._policy = policy
        self._ahead: dict[int, list[int]] = {}  # each session's latest advance loans

    def lend(self, session: Session, request: Loan, may_advance: bool, now: float) -> Lent:
        board = _board_of(session)
        if reason := self._policy.obstacles[request.kind]:
            raise ZeroCopyUnavailable(f"on the worker, {REASONS[reason]}", reason)
        if request.gpu is None:
            self._policy.check_size(request.size_bytes)
        if request.staged:
            self._policy.check_staging()
        if request.gpu is not None:
            arena = self._store.devices.arena(request.gpu)
            self._policy.check_device_size(request.size_bytes, arena.capacity_bytes)
            block = self._store.lend_on_device(
                board, arena, request.size_bytes, now, request.staged
            )
            return self._with_slots(session, request, Lent(block))
        lent = self._with_slots(
            session,
            request,
            Lent(*self._store.lend(board, request.size_bytes, now, request.staged)),
        )
        if request.ahead and may_advance and request.size_bytes <= SMALL_LOAN_BYTES:
            self._revoke(self._ahead.pop(session.id, []))
            self._ahead[session.id] = lent.ahead = self._advance(board, request, now)
        return lent

    def reserve(self, session: Session, request: Reserve) -> Lent:
        return self._with_slots(session, request, Lent())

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

    def recall(self) -> bool:
        """Take back every unclaimed advance loan. A client that misses one just asks again."""
        recalled = bool(self._ahead)
        while self._ahead:
            self._revoke(self._ahead.popitem()[1])
        return recalled

    def _advance(self, board: int, request: Loan, now: float) -> list[int]:
        """Only from the emptier half of the arena, so that these rarely need recalling."""
        store = self._store
        room = store.capacity_bytes // 2 - store.allocator.used_bytes
        blocks = []
        with suppress(NoRoom, CapacityExceeded):
            for _ in range(min(request.ahead, room // max(request.size_bytes, 64))):
                blocks.append(store.lend(board, request.size_bytes, now, request.staged)[0])
        return blocks

    def _revoke(self, blocks: list[int]) -> None:
        for block in blocks:
            self._store.table.revoke_block(block)

    def _with_slots(self, session: Session, request: Loan | Reserve, lent: Lent) -> Lent:
        table = self._store.table

        def undo(_: float = 0.0) -> None:
            table.revoke_slots(lent.slots)
            if lent.block:
                table.revoke_block(lent.block)

        if request.slots:
            try:
                lent.slots = table.lend_slots(_board_of(session), request.slots)
            except CapacityExceeded:
                undo()
                raise
        session.remember(request.id, undo)
        return lent


def _board_of(session: Session) -> int:
    if session.board is None:
        raise NotAuthorized("only an attached client may borrow memory; this request has no token")
    return session.board
