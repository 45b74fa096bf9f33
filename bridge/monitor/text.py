"""A snapshot as a page of plain text, for `--once`."""

from collections.abc import Iterator

from bridge.common.display import long_time, printable
from bridge.common.sizes import short_size
from bridge.monitor import figures, processes
from bridge.monitor.model import Host, Snapshot, Worker
from bridge.monitor.rows import ABSENT
from bridge.wire.messages import GroupEntry


def page(snapshot: Snapshot) -> str:
    lines = [printable(f"{label:<9} {line}") for label, line in _summary(snapshot)]
    return "\n".join([*lines, "", *processes.table(snapshot)])


def _summary(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    yield "Host", _host(snapshot.host)
    if snapshot.bridge:
        yield from _bridge(snapshot.bridge)
    yield from ((name.capitalize(), problem) for name, problem in snapshot.problems.items())
    for device in snapshot.devices:
        yield device.id, "   ".join([*figures.readings(device), device.name])
    if not snapshot.devices:
        yield "Devices", why_no_devices(snapshot)


def _host(host: Host) -> str:
    return (
        f"CPU {figures.or_absent(host.cpu_percent, figures.percent)} of {host.cpus} cores   "
        f"memory {_share(host.memory_used_bytes, host.memory_total_bytes)}   "
        f"load {' '.join(f'{load:.2f}' for load in host.load)}"
    )


def _share(used: int, total: int) -> str:
    return f"{short_size(used)} of {short_size(total)}"


def _bridge(worker: Worker) -> Iterator[tuple[str, str]]:
    stats, rates = worker.stats, worker.rates
    age = f"   up {long_time(worker.uptime_s)}   restarts {worker.restarts}"
    yield "Worker", worker.endpoint + age * bool(worker.release)
    arena = _share(stats.used_bytes, stats.capacity_bytes)
    yield "Arena", f"{arena}   handles {stats.handles:,}   clients {stats.clients}"
    for gpu in stats.devices:
        yield "", f"{_share(gpu.used_bytes, gpu.capacity_bytes)} on {gpu.device}"
    if stats.cached_bytes:
        yield "", f"{short_size(stats.cached_bytes)} of it in caches"
    if worker.pinned.pinned_bytes:
        yield "", f"{short_size(worker.pinned.pinned_bytes)} of it pinned, with no handle"
    if worker.saved_bytes is not None:
        yield "Saving", figures.saving(worker.saved_bytes)
    if disk := stats.disk:
        yield (
            "Disk",
            f"{_share(disk.used_bytes, disk.capacity_bytes)}   spilled "
            f"{short_size(disk.spilled_bytes)}   persisted {short_size(disk.persisted_bytes)}",
        )
    moved = ABSENT
    if rates:
        moved = (
            f"{rates.transfers_per_s:,.0f}/s   {short_size(round(rates.bytes_per_s))}/s, "
            f"of which {short_size(round(rates.copied_bytes_per_s))}/s copied"
        )
    yield "Transfers", moved
    yield "Latency", "   ".join(figures.latencies(worker)) or ABSENT
    yield "Fallbacks", figures.fallbacks(worker) or "none"
    queues = [
        (group.queued / group.depth, channel.name + (f"/{group.name}" if group.name else ""), group)
        for channel in worker.channels
        for group in channel.groups
    ]
    queues.sort(key=lambda queue: -queue[0])
    yield "Channels", "   ".join(f"{name} {_group(g)}" for _, name, g in queues) or "none"


def _group(group: GroupEntry) -> str:
    counts = {"claimed": group.claimed, "dropped": group.dropped, "set aside": group.set_aside}
    notes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"{group.queued}/{group.depth}" + f" ({notes})" * bool(notes)


def why_no_devices(snapshot: Snapshot) -> str:
    has_failed = snapshot.problems.keys() - {"bridge"}
    return "no accelerator could be read" if has_failed else "no accelerator found"
