import json
from typing import Annotated

import typer

from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, reach
from bridge.cli.terminal import describe, print_table
from bridge.sizes import short_size
from bridge.wire.messages import Entry, GetStats, List, Listing, Stats

_HEADINGS = ("REF", "KIND", "DATA", "SIZE", "ROUTE", "OWNER", "PID", "EXPIRES", "METADATA")
_LABEL_CHARACTERS = 60


def ls(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
) -> None:
    """List the open handles."""
    with reach(context) as transport:
        page = transport.call(List(), Listing)
        entries = page.entries
        while page.more:
            page = transport.call(List(after=entries[-1].ref.ref), Listing)
            entries += page.entries
        stats = transport.call(GetStats(), Stats)
    if as_json:
        maps = [{**e.ref.to_map(), "pid": e.pid, "expires_in_s": e.expires_in_s} for e in entries]
        print(json.dumps(maps))
        return
    if entries:
        print_table(_HEADINGS, map(_row, entries))
    print(
        f"handles: {stats.handles}, clients: {stats.clients}, "
        f"used: {short_size(stats.used_bytes)} of {short_size(stats.capacity_bytes)}"
    )
    for gpu in stats.devices:
        used, capacity = short_size(gpu.used_bytes), short_size(gpu.capacity_bytes)
        print(
            f"{gpu.device}: used: {used} of {capacity}, reserved: {short_size(gpu.reserved_bytes)}"
        )


def _row(entry: Entry) -> tuple[str, ...]:
    ref = entry.ref
    return (
        ref.ref,
        ref.kind,
        _clip(describe(ref.dtype, ref.shape, ref.device)),
        short_size(ref.bytes),
        ref.route,
        _clip(ref.owner),
        str(entry.pid or "-"),
        "-" if entry.expires_in_s is None else f"{entry.expires_in_s:.0f} s",
        _clip(json.dumps(ref.metadata, ensure_ascii=False)) if ref.metadata else "",
    )


def _clip(text: str) -> str:
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: _LABEL_CHARACTERS - 3]}..."
