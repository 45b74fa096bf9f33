"""Showing things to people. Clients' text is never let through as markup or control codes."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from bridge.common.display import align, describe, printable, short_time
from bridge.common.sizes import short_size
from bridge.telemetry.events import MARK_PREFIX, Event

_LONG_S = 0.2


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
    labels = [f"{key}={about[key]}" for key in ("name", "channel", "group") if about.get(key)]
    notes = " ".join([*labels, *filter(None, map(about.get, ("operation", "reason")))])
    link = f"#{about['correlation_id']}" if with_ids and "correlation_id" in about else ""
    return printable(
        f"{clock}.{int(event.time % 1 * 1000):03d} {name:<8} {route:<6} "
        f"{short_size(measured['bytes']):>9} {short_time(measured['duration_ms'] / 1000):>8}  "
        + " ".join(filter(None, (subject, notes, link)))
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """One line a row and nothing cut short, so that ids can be copied and piped."""
    print("\n".join(align([headings, *rows], "  ")))


def say(message: str) -> None:
    """For progress and warnings, which must not end a command if they cannot be shown."""
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, once the work proves long. The function adds a share of the whole."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskProgressColumn,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    text, console = TextColumn("{task.description}", markup=False), Console(stderr=True)
    bar = Progress(text, *columns, console=console, transient=True, redirect_stdout=False)
    task, show_at = bar.add_task(printable(label), total=1), time.monotonic() + _LONG_S

    def advance(share: float) -> None:
        bar.advance(task, share)
        if console.is_terminal and time.monotonic() > show_at:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """Ctrl-C, SIGTERM or a closed terminal sets the event, so that the command ends in order."""
    stop, numbers = threading.Event(), [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under `nohup`
        numbers.append(signal.SIGHUP)
    before = [signal.signal(number, lambda *_: stop.set()) for number in numbers]
    try:
        yield stop
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
