"""Moves the blocks of handles that nobody pins to the spill file, when the arena is full."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from bridge._native import BlockReport, DiskCopy, now_ns
from bridge.common.sizes import short_size
from bridge.telemetry import events
from bridge.worker.disk import pieces
from bridge.worker.disk.directory import DataDir
from bridge.worker.disk.jobs import Jobs
from bridge.worker.disk.space import SPILL_FILE, DiskSpace
from bridge.worker.guard import log
from bridge.worker.store.store import Store
from bridge.worker.store.waits import Extent, NoRoom

# It spills this much more than an export lacks, so that the disk works while the export is filled.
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
        space: DiskSpace,
        jobs: Jobs,
        report: Report,
    ) -> None:
        self._residency, self._arena, self._data_dir = store.residency, arena, data_dir
        self._space, self._jobs, self._report = space, jobs, report
        self._ahead_bytes = min(store.capacity_bytes // _AHEAD_SHARE, _MOST_AHEAD_BYTES)
        self._moves: dict[int, _Move] = {}  # the latest of each block
        self._moving_bytes = 0
        # Exports leave this much of the disk free, so that any handle can still be swapped in.
        self._margin_bytes = 0
        self._failure, self._rest_until = "", 0.0

    def make_room(self, lacking_bytes: int, no_room: NoRoom, now: float) -> bool:
        """True while some room is on its way."""
        space, wanted = self._space, lacking_bytes + self._ahead_bytes
        may_write, moves = now >= self._rest_until, []
        for only_copied in (False, True) if may_write else (True,):
            size_bytes, is_full = max(wanted - self._moving_bytes, 0), False
            for handle, blocks in self._residency.choose(
                size_bytes, no_room.handle, only_copied, now
            ):
                needed = sum(block.size for block in blocks if not block.copy.file)
                self._margin_bytes = min(max(self._margin_bytes, needed), space.capacity_bytes // 2)
                is_urgent = no_room.handle and self._moving_bytes < lacking_bytes
                margin = 0 if is_urgent else self._margin_bytes
                has_room = not needed or space.make_room(needed + margin, now)
                for block in blocks:
                    if block.copy.file:
                        moves.append(self._begin(handle, block, None))
                    elif has_room and (target := space.take(block.size, now)):
                        moves.append(self._begin(handle, block, target))
                    else:
                        self._residency.stay(block.id)
                        is_full = True
            if not is_full:
                break
            no_room.hint = (
                f"No more can be spilled: {short_size(space.used_bytes)} of a disk_capacity of "
                f"{short_size(space.capacity_bytes)} is in use"
            )
        if not may_write:
            no_room.hint = self._failure
        self._submit(moves)
        return bool(self._moves)

    def _begin(self, handle: int, block: BlockReport, target: Extent | None) -> _Move:
        if earlier := self._moves.get(block.id):  # which an import has called off
            self._end(earlier)
        self._moves[block.id] = move = _Move(handle, block, target)
        self._moving_bytes += block.size
        return move

    def _end(self, move: _Move) -> bool:
        """True if its block is still to leave."""
        if self._moves.get(move.block.id) is not move:
            return False
        del self._moves[move.block.id]
        self._moving_bytes -= move.block.size
        return self._residency.is_leaving(move.block.id)

    def _submit(self, moves: list[_Move]) -> None:
        batch, size_bytes = [], 0
        for move in moves:
            batch.append(move)
            if (size_bytes := size_bytes + move.block.size) >= _JOB_BYTES or move is moves[-1]:
                self._jobs.submit(
                    "spill", partial(self._write, batch), partial(self._finish, batch)
                )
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
        residency, changed, spilled = self._residency, [], {}
        if error := outcome.exception():
            self._fail(error, now)
        for number, move in enumerate(moves):
            block, target = move.block, move.target
            if not (is_leaving := self._end(move)) or error:
                if is_leaving:
                    residency.stay(block.id)
                if target:
                    self._space.free(target, now)
                continue
            checksum = outcome.result()[number]
            if target:
                residency.set_copy(block.id, DiskCopy(SPILL_FILE, target[0], checksum))
            elif checksum != block.copy.checksum:  # someone has written to it since
                residency.set_copy(block.id, DiskCopy())
                if target := self._space.take(block.size, now):
                    changed.append(self._begin(move.handle, block, target))
                else:
                    residency.stay(block.id)
                continue
            residency.leave(block.id, now)
            spilled[move.handle] = move.started_ns
        self._submit(changed)
        unfinished = {move.handle for move in self._moves.values()}
        for handle in spilled.keys() - unfinished:
            self._report(events.SPILL, handle, spilled[handle])

    def _fail(self, error: BaseException, now: float) -> None:
        failure = f"Spilling to {self._data_dir.path} failed: {error}"
        if failure != self._failure:
            log.error("%s", failure)
        self._failure, self._rest_until = failure, now + _REST_S
