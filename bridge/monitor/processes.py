"""The table of processes: its columns, its order and its filter."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from bridge.common.display import align
from bridge.monitor.figures import or_absent, percent, tiny_count, tiny_size
from bridge.monitor.model import Process, Snapshot
from bridge.monitor.rows import ABSENT

_COMMAND_WIDTH = 24  # that other columns give way to


def _devices(ids: tuple[str, ...]) -> str:
    return f"{ids[0]}+{len(ids) - 1}" if len(ids) > 1 else "".join(ids) or ABSENT


class Column(NamedTuple):
    heading: str
    field: str
    show: Callable[[Any], str] = str
    is_text: bool = False


_ON_DEVICES = (
    Column("DEV", "devices", _devices, True),
    Column("DMEM", "device_memory_bytes", tiny_size),
    Column("UTIL", "utilization_percent", percent),
)
BY_HELD = Column("HELD", "handle_bytes", tiny_size)
_COLUMNS = (
    Column("PID", "pid"),
    Column("USER", "user", lambda user: user[:8], True),
    *_ON_DEVICES,
    Column("CPU", "cpu_percent", percent),
    Column("RSS", "rss_bytes", tiny_size),
    Column("PRIV", "private_bytes", tiny_size),
    Column("HNDL", "handles"),
    BY_HELD,
    Column("PIN", "pinned_bytes", tiny_size),
    Column("OPS/s", "transfers_per_s", tiny_count),
    Column("MOVE/s", "bytes_per_s", tiny_size),
    Column("COPY/s", "copied_bytes_per_s", tiny_size),
    Column("COMMAND", "command", str, True),
)
_FIRST_TO_GO = ("USER", "OPS/s", "RSS", "DEV", "HNDL", "CPU", "MOVE/s")


def columns_for(snapshot: Snapshot) -> list[Column]:
    return [column for column in _COLUMNS if snapshot.devices or column not in _ON_DEVICES]


def _in_order(processes: Iterable[Process], order: Column, descending: bool) -> list[Process]:
    rows = sorted(processes, key=lambda process: process.pid or 0)
    known = [row for row in rows if getattr(row, order.field) not in (None, ())]
    known.sort(key=lambda row: getattr(row, order.field), reverse=descending)
    return known + [row for row in rows if getattr(row, order.field) in (None, ())]


def table(
    snapshot: Snapshot,
    order: Column = BY_HELD,
    reverse: bool = False,
    match: str = "",
    width: int | None = None,
) -> list[str]:
    """The heading and the rows that match. Numbers go from the greatest, and unknowns come last."""
    wanted, descending = match.casefold(), order.is_text == reverse
    matches = (
        p
        for p in snapshot.processes
        if wanted in f"{p.pid} {p.user} {p.devices} {p.command}".casefold()
    )
    rows = _in_order(matches, order, descending)
    cells = {
        c: [c.heading + "^v"[descending] * (c is order)]
        + [or_absent(getattr(row, c.field), c.show) for row in rows]
        for c in columns_for(snapshot)
    }
    for heading in _FIRST_TO_GO if width else ():
        if width and _width_of([*cells.values()]) > width:
            cells = {c: own for c, own in cells.items() if c.heading != heading or c is order}
    return align(zip(*cells.values(), strict=True), " ", [not c.is_text for c in cells])


def _width_of(columns: Sequence[Sequence[str]]) -> int:
    *others, command = (max(map(len, column)) for column in columns)
    return sum(others) + len(others) + min(command, _COMMAND_WIDTH)
