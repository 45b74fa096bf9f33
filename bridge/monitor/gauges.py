"""The top of the screen: the worker, the host, and boxes for the arena, throughput and disk."""

from collections.abc import Iterable

from bridge.common.display import clip, long_time
from bridge.monitor import drawing, figures
from bridge.monitor.drawing import ACCENT, BAD, DIM, FRAME, GOOD, OTHER, STRONG, WARNING, Line
from bridge.monitor.figures import tiny_size
from bridge.monitor.history import History, graph
from bridge.monitor.model import Snapshot, Worker
from bridge.monitor.rows import uses_of

BOX_LINES = 4  # beside its graph


def _facts(facts: Iterable[tuple[str, str, str]], width: int) -> Line:
    """As many as fit. Each is a label, its value and the value's style."""
    line: Line = []
    for label, value, style in facts:
        more = [("  " * bool(line) + f"{label} ", DIM), (value, style)]
        line += more if drawing.width_of(line + more) <= width else []
    return line


def header(snapshot: Snapshot, width: int) -> list[Line]:
    worker, lines = snapshot.bridge, list[Line]()
    if worker:
        age = [
            ("up", long_time(worker.uptime_s), ""),
            ("restarts", str(worker.restarts), WARNING if worker.restarts else ""),
        ]
        facts = _facts([("pid", str(worker.pid), ""), *(age if worker.release else ())], width)
        name = f" Bridge {worker.release} ".replace("  ", " ")
        room = width - len(name) - drawing.width_of(facts) - 4
        place = drawing.sized([(clip(worker.endpoint, room), ACCENT)], room)
        lines.append([(name, f"bold #10141c on {ACCENT}"), (" ", ""), *place, ("  ", ""), *facts])
    lines.append(_host(snapshot, width))
    if worker and worker.saved_bytes is not None:
        lines.append([(" Saving ", DIM), (figures.saving(worker.saved_bytes), GOOD)])
    if worker and worker.fallbacks:
        lines.append([(" Fallbacks ", DIM), (figures.fallbacks(worker), WARNING)])
    problems = snapshot.problems.items()
    return lines + [[(f" {name.capitalize()} ", STRONG), (why, BAD)] for name, why in problems]


def _host(snapshot: Snapshot, width: int) -> Line:
    host = snapshot.host
    cpu, memory = (host.cpu_percent or 0) / 100, host.memory_used_bytes / host.memory_total_bytes
    cells = max((width - 48) // 2, 0)
    return [
        (" CPU ", DIM),
        *drawing.bar([(cpu, drawing.colour_of(cpu))], cells),
        (f"{figures.or_absent(host.cpu_percent, figures.percent):>5}", ""),
        ("   Memory ", DIM),
        *drawing.bar([(memory, drawing.colour_of(memory))], cells),
        (f" {tiny_size(host.memory_used_bytes)}/{tiny_size(host.memory_total_bytes)}", ""),
        ("   Load ", DIM),
        (f"{host.load[0]:.2f}", ""),
    ]


def boxes(worker: Worker, history: History, width: int, graph_lines: int) -> list[Line]:
    draws = [_arena, _throughput, *[_disk] * bool(worker.stats.disk)]
    widths = drawing.split(width, len(draws))
    drawn = [
        draw(worker, history, own, graph_lines) for draw, own in zip(draws, widths, strict=True)
    ]
    return drawing.side_by_side(drawn, widths)


def _graph(values: list[float | None], top: float, height: int, colour: str) -> list[Line]:
    return [[(line, colour)] for line in graph(values, top, height)]


def _fill(used_bytes: int, capacity_bytes: int) -> Line:
    share = used_bytes / capacity_bytes
    text = f"{tiny_size(used_bytes)}/{tiny_size(capacity_bytes)} {share:.0%}"
    return [(text, drawing.colour_of(share, ""))]


def _arena(worker: Worker, history: History, width: int, height: int) -> list[Line]:
    stats, inner = worker.stats, width - 4
    share, uses = (
        stats.used_bytes / stats.capacity_bytes,
        uses_of(stats, worker.pinned.pinned_bytes),
    )
    colours = {"handles": drawing.colour_of(share), "caches": ACCENT, "pinned": OTHER}
    facts = [(what, tiny_size(size), colours[what]) for what, size in uses.items() if size]
    facts += [
        (gpu.device, _fill(gpu.used_bytes, gpu.capacity_bytes)[0][0], "") for gpu in stats.devices
    ]
    lines = [
        drawing.bar(((size / stats.capacity_bytes, colours[w]) for w, size in uses.items()), inner),
        _facts([*facts, ("clients", str(stats.clients), "")], inner),
        *_graph(history.latest("arena", inner), stats.capacity_bytes, height, colours["handles"]),
    ]
    note = _fill(stats.used_bytes, stats.capacity_bytes)
    return drawing.box("Arena", note, lines, width, drawing.colour_of(share, FRAME))


def _throughput(worker: Worker, history: History, width: int, height: int) -> list[Line]:
    inner, rates = width - 4, worker.rates
    values = history.latest("throughput", inner)
    peak = max(filter(None, values), default=1)
    moved, copied = (rates.bytes_per_s, rates.copied_bytes_per_s) if rates else (0, 0)
    facts = [
        ("copied", f"{tiny_size(copied)}/s", WARNING),
        ("ops", f"{figures.tiny_count(rates.transfers_per_s if rates else 0)}/s", ""),
        *((*latency.split(" ", 1), "") for latency in reversed(figures.latencies(worker))),
        ("peak", f"{tiny_size(peak)}/s", ""),
    ]
    lines = [
        drawing.bar([(copied / peak, WARNING), ((moved - copied) / peak, ACCENT)], inner),
        _facts(((label, value, style) for label, value, style in facts), inner),
        *_graph(values, peak, height, ACCENT),
    ]
    return drawing.box("Throughput", [(f"{tiny_size(moved)}/s", "")], lines, width)


def _disk(worker: Worker, history: History, width: int, height: int) -> list[Line]:
    disk, inner = worker.stats.disk, width - 4
    assert disk is not None
    share = disk.used_bytes / disk.capacity_bytes
    colour, sizes = drawing.colour_of(share, GOOD), (disk.spilled_bytes, disk.persisted_bytes)
    facts = (
        (w, tiny_size(n), "") for w, n in zip(("spilled", "persisted"), sizes, strict=True) if n
    )
    lines = [
        drawing.bar([(share, colour)], inner),
        _facts(facts, inner),
        *_graph(history.latest("disk", inner), disk.capacity_bytes, height, colour),
    ]
    note = _fill(disk.used_bytes, disk.capacity_bytes)
    return drawing.box("Disk", note, lines, width, drawing.colour_of(share, FRAME))
