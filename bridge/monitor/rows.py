"""What a worker holds, as the rows of `bridge ls` and `bridge top`. The headings come first."""

from collections.abc import Iterable, Iterator, Sequence

from bridge.common.display import describe, long_time
from bridge.common.sizes import short_size
from bridge.wire import messages as m

Rows = Iterator[Sequence[str]]

ABSENT = "-"
CHANNEL_HEADINGS = ("CHANNEL", "GROUP", "QUEUED", "RECEIVERS", "STATE", "CLAIMED", "DROPPED")


def uses_of(stats: m.Stats, pinned_bytes: int) -> dict[str, int]:
    """The parts of the arena's `used_bytes`."""
    in_handles = max(stats.used_bytes - stats.cached_bytes - pinned_bytes, 0)
    return {"handles": in_handles, "caches": stats.cached_bytes, "pinned": pinned_bytes}


def _time(seconds: float | None) -> str:
    return ABSENT if seconds is None else long_time(seconds)


def _label(name: str | None, channel: str | None, ref_id: str) -> str:
    return name or (f"item of {channel}" if channel else ref_id)


def _data(entry: m.Entry) -> str:
    """A tree's type says more than its number of leaves."""
    ref = entry.ref
    described = describe(ref.kind, ref.dtype, ref.shape, ref.device)
    if entry.python_type is None:
        return described
    if ref.kind == "tree" and ref.device == "cpu":
        return entry.python_type
    return f"{described} {entry.python_type}"


def _shared(entry: m.Entry | m.BuiltEntry) -> str:
    """The part of its size that readers use in place."""
    if entry.shared_bytes is None or not entry.ref.bytes:
        return ABSENT
    return f"{entry.shared_bytes / entry.ref.bytes:.0%}"


def of_handles(entries: Iterable[m.Entry], has_disk: bool) -> Rows:
    yield "NAME", "DATA", "SIZE", "SHARED", "PID", "EXPIRES", *["WHERE"] * has_disk
    for entry in entries:
        ref = entry.ref
        yield (
            _label(entry.name, entry.channel, ref.ref),
            _data(entry),
            short_size(ref.bytes),
            _shared(entry),
            str(entry.pid or ABSENT),
            "persisted" if entry.persisted else _time(entry.expires_in_s),
            *["spilled" if entry.spilled else "memory"] * has_disk,
        )


def last_name(block: m.PinnedBlock) -> str:
    if block.ref:
        return _label(block.name, block.channel, block.ref)
    return "(not known)" if block.age_s is None else "(never exported)"


def of_blocks(blocks: Iterable[m.PinnedBlock]) -> Rows:
    yield "LAST NAME", "SIZE", "AGE", "HELD BY PID"
    for block in blocks:
        size = short_size(block.size_bytes) + " on a GPU" * block.on_gpu
        yield last_name(block), size, _time(block.age_s), ",".join(map(str, block.pids))


def is_blocked(group: m.GroupEntry) -> bool:
    """Whether a sender would have to wait for it."""
    return group.overflow == "block" and group.queued >= group.depth


def state_of(channel: m.ChannelEntry, group: m.GroupEntry | None) -> str:
    state = "finished" if channel.finished else "blocked" if group and is_blocked(group) else "open"
    return state + ",durable" * bool(group and group.durable)


def of_group(channel: m.ChannelEntry, group: m.GroupEntry) -> Sequence[str]:
    fill = group.name or ABSENT, f"{group.queued}/{group.depth}", str(group.receivers)
    return channel.name, *fill, state_of(channel, group), str(group.claimed), str(group.dropped)


def of_channels(channels: Iterable[m.ChannelEntry], is_wide: bool) -> Rows:
    yield CHANNEL_HEADINGS + ("OVERFLOW", "EXPIRES", "REDELIVERED", "SET-ASIDE") * is_wide
    for channel in channels:
        expiry = _time(channel.expires_in_s)
        for g in channel.groups:
            more = g.overflow, expiry, str(g.redelivered), str(g.set_aside)
            yield *of_group(channel, g), *more * is_wide
        rest = channel.dropped - sum(group.dropped for group in channel.groups)
        if rest > 0 or not channel.groups:
            none = ABSENT, ABSENT, "0", state_of(channel, None), "0", str(rest)
            yield channel.name, *none, *(ABSENT, expiry, "0", "0") * is_wide


def of_caches(caches: Iterable[m.CacheStats]) -> Rows:
    yield "CACHE", "ENTRIES", "USED", "LIMIT", "HITS", "MISSES", "EVICTIONS"
    for cache in caches:
        sizes = map(short_size, (cache.used_bytes, cache.max_bytes))
        counts = map(str, (cache.hits, cache.misses, cache.evictions))
        yield cache.name, str(cache.entries + cache.versions), *sizes, *counts


def built_label(entry: m.BuiltEntry) -> str:
    """A memoized call's key is only a digest, so the start of that will do."""
    if entry.name is not None:
        return entry.name
    key = str(entry.key).lstrip("\0")
    if (entry.cache or "").startswith("memoize/"):
        return f"call {key[:8]}"
    return f"{entry.cache}[{key}]"


def of_built(entries: Iterable[m.BuiltEntry]) -> Rows:
    yield "BUILT", "FUNCTION", "TYPE", "SIZE", "SHARED", "AGE", "LAST USE"
    for entry in entries:
        last_use = ABSENT if entry.unused_s is None else f"{long_time(entry.unused_s)} ago"
        yield (
            built_label(entry),
            entry.function,
            entry.python_type or ABSENT,
            short_size(entry.ref.bytes),
            _shared(entry),
            long_time(entry.age_s),
            last_use,
        )
