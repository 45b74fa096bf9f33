"""The screen's lists: accelerators, processes, channels and handles."""

from collections.abc import Sequence
from typing import NamedTuple

from bridge.common.display import align, fit
from bridge.monitor import drawing, figures, processes, rows
from bridge.monitor.drawing import BAD, DIM, GOOD, HEADING, OTHER, STRONG, WARNING, Line
from bridge.monitor.history import FIELDS, History
from bridge.monitor.model import Snapshot, Worker
from bridge.wire.messages import ChannelEntry, GroupEntry

_READING_WIDTH = 15
_FOUR_CHARTS_FROM = 160  # columns
_QUEUE_CELLS = 8
_LEAST_NAME = 12


class Listed(NamedTuple):
    title: str
    heading: list[Line]  # one line, or none
    lines: list[Line]
    total: int = 0  # if it lists only some


def _heading(text: str, width: int) -> list[Line]:
    return [drawing.sized([(f" {text}", HEADING)], width, (" ", HEADING))]


def of_devices(snapshot: Snapshot, history: History, width: int) -> Listed:
    across = 4 if width >= _FOUR_CHARTS_FROM else 2
    cells, lines = max((width - 1) // across - _READING_WIDTH - 1, 1), list[Line]()
    for device in snapshot.devices:
        lines.append([(f" {device.id} ", STRONG), (device.name, DIM)])
        tops = (100, device.memory_total_bytes, 100, None)
        spans = [
            span
            for reading, field, top in zip(figures.readings(device), FIELDS, tops, strict=True)
            for span in (
                (f" {reading:<{_READING_WIDTH}}", ""),
                (history.chart(device.id, field, cells, top), GOOD),
            )
        ]
        lines += [spans[at : at + 2 * across] for at in range(0, len(spans), 2 * across)]
    return Listed("Accelerators", [], lines)


def of_processes(
    snapshot: Snapshot, order: processes.Column, reverse: bool, match: str, width: int
) -> Listed:
    heading, *lines = processes.table(snapshot, order, reverse, match, width - 1)
    return Listed("Processes", _heading(heading, width), [[(f" {line}", "")] for line in lines])


def _share(group: GroupEntry) -> float:
    return group.queued / group.depth


def _style_of(channel: ChannelEntry, group: GroupEntry) -> str:
    if channel.finished:
        return DIM
    return BAD if rows.is_blocked(group) else WARNING if _share(group) >= 1 else ""


def _aligned(table: Sequence[Sequence[str]], width: int) -> list[str]:
    return align(fit(table, width, "  ", {0: _LEAST_NAME, 1: 5}), "  ")


def of_channels(worker: Worker, match: str, width: int) -> Listed:
    """The fullest come first."""
    groups = [
        (channel, group)
        for channel in worker.channels
        for group in channel.groups
        if match.casefold() in f"{channel.name} {group.name or ''}".casefold()
    ]
    groups.sort(key=lambda pair: -_share(pair[1]))
    table = [rows.CHANNEL_HEADINGS, *(rows.of_group(*pair) for pair in groups)]
    heading, *texts = _aligned(table, width - _QUEUE_CELLS - 2)
    lines = [
        [
            (" ", ""),
            *drawing.bar([(_share(group), _style_of(channel, group) or GOOD)], _QUEUE_CELLS),
            (f" {text}", _style_of(channel, group)),
        ]
        for (channel, group), text in zip(groups, texts, strict=True)
    ]
    return Listed("Channels", _heading(f"{'FILL':<{_QUEUE_CELLS}} {heading}", width), lines)


def of_handles(worker: Worker, match: str, width: int) -> Listed:
    """The largest, with the blocks that are pinned and have no handle among them."""
    headings, *handles = rows.of_handles(worker.largest, bool(worker.stats.disk))
    found = [(e.ref.bytes, row, "") for e, row in zip(worker.largest, handles, strict=True)]
    _, *blocks = rows.of_blocks(worker.pinned.blocks)
    for block, (name, size, age, pids) in zip(worker.pinned.blocks, blocks, strict=True):
        cells = {"NAME": name, "DATA": f"pinned for {age}", "SIZE": size, "PID": pids}
        row = [cells.get(heading, rows.ABSENT) for heading in headings]
        found.append((block.size_bytes, row, OTHER))
    found = [own for own in found if match.casefold() in " ".join(own[1]).casefold()]
    found.sort(key=lambda own: -own[0])
    heading, *texts = _aligned([headings, *(row for _, row, _ in found)], width - 1)
    lines = [[(f" {text}", style)] for text, (_, _, style) in zip(texts, found, strict=True)]
    total = 0 if match else worker.stats.handles + worker.pinned.count
    return Listed("Handles", _heading(heading, width), lines, total)
