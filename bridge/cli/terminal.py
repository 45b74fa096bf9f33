"""Showing things to people. Clients' text is never let through as markup or control codes."""

import time
from collections.abc import Iterable, Sequence

from bridge.sizes import short_size
from bridge.telemetry.events import MARK_PREFIX, Event


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(kind: str, dtype: str | None, shape: Sequence[int], device: str) -> str:
    where = "" if device == "cpu" else f"@{device}"
    return f"{dtype or ('tree' if kind == 'tree' else 'table')}[{'x'.join(map(str, shape))}]{where}"


def short_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def event_line(event: Event, with_ids: bool = False) -> str:
    about, measured = event.metadata, event.measurements
    clock = time.strftime("%H:%M:%S", time.localtime(event.time))
    name, pid = event.name.rpartition(".")[2], f"pid {about['pid'] or '-'}"
    if event.name.startswith(MARK_PREFIX):
        stream = "" if about["stream"] is None else f" stream {about['stream']:#x}"
        name, route, subject = "mark", name, f"{pid} {about['device']}{stream}"
    else:
        data = describe(about["kind"], about["dtype"], about["shape"], about["device"])
        route, subject = about["route"], f"{about['ref']} {pid} {data}"
    notes = " ".join(str(about[key]) for key in ("operation", "reason") if key in about)
    link = f"#{about['correlation_id']}" if with_ids and "correlation_id" in about else ""
    return printable(
        f"{clock}.{int(event.time % 1 * 1000):03d} {name:<8} {route:<6} "
        f"{short_size(measured['bytes']):>9} {short_time(measured['duration_ms'] / 1000):>8}  "
        + " ".join(filter(None, (subject, notes, link)))
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """One line a row and nothing cut short, so that ids can be copied and piped."""
    from rich.cells import cell_len

    lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())
