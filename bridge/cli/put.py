import json
from pathlib import Path
from typing import Annotated

import typer

import bridge
from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, given
from bridge.cli.terminal import progress, say
from bridge.common.display import describe
from bridge.common.sizes import short_size

_FILES = ".npy, .npz, .safetensors, .arrow or .parquet, or a folder of .safetensors or .parquet"


def put(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help=_FILES)],
    name: Annotated[
        str | None, typer.Option(help="Keep it under this name until it is closed or replaced.")
    ] = None,
    ttl_s: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Close it after this long.")
    ] = None,
    persist: Annotated[
        bool | None,
        typer.Option(help="Keep it on disk too. Default: as the name's last value was."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Load any file, as its bytes.")] = False,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ref's map.")] = False,
) -> None:
    """Load a file into the bridge, and print its handle's id."""
    from bridge import files

    if not (raw or file.is_dir()):
        files.check_suffix(file)
    with bridge.connect(**given(context)) as client, progress(f"Reading {file.name}") as advance:
        ref = files.put(client, file, name, ttl_s, advance, persist, raw)
    what = f"{describe(ref.kind, ref.dtype, ref.shape, ref.device)}, {short_size(ref.bytes)}"
    say(f"Put {what}, as {name!r}" if name else f"Put {what}. With no --name, it will expire")
    print(json.dumps(ref.to_map()) if as_json else ref.ref)
