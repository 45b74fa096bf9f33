"""The screen. It only draws the snapshots that the sampler's thread posts to it."""

import threading
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import ScrollableContainer, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.widgets import Input, Static

from bridge.common.display import printable
from bridge.monitor import text
from bridge.monitor.history import History
from bridge.monitor.model import Snapshot
from bridge.monitor.sampler import Sampler

_KEYS = "q quit   < > sort column   r reverse   / filter   tab, arrows scroll"
_READING_WIDTH = 15
_WIDE = 160  # columns, from which a device's four charts share a line


class Sampled(Message):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#rows-pane"
    CSS = """
    * { scrollbar-size: 1 1; }
    Static { text-wrap: nowrap; text-overflow: ellipsis; }
    #summary { max-height: 40%; }
    #devices-pane { height: auto; max-height: 40%; border-top: solid $panel; }
    #rows-pane { height: 1fr; overflow-x: hidden; border-top: solid $panel; }
    #devices-pane:focus, #rows-pane:focus { border-top: solid $primary; }
    #heading { dock: top; background: $panel; text-style: bold; }
    #keys { height: 1; color: $text-muted; }
    Input { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q,ctrl+c", "quit"),
        ("greater_than_sign,s", "sort(1)"),
        ("less_than_sign", "sort(-1)"),
        ("r", "reverse"),
        ("slash", "filter"),
        ("escape", "clear_filter"),
    ]

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self.snapshot: Snapshot | None = None
        self._sampler = sampler
        self._history = History()
        self._order, self._reverse = text.BY_HELD, False
        self._stop = threading.Event()
        self._shown: dict[str, Content] = {}

    def compose(self) -> ComposeResult:
        yield Static("Reading...", id="summary")
        with VerticalScroll(id="devices-pane"):
            yield Static(id="devices")
        with ScrollableContainer(id="rows-pane"):
            yield Static(id="heading")
            yield Static(id="rows")
        yield Input(placeholder="pid, user, device or command; esc clears", compact=True)
        yield Static(_KEYS, id="keys")

    def on_mount(self) -> None:
        arguments = (lambda snapshot: self.post_message(Sampled(snapshot)), self._stop)
        threading.Thread(target=self._sampler.follow, args=arguments, daemon=True).start()

    def on_unmount(self) -> None:
        self._stop.set()

    def on_sampled(self, message: Sampled) -> None:
        self.snapshot = message.snapshot
        self._history.add(message.snapshot.devices)
        self._draw()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_input_changed(self) -> None:
        self._draw()

    def on_input_submitted(self) -> None:
        self.query_one("#rows-pane").focus()

    def action_sort(self, step: int) -> None:
        self._order = text.COLUMNS[(text.COLUMNS.index(self._order) + step) % len(text.COLUMNS)]
        self._reverse = False
        self._draw()

    def action_reverse(self) -> None:
        self._reverse = not self._reverse
        self._draw()

    def action_filter(self) -> None:
        box = self.query_one(Input)
        box.display = True
        self.set_focus(box)

    def action_clear_filter(self) -> None:
        box = self.query_one(Input)
        box.value, box.display = "", False
        self.on_input_submitted()

    def _draw(self) -> None:
        if (snapshot := self.snapshot) is None or not self.is_running:
            return
        lines = [Content.assemble((f"{k:<10}", "bold"), line) for k, line in text.summary(snapshot)]
        match = self.query_one(Input).value
        heading, *rows = text.table(snapshot.processes, self._order, self._reverse, match)
        with self.batch_update():
            self._show("summary", lines)
            none = Content(text.why_no_devices(snapshot).capitalize())
            self._show("devices", self._devices(snapshot) or [none])
            self._show("heading", [Content(heading)])
            self._show("rows", [Content(row) for row in rows])

    def _devices(self, snapshot: Snapshot) -> list[Content]:
        across = 4 if self.size.width >= _WIDE else 2
        width = max((self.size.width - 1) // across - _READING_WIDTH - 1, 1)
        lines = []
        for device in snapshot.devices:
            lines.append(Content.assemble((device.id, "bold"), " ", printable(device.name)))
            cells = [
                Content.assemble(f" {reading:<{_READING_WIDTH}}", (chart, "green"))
                for reading, chart in text.charts(device, self._history, width)
            ]
            lines += [Content().join(cells[i : i + across]) for i in range(0, len(cells), across)]
        return lines

    def _show(self, name: str, lines: list[Content]) -> None:
        """Laying the screen out again is most of a refresh's cost, and seldom needed."""
        content, before = Content("\n").join(lines), self._shown.get(name)
        if content != before:
            self._shown[name] = content
            resized = before is None or before.plain.count("\n") != content.plain.count("\n")
            self.query_one(f"#{name}", Static).update(content, layout=resized or not before)
