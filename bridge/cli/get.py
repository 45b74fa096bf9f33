from pathlib import Path
from typing import Annotated

import typer

import bridge
from bridge.cli.options import (
    ConfigOption,
    EndpointOption,
    TimeoutOption,
    WaitOption,
    address_of,
    given,
)
from bridge.cli.terminal import progress, say
from bridge.common.sizes import short_size


def get(
    context: typer.Context,
    handle: Annotated[str, typer.Argument(metavar="NAME_OR_REF")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="FILE", help=".npy, .npz, .safetensors, .arrow or .parquet"
        ),
    ],
    raw: Annotated[bool, typer.Option("--raw", help="Write a tensor of bytes as it is.")] = False,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
) -> None:
    """Write a handle to a file, whole or not at all. The handle stays open."""
    from bridge import files

    if not raw:
        files.check_suffix(output)
    settings = given(context) | {"endpoint": address_of(context).url}  # so that none is started
    with bridge.connect(**settings) as client, progress(f"Writing {output.name}") as advance:
        size_bytes = files.get(client, handle, output, advance, raw)
    say(f"Wrote {short_size(size_bytes)} to {output}")
