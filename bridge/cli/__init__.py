"""The `bridge` command. Each subcommand has a module."""

import os
import sys

import typer

from bridge.cli import (
    close,
    demo,
    doctor,
    flight,
    get,
    keygen,
    ls,
    metrics,
    put,
    serve,
    stop,
    top,
    trace,
    watch,
)
from bridge.common.display import printable
from bridge.errors import BridgeError

app = typer.Typer(
    help="Hand tensors and tables between processes without copying them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    serve.serve,
    stop.stop,
    put.put,
    get.get,
    ls.ls,
    close.close,
    watch.watch,
    top.top,
    trace.trace,
    metrics.metrics,
    flight.flight,
    doctor.doctor,
    keygen.keygen,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="bridge")
    except BridgeError as error:
        sys.exit(f"bridge: {printable(str(error))}")
    except BrokenPipeError:  # as with `bridge watch | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
