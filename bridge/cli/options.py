"""What the subcommands have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bridge.common import config
from bridge.common.endpoint import Address, locate
from bridge.wire.messages import Done, Ping
from bridge.wire.transport import Transport, once_started

EndpointOption = Annotated[
    str | None,
    typer.Option(
        "--endpoint",
        metavar="URL",
        help="The worker: ipc://PATH, or for a client tcp://HOST:PORT. Default: "
        "$BRIDGE_ENDPOINT, else this user's default worker.",
    ),
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
]
TimeoutOption = Annotated[
    str | None, typer.Option(metavar="SECONDS", help="How long to wait for it. Default: 30.")
]
WaitOption = Annotated[
    str | None,
    typer.Option(metavar="SECONDS", help="How long to wait for it to start. Default: 0."),
]


def given(context: typer.Context) -> dict[str, Any]:
    """The settings among the flags that were given."""
    names = {name: name for name in config.Settings.__struct_fields__} | {"config_file": "config"}
    flags = context.params.items()
    return {names[flag]: value for flag, value in flags if flag in names and value is not None}


def address_of(context: typer.Context) -> Address:
    return locate(config.load("client", given(context)))


def reach(context: typer.Context) -> Transport:
    """A way to ask a worker something, without starting one or counting as its client."""
    settings = config.load("client", given(context))
    transport = Transport(locate(settings), settings.timeout_s)
    if settings.wait_s != 0:
        once_started(settings.wait_s, lambda: transport.ask(Ping(), Done))
    return transport
