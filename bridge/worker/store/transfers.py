"""An export or import that is in progress on the inline route, piece by piece."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from bridge._native import now_ns
from bridge.errors import BadRequest, CapacityExceeded
from bridge.telemetry.trace import Trace
from bridge.wire import messages as m
from bridge.wire.buffers import Buffers
from bridge.wire.descriptor import Layout

MAX_TRANSFERS = 1024  # in progress, for each client

_ids = itertools.count()


@dataclass(slots=True)
class Transfer:
    request: int  # the id of the request that began it
    buffers: Buffers
    layout: Layout
    reason: str
    trace: Trace
    span: int  # its start mark, if it has one
    offset: int
    undo: Callable[[float], None] | None  # for when it is abandoned


T = TypeVar("T", bound=Transfer)


class Transfers(dict[int, Transfer]):
    """One client's, by their ids."""

    def check_room(self) -> None:
        if len(self) >= MAX_TRANSFERS:
            raise CapacityExceeded(f"a client may have {MAX_TRANSFERS} transfers in progress")

    def add(self, transfer: Transfer) -> int:
        self.check_room()
        # The clock keeps it apart from the last worker's, and the count from this one's.
        self[transfer_id := (now_ns() >> 10) + next(_ids)] = transfer
        return transfer_id

    def find(self, request: m.Read | m.Write, expected: type[T]) -> T:
        transfer = self.get(request.transfer)
        if not isinstance(transfer, expected):
            raise BadRequest(
                f"transfer: {request.transfer} is not in progress; it may have outlasted its lease"
            )
        if request.offset != transfer.offset:
            raise BadRequest(f"offset: expected {transfer.offset}, got {request.offset}")
        return transfer

    def drop_request(self, request_id: int | None) -> None:
        for key in [key for key, transfer in self.items() if transfer.request == request_id]:
            del self[key]
