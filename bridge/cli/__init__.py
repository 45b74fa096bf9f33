"""The `bridge` command. Each subcommand has a module."""

import os
import sys
from typing import Annotated

import typer

import bridge
from bridge.cli import (
    close,
    demo,
    doctor,
    flight,
    get,
    health,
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
    help="Shared memory for models and data: load once, and use from any process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    serve.serve,
    health.health,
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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"bridge {bridge.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="bridge")
    except BridgeError as error:
        sys.exit(f"bridge: {printable(str(error))}")
    except BrokenPipeError:  # as with `bridge watch | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
