import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, reach
from bridge.cli.terminal import print_table
from bridge.common.display import align, clip, fit
from bridge.common.sizes import short_size
from bridge.errors import BadRequest
from bridge.monitor import rows
from bridge.wire import listings
from bridge.wire import messages as m

T = TypeVar("T")

_ID_CHARACTERS = 32
_GAP = "  "
_DATA_CHARACTERS = 20
_TYPE_CHARACTERS = 10
_LABEL_CHARACTERS = 60
_MOST_BUILT = 40  # a cache may have millions


class Order(StrEnum):
    NAME = "name"
    SIZE = "size"
    PID = "pid"
    EXPIRY = "expiry"
    AGE = "age"


_HANDLE_KEYS: dict[Order, Callable[[m.Entry], Any]] = {
    Order.NAME: lambda entry: (not entry.name, entry.name or entry.channel or "", entry.ref.ref),
    Order.SIZE: lambda entry: -entry.ref.bytes,
    Order.PID: lambda entry: entry.pid or math.inf,
    Order.EXPIRY: lambda entry: math.inf if entry.expires_in_s is None else entry.expires_in_s,
}
_BLOCK_KEYS: dict[Order, Callable[[m.PinnedBlock], Any]] = {
    Order.NAME: rows.last_name,
    Order.SIZE: lambda block: -block.size_bytes,
    Order.PID: lambda block: block.pids,
    Order.AGE: lambda block: -math.inf if block.age_s is None else -block.age_s,
}


def _flag(name: str, text: str) -> object:
    return typer.Option(name, help=text)


def ls(
    context: typer.Context,
    pattern: Annotated[
        str, typer.Argument(help="List only the names or ids that have this text, or match this *.")
    ] = "",
    pid: Annotated[int | None, typer.Option(help="List only what this process holds.")] = None,
    sort: Annotated[
        Order | None, typer.Option(help="Default: name, or for pinned blocks size.")
    ] = None,
    reverse: Annotated[bool, _flag("--reverse", "Reverse the order.")] = False,
    wide: Annotated[bool, _flag("--wide", "Show every column, and cut no name short.")] = False,
    only_pinned: Annotated[
        bool, _flag("--pinned", "List the blocks that are closed but still held.")
    ] = False,
    only_channels: Annotated[bool, _flag("--channels", "List only the channels.")] = False,
    only_built: Annotated[bool, _flag("--built", "List only the built values.")] = False,
    as_json: Annotated[bool, _flag("--json", "Print a JSON array.")] = False,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
) -> None:
    """List the handles, channels, caches and built values, and account for the memory in use."""
    if only_pinned + only_channels + only_built > 1:
        raise BadRequest("--pinned, --channels and --built each choose one list: give one of them")
    if sort and sort not in (keys := _BLOCK_KEYS if only_pinned else _HANDLE_KEYS):
        raise BadRequest(f"--sort: this list can be sorted by {', '.join(keys)}, and not by {sort}")

    def wanted(pids: Sequence[int | None], *texts: str | None) -> bool:
        matches = (pattern in text or fnmatchcase(text, pattern) for text in texts if text)
        return (pid is None or pid in pids) and (not pattern or any(matches))

    with reach(context) as transport:
        is_whole = not (only_pinned or only_channels or only_built)
        entries = [*listings.all_entries(transport)] if is_whole else []
        channels = listings.all_channels(transport) if is_whole or only_channels else []
        caches = listings.all_caches(transport) if is_whole else []
        built = listings.built(transport).entries if is_whole or only_built else []
        pinned = listings.pinned(transport, sys.maxsize if only_pinned else 0)
        stats = transport.ask(m.GetStats(), m.Stats)
    entries = [e for e in entries if wanted([e.pid], e.name, e.channel, e.ref.ref)]
    blocks = [b for b in pinned.blocks if wanted(b.pids, b.name, b.channel, b.ref)]
    channels = [channel for channel in channels if wanted([], channel.name)]
    caches = [cache for cache in caches if wanted([], cache.name)]
    built = [own for own in built if wanted([], rows.built_label(own), own.function, own.cache)]
    if only_pinned:
        blocks.sort(key=_BLOCK_KEYS[sort or Order.SIZE], reverse=reverse)
    elif sort or not as_json:
        entries.sort(key=_HANDLE_KEYS[sort or Order.NAME], reverse=reverse)
    if as_json:
        listed = blocks if only_pinned else channels if only_channels else [*map(_map, entries)]
        print(json.dumps(msgspec.to_builtins(built if only_built else listed)))
        return
    width = sys.maxsize if wide else shutil.get_terminal_size((sys.maxsize, 0)).columns
    handles = _wide_handles(entries) if wide else rows.of_handles(entries, bool(stats.disk))
    _print(_with_room_for_types(list(handles), width), width, {0: _ID_CHARACTERS, 1: 5})
    _print(rows.of_blocks(blocks), width, {0: _ID_CHARACTERS, 3: 8})
    _print(rows.of_channels(channels, wide), width, {0: 8, 1: 5})
    _print(rows.of_caches(caches), width, {0: 8})
    shown = built if only_built else built[:_MOST_BUILT]
    _print(rows.of_built(shown), width, {0: 13, 1: 16, 2: _TYPE_CHARACTERS})
    if len(shown) < len(built):
        print("There are more built values (see --built)")
    print(*_totals(stats, pinned, only_pinned), sep="\n")


