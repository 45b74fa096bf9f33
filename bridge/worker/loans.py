"""Lends blocks and slots to attached clients."""

from contextlib import suppress

from bridge.errors import CapacityExceeded, NotAuthorized, ZeroCopyUnavailable
from bridge.policy import REASONS, Policy
from bridge.wire.messages import SMALL_LOAN_BYTES, Lent, Loan, Reserve
from bridge.worker.sessions import Session
from bridge.worker.store import NoRoom, Store


class Loans:
    def __init__(self, store: Store, policy: Policy) -> None:
        self._store = store
        self._policy = policy
        self._ahead: dict[int, list[int]] = {}  # each session's latest advance loans

    def lend(self, session: Session, request: Loan, may_advance: bool, now: float) -> Lent:
        board = _board_of(session)
        if reason := self._policy.obstacles[request.kind]:
            raise ZeroCopyUnavailable(f"on the worker, {REASONS[reason]}", reason)
        self._policy.check_size(request.size_bytes)
        if request.staged:
            self._policy.check_staging()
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
