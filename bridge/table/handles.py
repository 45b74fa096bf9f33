"""Who holds which block, and when a block may be reused.

The truth is in the control segment (`native/core/control.hpp` has its states), where clients seal,
pin and close without asking. This module follows their notes to keep indexes of it, lends slots
and blocks, and reclaims. Acting on a note means re-reading the slot, so notes may come late, twice
or out of order.

A block is held by an unclaimed loan, by each open handle on it, and by each board that pins it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from bridge._native import GENERATION_BITS, Keeper
from bridge.table.deadlines import Deadlines
from bridge.table.pool import IndexPool

if TYPE_CHECKING:
    from bridge._native import Note

Extent = tuple[int, int]  # offset and size in the arena


@dataclass(slots=True)
class _Block:
    ticket: int
    extent: Extent
    handles: int = 0


@dataclass(slots=True)
class Settled:
    """What `settle` found."""

    freed: list[Extent] = field(default_factory=list)
    notes: "list[Note]" = field(default_factory=list)
    left: list[int] = field(default_factory=list)  # boards whose client has disconnected
    active: bool = False


class HandleTable:
    def __init__(
        self, keeper: Keeper, entries: int, boards: int, orphan_ttl_s: float | None
    ) -> None:
        self.deadlines = Deadlines()
        self._keeper = keeper
        self._orphan_ttl_s = orphan_ttl_s
        self._slot_pool = IndexPool(entries, "handles")
        self._block_pool = IndexPool(entries, "blocks")
        self._board_pool = IndexPool(boards, "attached clients")
        self._lent: dict[int, int] = {}  # slot -> board
        self._open: dict[int, tuple[_Block, int, list[int] | None]] = {}  # producer, extensions
        self._produced: dict[int, set[int]] = {}  # live producer -> its open handles
        self._blocks: dict[int, _Block] = {}  # by index, as pins are
        self._bare: set[int] = set()  # indexes of blocks with no handle
        self._staging: set[int] = set()  # blocks that an export is still copying into
        self._suspects: set[int] = set()  # bare blocks that may have lost their last hold

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[int]:
        return iter(self._open)

    # Clients

    def open_board(self) -> int:
        board = self._board_pool.take()
        self._keeper.open_board(board)
        return board

    def close_board(self, board: int, now: float) -> None:
        """Let go of all that a client held. It is dead, and may have died in mid-step."""
        slots = [slot for slot, holder in self._lent.items() if holder == board]
        for slot in slots:
            self.reconcile(slot, now)
        self.revoke_slots(slots)
        for block in self._keeper.pinned_by(board):
            self.revoke_block(block)
        self._keeper.close_board(board)
        self._board_pool.give(board)
        self.rescan(now)

    def add_producer(self, producer: int) -> None:
        self._produced[producer] = set()

    def remove_producer(self, producer: int, now: float) -> None:
        for handle in self._produced.pop(producer, ()):
            self._orphan(handle, now)

    # Lending

    def lend_slots(self, board: int, count: int) -> list[int]:
        self._slot_pool.require(count)
        slots = [self._keeper.lend_slot(self._slot_pool.take(), board) for _ in range(count)]
        self._lent.update(dict.fromkeys(slots, board))
        return slots

    def revoke_slots(self, slots: Iterable[int]) -> None:
        """Only for slots that their client cannot write to: it is dead, or never saw them."""
        for slot in slots:
            if self._lent.pop(slot, None) is not None:
                self._free_slot(slot)

    def lend_block(self, board: int, extent: Extent, staged: bool) -> int:
        index = self._block_pool.take()
        if staged:
            self._staging.add(index)
        ticket = self._keeper.lend_block(index, board, *extent)
        self._blocks[index] = _Block(ticket, extent)
        self._bare.add(index)
        return ticket

    def revoke_block(self, block: int) -> None:
        """Take a loan back, unless it has been claimed."""
        self._keeper.revoke_block(block)
        self._suspect(block)

    # Following the table

    def reconcile(self, handle: int, now: float) -> None:
        """Bring the indexes up to date with one slot."""
        sealed = self._keeper.inspect(handle)
        if sealed is None:
            return
        closed, block, producer, ttl_s, extensions = sealed
        if self._lent.pop(handle, None) is not None:
            self._adopt(handle, block >> GENERATION_BITS, producer, extensions)
            if ttl_s >= 0:
                self.deadlines.add(handle, now + ttl_s, "expired")
            if producer not in self._produced:
                self._orphan(handle, now)
        if closed:
            self._retire(handle)

    def rescan(self, now: float) -> None:
        """Look for closes and releases whose notes have not come, as from a stopped client."""
        for handle in self._keeper.closed_slots():
            self.reconcile(handle, now)
        self._suspects |= self._bare

    def settle(self, now: float, with_notes: bool) -> Settled:
        """Drain every ring, and reclaim the blocks that nothing holds."""
        settled = Settled()
        self._drain(now, with_notes, settled)
        if not self._suspects:
            return settled
        settled.active = True
        unpinned = self._keeper.unpinned([self._blocks[i].ticket for i in self._suspects])
        self._suspects.clear()
        if unpinned:
            # A client may have sealed a new handle on one of these and unpinned it just before the
            # scan. Its note is then already in its ring, and acting on that disqualifies the block.
            self._drain(now, with_notes, settled)
            for ticket in unpinned:
                index = ticket >> GENERATION_BITS
                if index in self._bare and index not in self._suspects:
                    self._bare.remove(index)
                    self._staging.discard(index)
                    self._keeper.free_block(ticket)
                    self._block_pool.give(index)
                    settled.freed.append(self._blocks.pop(index).extent)
        return settled

    @property
    def unsettled(self) -> bool:
        """Whether `settle` has work to do even with no further note."""
        return bool(self._suspects)

    def _drain(self, now: float, with_notes: bool, settled: Settled) -> None:
        changed, released, left, rescan, notes = self._keeper.drain(with_notes)
        for handle in changed:
            self.reconcile(handle, now)
        for block in released:
            self._suspect(block)
        if rescan:
            self._suspects |= self._bare
        settled.notes += notes
        settled.left += left
        settled.active = settled.active or bool(changed or released or notes)

    def _suspect(self, block: int) -> None:
        # By index alone: an import that lost a race pins and releases a block under an old ticket.
        self._staging.discard(index := block >> GENERATION_BITS)
        if index in self._bare:
            self._suspects.add(index)

    def _adopt(self, handle: int, index: int, producer: int, extensions: list[int]) -> None:
        for slot in extensions:
            del self._lent[slot]
        block = self._blocks[index]
        block.handles += 1
        self._bare.discard(index)
        self._suspects.discard(index)
        self._open[handle] = (block, producer, extensions or None)
        if producer in self._produced:
            self._produced[producer].add(handle)

    def _retire(self, handle: int) -> None:
        block, producer, extensions = self._open.pop(handle)
        if producer in self._produced:
            self._produced[producer].discard(handle)
        self.deadlines.discard(handle)
        self._free_slot(handle)
        for slot in extensions or ():
            self._free_slot(slot)
        block.handles -= 1
        if not block.handles:
            index = block.ticket >> GENERATION_BITS
            self._bare.add(index)
            self._suspects.add(index)

    def _orphan(self, handle: int, now: float) -> None:
        if self._orphan_ttl_s is not None:
            self.deadlines.add(handle, now + self._orphan_ttl_s, "orphaned")

    def _free_slot(self, slot: int) -> None:
        self._keeper.free_slot(slot)
        self._slot_pool.give(slot >> GENERATION_BITS)

    # Reports

    def producer_of(self, handle: int) -> int:
        return self._open[handle][1]

    def pending_from(self, producer: int) -> list[int]:
        """Its handles that a GPU stream has yet to write."""
        pending = self._keeper.pending_slots()
        return [h for h in pending if h in self._open and self.producer_of(h) == producer]

    def pinned_by(self, board: int) -> list[Extent]:
        """The blocks of that client's views and arrays. An export in progress is neither."""
        indexes = {ticket >> GENERATION_BITS for ticket in self._keeper.pinned_by(board)}
        return [self._blocks[index].extent for index in indexes - self._staging]

    def bytes_by_producer(self, counts: Callable[[Extent], bool]) -> Counter[int]:
        totals: Counter[int] = Counter()
        for extent, producer in {(b.extent, p) for b, p, _ in self._open.values()}:
            totals[producer] += extent[1] if counts(extent) else 0
        return totals

    def recount(self) -> list[Extent]:
        """Check every index against the segment, and return the live blocks.

        It holds only after `settle`, with no client in mid-call.
        """
        keeper = self._keeper
        assert {*keeper.open_slots(), *keeper.pending_slots()} == self._open.keys()
        assert not keeper.closed_slots()
        extensions = [slot for _, _, slots in self._open.values() for slot in slots or ()]
        assert sorted(keeper.lent_slots()) == sorted([*self._lent, *extensions])
        assert self._slot_pool.in_use == len(self._open) + len(self._lent) + len(extensions)
        sealed = {handle: found for handle in self._open if (found := keeper.inspect(handle))}
        counts = Counter(block for _, block, *_ in sealed.values())
        assert counts == {b.ticket: b.handles for b in self._blocks.values() if b.handles}
        assert self._bare == {index for index, b in self._blocks.items() if not b.handles}
        assert self._suspects <= self._bare and self._staging <= self._blocks.keys()
        assert not keeper.unpinned([self._blocks[i].ticket for i in self._bare - self._suspects])
        assert self._block_pool.in_use == len(self._blocks)
        for producer, handles in self._produced.items():
            assert handles == {handle for handle, found in sealed.items() if found[2] == producer}
        return [block.extent for block in self._blocks.values()]
