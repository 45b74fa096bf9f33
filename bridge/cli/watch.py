import json
import sys
from contextlib import suppress
from typing import Annotated

import msgspec
import typer

import bridge
from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, given
from bridge.cli.terminal import event_line


def watch(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object a line.")] = False,
    with_marks: Annotated[
        bool, typer.Option("--with-marks", help="Also print each transfer's time on its stream.")
    ] = False,
) -> None:
    """Print every export, import, fallback and close, until Ctrl-C or the worker stops."""
    with bridge.subscribe(with_marks=with_marks, **given(context)) as events:
        with suppress(KeyboardInterrupt):
            print("Watching for events", file=sys.stderr, flush=True)
            reported = 0
            for event in events:
                if events.lost > reported:
                    print(f"Fell behind and lost {events.lost - reported}", file=sys.stderr)
                    reported = events.lost
                line = (
                    json.dumps(msgspec.to_builtins(event))
                    if as_json
                    else event_line(event, with_marks)
                )
                print(line, flush=True)
        if events.lost:
            print(f"Lost {events.lost} events in all", file=sys.stderr)
