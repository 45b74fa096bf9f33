from typing import Annotated

import typer

from bridge.cli.options import ConfigOption, EndpointOption, address_of
from bridge.common.display import long_time, printable
from bridge.errors import BadRequest
from bridge.wire.messages import Hello, Welcome
from bridge.wire.transport import Transport


def health(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    limit_s: Annotated[
        float,
        typer.Option("--timeout-s", metavar="SECONDS", help="How long it may take to answer."),
    ] = 0.25,
) -> None:
    """Exit with 0 if the worker answers, and with 1 if it is missing or has hung."""
    if not limit_s > 0:
        raise BadRequest(f"--timeout-s: expected seconds above zero, got {limit_s}")
    with Transport(address := address_of(context), limit_s) as transport:
        worker = transport.ask_within(limit_s, Hello(), Welcome)
    about = f"pid {worker.pid}"
    if worker.release:
        about += f", version {worker.release}, up {long_time(worker.uptime_s)}"
        about += f", restarts {worker.restarts}"
    print(printable(f"The worker at {address.url} is healthy ({about})"))
