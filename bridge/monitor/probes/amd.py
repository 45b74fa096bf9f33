"""AMD GPUs, through ROCm's AMD SMI. It gives "N/A" for what a device lacks."""

from typing import Any

import amdsmi as smi

from bridge.monitor.model import Device, Reading, Use
from bridge.monitor.probes.base import BusyTime, Probe, attempt, number


class _Amd(Probe):
    def __init__(self, _interval_s: float) -> None:
        smi.amdsmi_init()
        self._busy = BusyTime()

    def read(self) -> list[Reading]:
        return self._read_each(self._device, enumerate(smi.amdsmi_get_processor_handles()))

    def _device(self, index: int, handle: Any) -> Reading:
        name = smi.amdsmi_get_gpu_asic_info(handle)["market_name"]
        activity = attempt(smi.amdsmi_get_gpu_activity, handle) or {}
        vram_mib = attempt(smi.amdsmi_get_gpu_vram_usage, handle)
        power = attempt(smi.amdsmi_get_power_info, handle) or {}
        processes = attempt(smi.amdsmi_get_gpu_process_list, handle) or []
        # In nanoseconds, and zero where the driver does not count.
        counters = {p["pid"]: ns for p in processes if (ns := p["engine_usage"]["gfx"])}
        from_counters, shares = self._busy.update(index, counters)
        sensors, now = smi.AmdSmiTemperatureType, smi.AmdSmiTemperatureMetric.CURRENT
        device = Device(
            f"amd:{index}",
            name,
            _first(activity.get("gfx_activity"), from_counters if counters else None),
            vram_mib and vram_mib["vram_used"] << 20,
            vram_mib and vram_mib["vram_total"] << 20,
            _first(
                attempt(smi.amdsmi_get_temp_metric, handle, sensors.EDGE, now),
                attempt(smi.amdsmi_get_temp_metric, handle, sensors.HOTSPOT, now),
            ),
            _first(power.get("current_socket_power"), power.get("average_socket_power")),
        )
        return device, [
            Use(p["pid"], device.id, p["memory_usage"]["vram_mem"], shares.get(p["pid"]))
            for p in processes
        ]


def _first(*values: object) -> float | None:
    return next((found for found in map(number, values) if found is not None), None)


open_probe = _Amd
