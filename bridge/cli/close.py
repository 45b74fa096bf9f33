from typing import Annotated

import typer

from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, reach
from bridge.cli.terminal import say
from bridge.common.sizes import short_size
from bridge.ref import id_of
from bridge.wire.messages import Close, Closed


def close(
    context: typer.Context,
    handles: Annotated[list[str], typer.Argument(metavar="NAME_OR_REF...")],
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
) -> None:
    """Close handles for everyone. Their views stay valid. One that is not open is no error."""
    with reach(context) as transport:
        for handle in handles:
            ref = transport.ask(Close(id_of(handle), describe=True), Closed).ref
            say(
                f"Closed {handle!r}, of {short_size(ref.bytes)}"
                if ref
                else f"{handle!r} is not open"
            )
