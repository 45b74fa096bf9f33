"""Lays a snapshot out on a terminal of any size. It knows nothing of the terminal itself."""

from dataclasses import dataclass, field

from bridge.monitor import drawing, gauges, lists, processes
from bridge.monitor.drawing import ACCENT, BAD, DIM, OTHER, STRONG, WARNING, Line
from bridge.monitor.history import History
from bridge.monitor.lists import Listed
from bridge.monitor.model import Snapshot

VIEWS = ("Overview", "Processes", "Channels", "Handles", "Accelerators")

_TWO_ACROSS_FROM = 150  # columns, from which channels and handles share their lines
_LEAST_GRAPH_SHARE = 8  # of the height
# The lower its number, the more lines a list gets.
_TURNS = {"Accelerators": 1, "Processes": 1, "Channels": 2, "Handles": 2}
_HELP: list[tuple[str, str, str]] = [
    ("1 to 5, tab", "", "Show everything, or only one list"),
    ("arrows, pgup, pgdn", "", "Scroll that list"),
    ("< >  r", "", "Sort the processes by another column, or in reverse"),
    ("/  esc", "", "Show only the rows that have some text, or all again"),
    ("?  q", "", "Show this help; quit"),
    ("", "", ""),
    ("HNDL, HELD", "", "The open handles that a process exported, and their bytes"),
    ("PIN", "", "The bytes that its views and arrays keep in use"),
    ("OPS/s", "", "Its exports and imports in each second"),
    ("MOVE/s, COPY/s", "", "Their bytes, and those of them that were copied"),
    ("DEV, DMEM, UTIL", "", "Its accelerators, its memory there and its load"),
    ("", "", ""),
    ("red", BAD, "Over 90% full, or a channel whose senders have to wait"),
    ("yellow", WARNING, "Over 75% full, a channel that drops items, or copying"),
    ("purple", OTHER, "Memory that is pinned although no handle has it"),
]


@dataclass
class Screen:
    """What the user has chosen, and the readings so far."""

    view: str = VIEWS[0]
    shows_help: bool = False
    order: processes.Column = processes.BY_HELD
    reverse: bool = False
    match: str = ""
    scroll: int = 0
    snapshot: Snapshot | None = None
    history: History = field(default_factory=History)

    def add(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.history.add(snapshot.devices)
        self.history.add_worker(snapshot.bridge)

    def draw(self, width: int, height: int) -> list[Line]:
        if (snapshot := self.snapshot) is None:
            return [drawing.sized([(" Reading...", DIM)], width)]
        lines = gauges.header(snapshot, width)
        room = height - len(lines) - 1
        if self.shows_help:
            keys = ([(f"{key:<19}", style or ACCENT), (text, "")] for key, style, text in _HELP)
            lines += drawing.box("Help", [], keys, width)
        elif self.view == VIEWS[0]:
            lines += self._overview(snapshot, width, room)
        else:
            lines += self._one_list(snapshot, width, room)
        lines = (lines + [[]] * height)[: max(height - 1, 0)]
        return [drawing.sized(line, width) for line in (*lines, self._keys(snapshot, width))]

    def _list(self, title: str, snapshot: Snapshot, width: int) -> Listed:
        if title == "Processes":
            return lists.of_processes(snapshot, self.order, self.reverse, self.match, width)
        if title == "Accelerators":
            return lists.of_devices(snapshot, self.history, width)
        if snapshot.bridge is None:
            return Listed(title, [], [])
        draw = lists.of_channels if title == "Channels" else lists.of_handles
        return draw(snapshot.bridge, self.match, width)

    def _one_list(self, snapshot: Snapshot, width: int, room: int) -> list[Line]:
        listed = self._list(self.view, snapshot, width)
        count = max(room - 1 - len(listed.heading), 1)
        self.scroll = max(min(self.scroll, len(listed.lines) - count), 0)
        return _section(listed, width, count, self.scroll) + [[(" None", DIM)]] * (not listed.lines)

    def _overview(self, snapshot: Snapshot, width: int, room: int) -> list[Line]:
        """The lists get lines in turn for as long as they need them, and the graphs the rest."""
        bands = [["Accelerators"], ["Processes"], ["Channels"], ["Handles"]]
        worker = snapshot.bridge
        if worker and worker.channels and worker.largest and width >= _TWO_ACROSS_FROM:
            bands[2:] = [["Channels", "Handles"]]
        found = [[self._list(title, snapshot, width // len(b)) for title in b] for b in bands]
        found = [band for band in found if any(listed.lines for listed in band)]
        graph_lines = max(room // _LEAST_GRAPH_SHARE, 1)
        room -= (gauges.BOX_LINES + graph_lines) * bool(worker)
        while len(found) > 1 and room < sum(2 + len(band[0].heading) for band in found):
            found.pop()
        room -= sum(1 + len(band[0].heading) for band in found)
        needs, counts = [max(len(own.lines) for own in band) for band in found], [0] * len(found)
        while room > 0 and (short := [n for n, need in enumerate(needs) if counts[n] < need]):
            counts[min(short, key=lambda n: counts[n] * _TURNS[found[n][0].title])] += 1
            room -= 1
        lines = gauges.boxes(worker, self.history, width, graph_lines + room) if worker else []
        for band, count in zip(found, counts, strict=True):
            widths = [width // len(band)] * len(band)
            lines += drawing.side_by_side([_section(own, widths[0], count) for own in band], widths)
        return lines

    def _keys(self, snapshot: Snapshot, width: int) -> Line:
        views: Line = []
        for number, view in enumerate(VIEWS if snapshot.devices else VIEWS[:-1], 1):
            name = view if width >= 100 or not snapshot.devices else view[:5]
            views += [(f" {number} ", ACCENT), (f"{name} ", STRONG if view == self.view else DIM)]
        keys = (("/", "filter"), ("?", "help"), ("q", "quit"))
        right = [span for key, does in keys for span in ((f" {key} ", ACCENT), (f"{does} ", DIM))]
        return drawing.sized(views, width - drawing.width_of(right)) + right


def _section(listed: Listed, width: int, count: int, first: int = 0) -> list[Line]:
    shown, total = listed.lines[first : first + count], max(listed.total, len(listed.lines))
    note = [(f"{first + 1}-{first + len(shown)} of {total:,}", DIM)] * (0 < len(shown) < total)
    return [drawing.rule([(listed.title, STRONG)], note, width), *listed.heading, *shown]
