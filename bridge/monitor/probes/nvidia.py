"""NVIDIA GPUs, through NVML."""

import time

import pynvml as nvml

from bridge.monitor.model import Device, Reading, Use
from bridge.monitor.probes.base import Absent, Probe, attempt


class _Nvidia(Probe):
    def __init__(self, interval_s: float) -> None:
        try:
            nvml.nvmlInit()
        except nvml.NVMLError_LibraryNotFound:
            raise Absent from None
        self._window_s = max(interval_s, 1.0)

    def read(self) -> list[Reading]:
        return self._read_each(self._device, zip(range(nvml.nvmlDeviceGetCount())))

    def _device(self, index: int) -> Reading:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        rates = attempt(nvml.nvmlDeviceGetUtilizationRates, handle)
        # The first version, which is all that older drivers have, counts reserved memory as used.
        get_memory = nvml.nvmlDeviceGetMemoryInfo
        memory = attempt(get_memory, handle, nvml.nvmlMemory_v2) or attempt(get_memory, handle)
        milliwatts = attempt(nvml.nvmlDeviceGetPowerUsage, handle)
        device = Device(
            f"nvidia:{index}",
            nvml.nvmlDeviceGetName(handle),
            rates and rates.gpu,
            memory and memory.used,
            memory and memory.total,
            attempt(nvml.nvmlDeviceGetTemperature, handle, nvml.NVML_TEMPERATURE_GPU),
            None if milliwatts is None else milliwatts / 1000,
        )
        since_us = int((time.time() - self._window_s) * 1e6)
        samples = attempt(nvml.nvmlDeviceGetProcessUtilization, handle, since_us) or ()
        busy = {s.pid: s.smUtil for s in sorted(samples, key=lambda sample: sample.timeStamp)}
        held = {
            process.pid: process.usedGpuMemory
            for ask in (
                nvml.nvmlDeviceGetGraphicsRunningProcesses,
                nvml.nvmlDeviceGetComputeRunningProcesses,
            )
            for process in attempt(ask, handle) or ()
        }
        return device, [Use(pid, device.id, size, busy.get(pid)) for pid, size in held.items()]


open_probe = _Nvidia