def _print(table: Iterable[Sequence[str]], width: int, least: Mapping[int, int]) -> None:
    headings, *lines = fit(list(table), width, _GAP, least)
    if lines:
        print_table(headings, lines)


def _with_room_for_types(handles: list[Sequence[str]], width: int) -> list[Sequence[str]]:
    """It leaves out the pids if that is what it takes."""
    from rich.cells import cell_len

    fitted = fit(handles, width, _GAP, {0: _ID_CHARACTERS, 1: _DATA_CHARACTERS})
    if max(map(cell_len, align(fitted, _GAP))) <= width:
        return handles
    column = handles[0].index("PID")
    return [[*row[:column], *row[column + 1 :]] for row in handles]


def _totals(stats: m.Stats, pinned: m.PinnedListing, are_listed: bool) -> Iterator[str]:
    def share(used_bytes: int, capacity_bytes: int) -> str:
        return f"used: {short_size(used_bytes)} of {short_size(capacity_bytes)}"

    used = share(stats.used_bytes, stats.capacity_bytes)
    yield f"handles: {stats.handles}, clients: {stats.clients}, {used}"
    if stats.cached_bytes or pinned.count:
        parts = ", ".join(
            f"{what}: {short_size(size)}"
            for what, size in rows.uses_of(stats, pinned.pinned_bytes).items()
            if size
        )
        yield f"of which {parts or 'none'}" + " (see --pinned)" * (
            pinned.count > 0 and not are_listed
        )
    if disk := stats.disk:
        yield f"disk: {share(disk.used_bytes, disk.capacity_bytes)}"
        yield (
            f"of which spilled: {short_size(disk.spilled_bytes)}, "
            f"persisted: {short_size(disk.persisted_bytes)} in {disk.persisted} names"
        )
    for gpu in stats.devices:
        used = share(gpu.used_bytes, gpu.capacity_bytes)
        yield f"{gpu.device}: {used}, reserved: {short_size(gpu.reserved_bytes)}"


def _map(entry: m.Entry) -> dict[str, object]:
    more = {"pid": entry.pid, "expires_in_s": entry.expires_in_s, "name": entry.name}
    more["channel"] = entry.channel
    more["python_type"] = entry.python_type
    more["shared_bytes"] = entry.shared_bytes
    return entry.ref.to_map() | more | {"spilled": entry.spilled, "persisted": entry.persisted}


def _wide_handles(entries: Sequence[m.Entry]) -> Iterator[Sequence[str]]:
    narrow = rows.of_handles(entries, True)
    yield *next(narrow), "REF", "KIND", "ROUTE", "OWNER", "METADATA"
    for row, ref in zip(narrow, (entry.ref for entry in entries), strict=True):
        metadata = json.dumps(ref.metadata, ensure_ascii=False) if ref.metadata else ""
        labels = (clip(text, _LABEL_CHARACTERS) for text in (ref.owner, metadata))
        yield *row, ref.ref, ref.kind, ref.route, *labels
