"""Moves the blocks of handles that nobody pins to the spill file, when the arena is full."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from bridge._native import BlockReport, DiskCopy, now_ns
from bridge.common.sizes import short_size
from bridge.telemetry import events
from bridge.worker.disk import pieces
from bridge.worker.disk.directory import DataDir
from bridge.worker.disk.files import Files
from bridge.worker.disk.jobs import Jobs
from bridge.worker.disk.space import SPILL_FILE, DiskSpace
from bridge.worker.guard import log
from bridge.worker.store.store import Store
from bridge.worker.store.waits import Extent, NoRoom

# It writes this much more than is lacking, so that the disk works while the export is filled.
_AHEAD_SHARE, _MOST_AHEAD_BYTES = 8, 256 << 20
_JOB_BYTES = 1 << 20  # smaller blocks are written several to a job
_REST_S = 0.5  # after a write has failed

Report = Callable[[str, int, int], None]  # publishes an event's name, handle and start


@dataclass(eq=False, slots=True)
class _Move:
    handle: int
    block: BlockReport
    target: Extent | None  # or else it has a copy, and is only compared with that
    started_ns: int = field(default_factory=now_ns)


class Spilling:
    def __init__(
        self,
        store: Store,
        arena: memoryview,
        data_dir: DataDir,
        files: Files,
        space: DiskSpace,
        jobs: Jobs,
        report: Report,
    ) -> None:
        self._residency, self._arena, self._data_dir = store.residency, arena, data_dir
        self._space, self._jobs, self._report = space, jobs, report
        self._files = files
        self._ahead_bytes = min(store.capacity_bytes // _AHEAD_SHARE, _MOST_AHEAD_BYTES)
        self._moves: dict[int, _Move] = {}  # the latest of each block
        self._unsent: list[_Move] = []
        self._moves_of: Counter[int] = Counter()  # each handle
        self._moving_bytes = 0
        # Exports leave this much of the disk free, so that any handle can still be swapped in.
        self._margin_bytes = 0
        self._failure, self._rest_until = "", 0.0
        self.has_freed = False  # since the caller last cleared this

    def make_room(self, lacking_bytes: int, no_room: NoRoom, now: float) -> bool:
        """True while some room is on its way, and if some has just been freed."""
        freed_bytes, may_write = 0, now >= self._rest_until
        if not may_write:
            no_room.hint = self._failure
        # What has a copy already needs no room on the disk.
        for only_copied in (False, True) if may_write else (True,):
            wanted = max(lacking_bytes + self._ahead_bytes - self._moving_bytes - freed_bytes, 0)
            has_room = True
            for handle, blocks in self._residency.choose(wanted, no_room.handle, only_copied, now):
                blocks = self._without_lost_copies(handle, blocks)
                is_urgent = (
                    bool(no_room.handle) and self._moving_bytes + freed_bytes < lacking_bytes
                )
                has_room = self._begin_all(handle, blocks, has_room, is_urgent, now)
                freed_bytes += sum(block.size for block in blocks if block.is_clean)
            if has_room:
                break
            no_room.hint = (
                f"No more can be spilled: {short_size(self._space.used_bytes)} of a disk_capacity "
                f"of {short_size(self._space.capacity_bytes)} is in use"
            )
        self._submit()
        return bool(self._moves or freed_bytes)

    def put_away(self, handle: int, now: float) -> None:
        """Spills those of its blocks that have a copy on disk already."""
        blocks = self._without_lost_copies(handle, self._residency.choose_copied(handle, now))
        if blocks:
            self._begin_all(handle, blocks, False, False, now)
            self._submit()

    def _without_lost_copies(self, handle: int, blocks: list[BlockReport]) -> list[BlockReport]:
        """A block whose file has gone, as with its folder, has to be written like any other."""
        files = {block.copy.file for block in blocks} - {0, SPILL_FILE}
        lost = {file for file in files if self._files.size_of(file) is None}
        if not lost:
            return blocks
        for block in blocks:
            if block.copy.file in lost:
                self._residency.set_copy(block.id, DiskCopy())
        leaving = {block.id for block in blocks}
        return [block for block in self._residency.blocks_of(handle) if block.id in leaving]

    def _begin_all(
        self, handle: int, blocks: list[BlockReport], has_room: bool, is_urgent: bool, now: float
    ) -> bool:
        """Tells whether the disk still has room."""
        space, needed = self._space, sum(block.size for block in blocks if not block.copy.file)
        self._margin_bytes = min(max(self._margin_bytes, needed), space.capacity_bytes // 2)
        if needed and has_room:
            has_room = space.make_room(needed + self._margin_bytes * (not is_urgent), now)
        for block in blocks:
            if block.is_clean:
                self._leave(block, now)
            elif block.copy.file:
                self._begin(_Move(handle, block, None))
            elif has_room:
                has_room = self._begin_write(handle, block, now)
            else:
                self._residency.stay(block.id)
        if all(block.is_clean for block in blocks):
            self._report(events.SPILL, handle, now_ns())
        return has_room

    def _begin_write(self, handle: int, block: BlockReport, now: float) -> bool:
        if target := self._space.take(block.size, now):
            self._begin(_Move(handle, block, target))
        else:
            self._residency.stay(block.id)
        return bool(target)

    def _begin(self, move: _Move) -> None:
        if earlier := self._moves.get(move.block.id):  # which an import has called off
            self._end(earlier)
        self._moves[move.block.id] = move
        self._moves_of[move.handle] += 1
        self._moving_bytes += move.block.size
        self._unsent.append(move)

    def _end(self, move: _Move) -> bool:
        """True if its block is still to leave."""
        if self._moves.get(move.block.id) is not move:
            return False
        del self._moves[move.block.id]
        self._moves_of[move.handle] -= 1
        if not self._moves_of[move.handle]:
            del self._moves_of[move.handle]
        self._moving_bytes -= move.block.size
        return self._residency.is_leaving(move.block.id)

    def _leave(self, block: BlockReport, now: float) -> None:
        self._residency.leave(block.id, now)
        self.has_freed = True

    def _submit(self) -> None:
        moves, self._unsent, batch, size_bytes = self._unsent, [], [], 0
        for move in moves:
            batch.append(move)
            if (size_bytes := size_bytes + move.block.size) >= _JOB_BYTES or move is moves[-1]:
                work = partial(self._write, batch)
                self._jobs.submit("spill", work, partial(self._finish, batch))
                batch, size_bytes = [], 0

    def _write(self, moves: list[_Move]) -> list[int]:
        def checksum_of(move: _Move) -> int:
            offset, size_bytes = move.block.extent
            data = self._arena[offset : offset + size_bytes]
            if move.target is None:
                return pieces.checksum_of(data)
            return pieces.write(self._data_dir.spill_fd, move.target[0], data)

        return [*map(checksum_of, moves)]

    def _finish(self, moves: list[_Move], outcome: Future[list[int]], now: float) -> None:
        if error := outcome.exception():
            self._fail(error, now)
        for number, move in enumerate(moves):
            if (is_leaving := self._end(move)) and not error:
                self._complete(move, outcome.result()[number], now)
                continue
            if is_leaving:
                self._residency.stay(move.block.id)
            if move.target:
                self._space.free(move.target, now)
        self._submit()

    def _complete(self, move: _Move, checksum: int, now: float) -> None:
        block = move.block
        if move.target:
            self._residency.set_copy(block.id, DiskCopy(SPILL_FILE, move.target[0], checksum))
        elif checksum != block.copy.checksum:  # someone has written to it since
            self._residency.set_copy(block.id, DiskCopy())
            self._begin_write(move.handle, block, now)
            return
        self._leave(block, now)
        if not self._moves_of[move.handle]:
            self._report(events.SPILL, move.handle, move.started_ns)

    def _fail(self, error: BaseException, now: float) -> None:
        failure = f"Spilling to {self._data_dir.path} failed: {error}"
        if failure != self._failure:
            log.error("%s", failure)
        self._failure, self._rest_until = failure, now + _REST_S
