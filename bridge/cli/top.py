import sys
from typing import Annotated

import msgspec
import typer

from bridge.cli.options import ConfigOption, EndpointOption, address_of
from bridge.common.extras import needs
from bridge.errors import BadRequest

_INTERVALS_S = (0.05, 3600.0)


def top(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between readings.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one snapshot, and exit.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print that snapshot as JSON.")] = False,
) -> None:
    """Show who holds what and who is copying, with the host and its accelerators."""
    from bridge.monitor import probes, text
    from bridge.monitor.sampler import Sampler

    least, most = _INTERVALS_S
    if not least <= interval <= most:
        raise BadRequest(f"--interval: expected {least} to {most:.0f} seconds, got {interval}")
    if not (once or as_json or (sys.stdin.isatty() and sys.stdout.isatty())):
        raise BadRequest("the screen needs a terminal; use --once to print a snapshot")
    with Sampler(address_of(context), interval, probes.installed()) as sampler:
        if once or as_json:
            snapshot = sampler.once()
            print(msgspec.json.encode(snapshot).decode() if as_json else text.page(snapshot))
            return
        with needs("top", "the screen of bridge top"):
            from bridge.monitor.app import Top
        Top(sampler).run()
