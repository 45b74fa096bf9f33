"""The terminal and its keys. It only shows the snapshots that the sampler's thread posts to it."""

import threading
from functools import cache
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from bridge.monitor import processes
from bridge.monitor.drawing import Line
from bridge.monitor.model import Snapshot
from bridge.monitor.sampler import Sampler
from bridge.monitor.screen import VIEWS, Screen

_BASE = Style.parse("#c8d0de on #161a22")


@cache
def _style(notation: str) -> Style:
    return _BASE + Style.parse(notation)


class Sampled(Message):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot


class Lines(Widget, can_focus=True):
    """Repaints only the lines that have changed."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: list[Line] = []

    def show(self, lines: list[Line]) -> None:
        before, self._shown = self._shown, lines
        changed = [y for y, line in enumerate(lines) if before[y : y + 1] != [line]]
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        spans = self._shown[y] if y < len(self._shown) else []
        strip = Strip(Segment(text, _style(style)) for text, style in spans)
        return strip.adjust_cell_length(self.size.width, _BASE)


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Lines"
    CSS = "Lines { height: 1fr; } Input { display: none; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q,ctrl+c", "quit"),
        ("question_mark,h,f1", "help"),
        *((str(number + 1), f"view({number})") for number in range(len(VIEWS))),
        Binding("tab", "next_view", priority=True),
        ("up,k", "move(-1)"),
        ("down,j", "move(1)"),
        ("pageup", "move(-10)"),
        ("pagedown", "move(10)"),
        ("greater_than_sign,s", "sort(1)"),
        ("less_than_sign", "sort(-1)"),
        ("r", "reverse"),
        ("slash", "filter"),
        ("escape", "clear"),
    ]

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self._sampler, self._chosen, self._lines = sampler, Screen(), Lines()
        self._stop = threading.Event()

    def compose(self) -> ComposeResult:
        yield self._lines
        yield Input(placeholder="Show the rows that have this text; esc clears", compact=True)

    def on_mount(self) -> None:
        arguments = (lambda snapshot: self.post_message(Sampled(snapshot)), self._stop)
        threading.Thread(target=self._sampler.follow, args=arguments, daemon=True).start()

    def on_unmount(self) -> None:
        self._stop.set()

    def on_sampled(self, message: Sampled) -> None:
        self._chosen.add(message.snapshot)
        self._draw()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._chosen.match = event.value
        self._draw()

    def on_input_submitted(self) -> None:
        self._lines.focus()

    def action_help(self) -> None:
        self._chosen.shows_help = not self._chosen.shows_help
        self._draw()

    def action_view(self, number: int) -> None:
        self._chosen.view, self._chosen.scroll, self._chosen.shows_help = VIEWS[number], 0, False
        self._draw()

    def action_next_view(self) -> None:
        has_devices = self._chosen.snapshot and self._chosen.snapshot.devices
        self.action_view((VIEWS.index(self._chosen.view) + 1) % (len(VIEWS) - (not has_devices)))

    def action_move(self, lines: int) -> None:
        self._chosen.scroll += lines
        self._draw()

    def action_sort(self, step: int) -> None:
        if (chosen := self._chosen).snapshot:
            columns = processes.columns_for(chosen.snapshot)
            chosen.order = columns[(columns.index(chosen.order) + step) % len(columns)]
            chosen.reverse = False
            self._draw()

    def action_reverse(self) -> None:
        self._chosen.reverse = not self._chosen.reverse
        self._draw()

    def action_filter(self) -> None:
        box = self.query_one(Input)
        box.display = True
        self.set_focus(box)
        self.on_resize()

    def action_clear(self) -> None:
        box = self.query_one(Input)
        box.value, box.display, self._chosen.shows_help = "", False, False
        self._lines.focus()
        self.on_resize()

    def _draw(self) -> None:
        if self.is_running:
            self._lines.show(self._chosen.draw(*self._lines.size))
