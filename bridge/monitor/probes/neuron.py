"""AWS Inferentia and Trainium cores, through `neuron-monitor`, which prints a report a line."""

import json
import math
import shutil
import subprocess
import tempfile
import threading
import time
from typing import Any

from bridge.monitor.model import Device, Reading, Use
from bridge.monitor.probes.base import Absent, Probe, attempt, each, number

_FIRST_REPORT_S = 5.0


class _Neuron(Probe):
    def __init__(self, interval_s: float) -> None:
        if not shutil.which("neuron-monitor"):
            raise Absent
        self._period_s = math.ceil(interval_s)
        groups = [{"type": "neuroncore_counters"}, {"type": "memory_used"}]
        runtimes = [{"tag_filter": ".*", "metrics": groups}]
        self._latest: tuple[float, Any] = (-math.inf, None)
        self._began = threading.Event()
        with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
            json.dump({"period": f"{self._period_s}s", "neuron_runtimes": runtimes}, config)
            config.flush()
            self._process = subprocess.Popen(
                ["neuron-monitor", "-c", config.name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            threading.Thread(target=self._follow, name="bridge-neuron", daemon=True).start()
            self._began.wait(_FIRST_REPORT_S)

    def _follow(self) -> None:
        assert self._process.stdout
        with self._process:
            for line in self._process.stdout:
                if report := attempt(json.loads, line):
                    self._latest = time.monotonic(), report
                    self._began.set()
        self._began.set()

    def read(self) -> list[Reading]:
        received, report = self._latest
        if time.monotonic() - received > 3 * self._period_s:
            status = self._process.returncode
            what = "is silent" if status is None else f"has exited with status {status}"
            raise OSError(f"neuron-monitor {what}")
        hardware = report["neuron_hardware_info"]
        cores = hardware["neuroncore_per_device_count"]  # logical ones, as processes number them
        runtimes = each(_uses, zip(report.get("neuron_runtime_data") or ()))
        uses = [use for runtime in runtimes for use in runtime]
        readings, model = [], hardware.get("neuron_device_type") or "Neuron"
        for core in range(hardware["neuron_device_count"] * cores):
            own = [use for use in uses if use.device == f"neuron:{core}"]
            device = Device(
                f"neuron:{core}",
                f"{model} {core // cores}, core {core % cores}",
                _total([use.utilization_percent for use in own], 100.0),
                _total([use.memory_bytes for use in own], math.inf),
                hardware.get("neuron_device_memory_size", 0) // cores or None,
            )
            readings.append((device, own))
        return readings

    def close(self) -> None:
        self._process.terminate()


def _total(values: list[Any], most: float) -> Any:
    """A core that no process uses is idle. One whose processes all fail to tell is unknown."""
    known = [value for value in values if value is not None]
    return min(sum(known), most) if known or not values else None


def _uses(runtime: Any) -> list[Use]:
    if runtime.get("error"):
        return []
    counters, memory = (
        runtime["report"].get(k, {}) for k in ("neuroncore_counters", "memory_used")
    )
    busy, held = {}, {}
    if not counters.get("error"):
        cores = counters.get("neuroncores_in_use") or {}
        busy = {core: number(entry["neuroncore_utilization"]) for core, entry in cores.items()}
    if memory and not memory.get("error"):
        breakdown = memory["neuron_runtime_used_bytes"]["usage_breakdown"]
        parts = breakdown["neuroncore_memory_usage"]
        held = {core: int(sum(sizes.values())) for core, sizes in parts.items()}
    return [
        Use(int(runtime["pid"]), f"neuron:{core}", held.get(core), busy.get(core))
        for core in busy | held
        if held.get(core) or busy.get(core)
    ]


open_probe = _Neuron
