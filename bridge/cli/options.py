"""What the subcommands have in common."""

from typing import Annotated

import typer

from bridge import config
from bridge.endpoint import Endpoint
from bridge.wire.transport import Transport

EndpointOption = Annotated[
    str | None,
    typer.Option(
        "--endpoint",
        metavar="ipc://PATH",
        help="The worker. Default: $BRIDGE_ENDPOINT, else this user's default worker.",
    ),
]


def reach(endpoint: str | None) -> Transport:
    """A way to ask a worker something, without starting one or counting as its client."""
    settings = config.load("client", {"endpoint": endpoint})
    return Transport(Endpoint.resolve(settings.endpoint), settings.timeout_s)
