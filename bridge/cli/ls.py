import json
from typing import Annotated

import msgspec
import typer

from bridge.cli.options import ConfigOption, EndpointOption, TimeoutOption, WaitOption, reach
from bridge.cli.terminal import describe, print_table
from bridge.common.sizes import short_size
from bridge.errors import BadRequest
from bridge.wire.messages import (
    CacheStats,
    ChannelEntry,
    ChannelListing,
    Entry,
    GetStats,
    ListChannels,
    Stats,
)
from bridge.wire.transport import Transport, all_caches, all_entries

_HEADINGS = ("REF", "KIND", "DATA", "SIZE", "ROUTE", "OWNER", "PID", "EXPIRES", "NAME", "METADATA")
_CHANNEL_HEADINGS = ("CHANNEL", "GROUP", "QUEUED", "OVERFLOW", "RECEIVERS", "STATE", "EXPIRES")
_COUNT_HEADINGS = ("CLAIMED", "DROPPED", "REDELIVERED", "SET-ASIDE")
_CACHE_HEADINGS = ("CACHE", "ENTRIES", "USED", "LIMIT", "HITS", "MISSES", "EVICTIONS")
_LABEL_CHARACTERS = 60


def ls(
    context: typer.Context,
    endpoint: EndpointOption = None,
    config_file: ConfigOption = None,
    timeout_s: TimeoutOption = None,
    wait_s: WaitOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
    only_channels: Annotated[
        bool, typer.Option("--channels", help="List only the channels.")
    ] = False,
) -> None:
    """List the open handles, with their names, the channels and the caches."""
    with reach(context) as transport:
        entries = [] if only_channels else list(all_entries(transport))
        channels = _channels(transport)
        caches = [] if only_channels else all_caches(transport)
        stats = transport.ask(GetStats(), Stats)
    if as_json:
        print(json.dumps(msgspec.to_builtins(channels) if only_channels else [*map(_map, entries)]))
        return
    if entries and stats.disk:
        print_table(
            _with_place(_HEADINGS, "WHERE"), (_with_place(_row(e), _place(e)) for e in entries)
        )
    elif entries:
        print_table(_HEADINGS, map(_row, entries))
    _print_channels(channels)
    if caches:
        print_table(_CACHE_HEADINGS, map(_cache_row, caches))
    print(
        f"handles: {stats.handles}, clients: {stats.clients}, "
        f"used: {short_size(stats.used_bytes)} of {short_size(stats.capacity_bytes)}"
    )
    if disk := stats.disk:
        print(
            f"disk: used: {short_size(disk.used_bytes)} of {short_size(disk.capacity_bytes)}, "
            f"spilled: {short_size(disk.spilled_bytes)}, "
            f"persisted: {short_size(disk.persisted_bytes)} in {disk.persisted} names"
        )
    for gpu in stats.devices:
        used, capacity = short_size(gpu.used_bytes), short_size(gpu.capacity_bytes)
        print(
            f"{gpu.device}: used: {used} of {capacity}, reserved: {short_size(gpu.reserved_bytes)}"
        )


def _channels(transport: Transport) -> list[ChannelEntry]:
    try:
        return transport.ask(ListChannels(), ChannelListing).channels
    except BadRequest:  # a worker of an earlier release
        return []


def _map(entry: Entry) -> dict[str, object]:
    more = {"pid": entry.pid, "expires_in_s": entry.expires_in_s, "name": entry.name}
    return entry.ref.to_map() | more | {"spilled": entry.spilled, "persisted": entry.persisted}


def _place(entry: Entry) -> str:
    return ("spilled" if entry.spilled else "memory") + ",persisted" * entry.persisted


def _with_place(row: tuple[str, ...], place: str) -> tuple[str, ...]:
    return *row[:4], place, *row[4:]


def _cache_row(cache: CacheStats) -> tuple[str, ...]:
    sizes = map(short_size, (cache.used_bytes, cache.max_bytes))
    return (
        cache.name,
        str(cache.entries),
        *sizes,
        *map(str, (cache.hits, cache.misses, cache.evictions)),
    )


def _row(entry: Entry) -> tuple[str, ...]:
    ref = entry.ref
    return (
        ref.ref,
        ref.kind,
        _clip(describe(ref.kind, ref.dtype, ref.shape, ref.device)),
        short_size(ref.bytes),
        ref.route,
        _clip(ref.owner),
        str(entry.pid or "-"),
        _expiry(entry.expires_in_s),
        entry.name or "-",
        _clip(json.dumps(ref.metadata, ensure_ascii=False)) if ref.metadata else "",
    )


def _print_channels(channels: list[ChannelEntry]) -> None:
    rows: list[list[object]] = []
    for channel in channels:
        state, expiry = "finished" if channel.finished else "open", _expiry(channel.expires_in_s)
        for g in channel.groups:
            fill = g.name or "-", f"{g.queued}/{g.depth}", g.overflow, g.receivers
            counts = g.claimed, g.dropped, g.redelivered, g.set_aside
            rows.append([channel.name, *fill, state + ",durable" * g.durable, expiry, *counts])
        rest = channel.dropped - sum(group.dropped for group in channel.groups)
        if rest > 0 or not channel.groups:
            rows.append([channel.name, "-", "-", "-", 0, state, expiry, 0, rest, 0, 0])
    if rows:
        print_table(_CHANNEL_HEADINGS + _COUNT_HEADINGS, ([*map(str, row)] for row in rows))


def _expiry(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.0f} s"


def _clip(text: str) -> str:
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: _LABEL_CHARACTERS - 3]}..."
