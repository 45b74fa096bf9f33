import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from bridge import api
from bridge.cli.options import (
    ConfigOption,
    EndpointOption,
    TimeoutOption,
    WaitOption,
    address_of,
    given,
)
from bridge.cli.terminal import say, stop_signals
from bridge.common.endpoint import Endpoint
from bridge.errors import BadRequest, WorkerUnavailable
from bridge.telemetry.batches import BatchSubscriber
from bridge.telemetry.events import Event
from bridge.telemetry.file_writer import FileWriter, Lines

Format = Callable[[list[Event], bool], Lines]

_SLICE_S = 0.1
_LAST_EVENTS_S = 2.0  # the most that a stop waits for those on their way
_POSITION_S = 10.0  # and for the worker to clear its own queue
_REPORT_S = 1.0


def trace(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
    directory: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="For MSPTI files. Default: $METRIC_PATH."),
    ] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")
    ] = None,
) -> None:
    """Record every transfer in files, until Ctrl-C or the worker stops."""
    if directory is None and perfetto is None:
        if not (default := os.environ.get("METRIC_PATH")):
            raise BadRequest("say where to write: --dir DIR, METRIC_PATH or --perfetto FILE")
        directory = Path(default)
    with api.follow(given(context)) as subscriber, stop_signals() as stop:
        formats = _formats(directory, perfetto, isinstance(address_of(context), Endpoint))
        writer = FileWriter(say)
        say(f"Tracing to {' and '.join(str(path) for path in (directory, perfetto) if path)}")
        try:
            _record(subscriber, formats, writer, stop)
        finally:
            for lines_of in formats:
                writer.add(lines_of([], True))
            writer.close()
            say(
                f"Wrote {writer.written} rows; lost {subscriber.lost} events and {writer.lost} rows"
            )
    if writer.lost:
        raise typer.Exit(1)


def _formats(directory: Path | None, perfetto: Path | None, is_local: bool) -> list[Format]:
    from bridge.telemetry.mspti import Activities
    from bridge.telemetry.timeline import Timeline

    formats: list[Format] = []
    try:
        if path := directory:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            formats.append(Activities(path).lines)
        if path := perfetto:
            formats.append(Timeline(path, is_local).lines)
    except OSError as error:
        raise BadRequest(f"cannot write to {path}: {error.strerror}") from None
    return formats


def _record(
    subscriber: BatchSubscriber, formats: list[Format], writer: FileWriter, stop: threading.Event
) -> None:
    def record_batch() -> bool:
        """False if no event came."""
        batch = subscriber.batch(_SLICE_S)
        for lines_of in formats:
            writer.add(lines_of(batch, False))
        return bool(batch)

    reported = 0
    report_at = 0.0
    try:
        while not stop.is_set():
            record_batch()
            now = time.monotonic()
            if subscriber.lost > reported and now > report_at:
                say(f"Fell behind and lost {subscriber.lost - reported} events")
                reported = subscriber.lost
                report_at = now + _REPORT_S
        _record_the_last(subscriber, record_batch)
    except WorkerUnavailable:
        if not subscriber.has_stopped:
            raise


def _record_the_last(subscriber: BatchSubscriber, record_batch: Callable[[], bool]) -> None:
    """No later event will show a gap at the end, so the worker has to say how far it had got."""
    position = None
    with suppress(WorkerUnavailable):  # what it has sent is still worth having
        position = subscriber.ask_position(_POSITION_S)
    deadline = time.monotonic() + _LAST_EVENTS_S
    while record_batch() and time.monotonic() < deadline:
        pass
    if position:
        subscriber.give_up_before(position)
