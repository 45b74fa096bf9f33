"""The host and its processes, through psutil."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from bridge.monitor.model import Holding, Host, Process, Use, Worker
from bridge.monitor.probes.base import attempt

_COMMAND_CHARACTERS = 400


class HostSource:
    """CPU use is that since the last call, on the same thread."""

    def __init__(self) -> None:
        self._began = False
        self._known: dict[int, tuple[psutil.Process, str | None]] = {}

    def host(self) -> Host:
        cpu, memory = psutil.cpu_percent(), psutil.virtual_memory()
        began, self._began = self._began, True
        used = memory.total - memory.available
        return Host(cpu if began else None, psutil.cpu_count(), used, memory.total, os.getloadavg())

    def processes(self, uses: Iterable[Use], worker: Worker | None) -> list[Process]:
        """Those that use a device or the bridge."""
        by_pid: dict[int, list[Use]] = defaultdict(list)
        for use in uses:
            by_pid[use.pid].append(use)
        rows, held = [], dict[int, Holding | None]()
        if worker and not worker.is_remote:
            held[worker.pid] = None
        for holding in worker.holdings if worker else ():
            if holding.pid and holding.pid not in held and worker and _is_here(holding, worker):
                held[holding.pid] = holding
            else:
                what = "remote client" if holding.pid else "unnamed clients"
                label = "(producers that have gone)" if holding.has_gone else f"({what})"
                rows.append(Process(holding.pid, label, **_in_bridge(holding)))
        known, self._known = self._known, {}
        for pid in by_pid.keys() | held.keys():
            about = attempt(self._about, pid, known.get(pid))
            if about is None and not (held.get(pid) or pid in by_pid):
                continue
            # In a container, a driver gives the host's pids, and a client may be in another one.
            # Such a process cannot be looked at, but what it holds still counts.
            about = about or {"command": "(not visible)"}
            on_devices = _on_devices(by_pid.get(pid, []))
            rows.append(Process(pid, **about, **on_devices, **_in_bridge(held.get(pid))))
        return rows

    def _about(self, pid: int, known: tuple[psutil.Process, str | None] | None) -> dict[str, Any]:
        if known and not known[0].is_running():  # its pid has been reused
            known = None
        process, user = known or (new := psutil.Process(pid), attempt(new.username))
        with process.oneshot():
            program, *arguments = attempt(process.cmdline) or [process.name()]
            cpu, memory = attempt(process.cpu_percent), attempt(process.memory_info)
        self._known[pid] = process, user
        command = " ".join([os.path.basename(program), *arguments])[:_COMMAND_CHARACTERS]
        return {
            "command": command.encode(errors="backslashreplace").decode(),
            "user": user,
            "cpu_percent": cpu if known else None,
            "rss_bytes": memory and memory.rss,
            "private_bytes": attempt(_private_bytes, pid),
        }


def _private_bytes(pid: int) -> int | None:
    """Memory that is no file's and not the arena's. Pages left shared by a fork count in part."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    found = re.search(r"^Pss_Anon: +(\d+) kB", rollup, re.MULTILINE)
    return int(found[1]) << 10 if found else None


def _is_here(holding: Holding, worker: Worker) -> bool:
    return not (holding.is_remote or worker.is_remote)


def _on_devices(uses: list[Use]) -> dict[str, Any]:
    """Memory is the sum over its devices, and utilisation that of the busiest."""
    sizes = [use.memory_bytes for use in uses if use.memory_bytes is not None]
    busy = [use.utilization_percent for use in uses if use.utilization_percent is not None]
    return {
        "devices": tuple(use.device for use in uses),
        "device_memory_bytes": sum(sizes) if sizes else None,
        "utilization_percent": max(busy, default=None),
    }


def _in_bridge(holding: Holding | None) -> dict[str, Any]:
    rates = ("copied_bytes_per_s", "bytes_per_s", "transfers_per_s")
    fields = ("handles", "handle_bytes", "pinned_bytes", *rates)
    return {field: getattr(holding, field) for field in fields} if holding else {}
