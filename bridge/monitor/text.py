"""A snapshot as lines of plain text, for the screen and for `--once`."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from bridge.common.display import align, printable, short_time
from bridge.common.sizes import short_size
from bridge.monitor.history import FIELDS, History
from bridge.monitor.model import Device, Host, Process, Snapshot, Worker
from bridge.wire.messages import GroupEntry

_ABSENT = "-"


def _or_absent(value: Any, show: Callable[[Any], str]) -> str:
    return _ABSENT if value is None else show(value)


def _tiny_size(size: float) -> str:
    for power, unit in ((40, "T"), (30, "G"), (20, "M"), (10, "K")):
        if (scaled := size / (1 << power)) >= 1:
            return f"{scaled:.{1 if scaled < 10 else 0}f}{unit}"
    return f"{size:.0f}"


def _devices(ids: tuple[str, ...]) -> str:
    return f"{ids[0]}+{len(ids) - 1}" if len(ids) > 1 else "".join(ids) or _ABSENT


_percent = "{:.0f}%".format


class Column(NamedTuple):
    heading: str
    field: str
    show: Callable[[Any], str] = str
    is_text: bool = False


COLUMNS = (
    Column("PID", "pid"),
    Column("USER", "user", lambda user: user[:8], True),
    Column("DEV", "devices", _devices, True),
    Column("DMEM", "device_memory_bytes", _tiny_size),
    Column("UTIL", "utilization_percent", _percent),
    Column("CPU", "cpu_percent", _percent),
    Column("RSS", "rss_bytes", _tiny_size),
    Column("HNDL", "handles"),
    Column("HELD", "handle_bytes", _tiny_size),
    Column("PIN", "pinned_bytes", _tiny_size),
    Column("COPY", "copied_bytes_per_s", _tiny_size),
    Column("COMMAND", "command", str, True),
)
BY_HELD = next(column for column in COLUMNS if column.heading == "HELD")


def summary(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Labels, and their lines."""
    lines = [("Host", _host(snapshot.host))]
    if snapshot.bridge:
        lines += _bridge(snapshot.bridge)
    lines += [(name.capitalize(), problem) for name, problem in snapshot.problems.items()]
    return [(label, printable(line)) for label, line in lines]


def _host(host: Host) -> str:
    return (
        f"CPU {_or_absent(host.cpu_percent, _percent)} of {host.cpus} cores   "
        f"memory {_share(host.memory_used_bytes, host.memory_total_bytes)}   "
        f"load {' '.join(f'{load:.2f}' for load in host.load)}"
    )


def _share(used: int, total: int) -> str:
    return f"{short_size(used)} of {short_size(total)}"


def _bridge(worker: Worker) -> Iterable[tuple[str, str]]:
    stats, rates = worker.stats, worker.rates
    arena = _share(stats.used_bytes, stats.capacity_bytes)
    yield "Arena", f"{arena}   handles {stats.handles:,}   clients {stats.clients}"
    for gpu in stats.devices:
        yield "", f"{_share(gpu.used_bytes, gpu.capacity_bytes)} on {gpu.device}"
    if stats.cached_bytes:
        yield "", f"{short_size(stats.cached_bytes)} of it in caches"
    if disk := stats.disk:
        yield (
            "Disk",
            f"{_share(disk.used_bytes, disk.capacity_bytes)}   spilled "
            f"{short_size(disk.spilled_bytes)}   persisted {short_size(disk.persisted_bytes)}",
        )
    moved, latency = _ABSENT, []
    if rates:
        moved = (
            f"{rates.transfers_per_s:,.0f}/s   {short_size(round(rates.bytes_per_s))}/s, "
            f"of which {short_size(round(rates.copied_bytes_per_s))}/s copied"
        )
        latency = [f"{name} {short_time(ms / 1000)}" for name, ms in rates.latency_ms.items()]
    yield "Transfers", moved
    yield "Latency", "   ".join(latency) or _ABSENT
    by_count = sorted(worker.fallbacks.items(), key=lambda item: -item[1])
    yield "Fallbacks", "   ".join(f"{reason} {count:,}" for reason, count in by_count) or "none"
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


def readings(device: Device) -> list[str]:
    """In the order of `FIELDS`."""
    used, total = device.memory_used_bytes, device.memory_total_bytes
    return [
        f"util {_or_absent(device.utilization_percent, _percent)}",
        f"mem {_or_absent(used, _tiny_size)}/{_or_absent(total, _tiny_size)}",
        f"temp {_or_absent(device.temperature_c, '{:.0f} C'.format)}",
        f"power {_or_absent(device.power_w, '{:.0f} W'.format)}",
    ]


def charts(device: Device, history: History, width: int) -> list[tuple[str, str]]:
    """Each reading, and its chart."""
    tops = (100, device.memory_total_bytes, 100, None)
    return [
        (reading, history.chart(device.id, field, width, top))
        for reading, field, top in zip(readings(device), FIELDS, tops, strict=True)
    ]


def table(
    processes: Iterable[Process], order: Column = BY_HELD, reverse: bool = False, match: str = ""
) -> list[str]:
    """The heading and the rows that match. Numbers go from the greatest, and unknowns come last."""
    wanted = match.casefold()
    rows = sorted(
        (p for p in processes if wanted in f"{p.pid} {p.user} {p.devices} {p.command}".casefold()),
        key=lambda process: process.pid or 0,
    )
    known = [row for row in rows if getattr(row, order.field) not in (None, ())]
    descending = order.is_text == reverse
    known.sort(key=lambda row: getattr(row, order.field), reverse=descending)
    rows = known + [row for row in rows if getattr(row, order.field) in (None, ())]
    headings = [c.heading + "^v"[descending] * (c is order) for c in COLUMNS]
    cells = [[_or_absent(getattr(row, c.field), c.show) for c in COLUMNS] for row in rows]
    return align([headings, *cells], " ", [not column.is_text for column in COLUMNS])


def page(snapshot: Snapshot) -> str:
    lines = [f"{label:<10}{line}" for label, line in summary(snapshot)]
    for device in snapshot.devices:
        lines.append(printable(f"{device.id:<9} {'   '.join(readings(device))}   {device.name}"))
    if not snapshot.devices:
        lines.append(f"Devices   {why_no_devices(snapshot)}")
    return "\n".join([*lines, "", *table(snapshot.processes)])


def why_no_devices(snapshot: Snapshot) -> str:
    has_failed = snapshot.problems.keys() - {"bridge"}
    return "no accelerator could be read" if has_failed else "no accelerator found"
