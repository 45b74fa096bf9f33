"""Google TPUs, through `tpu-info`. They have readings only while a program's runtime is up."""

import time

from tpu_info import device, metrics

from bridge.monitor.model import Device, Reading, Use
from bridge.monitor.probes.base import Absent, Probe, attempt

_OWNERS_S = 10.0  # finding them reads every process's descriptors


class _Tpu(Probe):
    def __init__(self, _interval_s: float) -> None:
        self._chip, chips = device.get_local_chips()
        if self._chip is None:
            raise Absent
        is_7x = self._chip is device.TpuChip.V7X  # each of its cores is a PCI function
        self._usages = metrics.get_chip_usage_new if is_7x else metrics.get_chip_usage
        self._per_path = 1 if is_7x else self._chip.value.devices_per_chip
        self._count = chips * self._per_path
        self._owners: dict[str, int] = {}
        self._owners_due = 0.0

    def read(self) -> list[Reading]:
        if time.monotonic() >= self._owners_due:
            self._owners = attempt(device.get_chip_owners) or {}
            self._owners_due = time.monotonic() + _OWNERS_S
        usages = attempt(self._usages, self._chip) or []  # in order of their global ids
        readings = []
        for index in range(self._count):
            found = Device(f"tpu:{index}", str(self._chip))
            if index < len(usages):
                _, used, total, duty_percent = usages[index]
                found = Device(found.id, found.name, duty_percent, used, total)
            pid = self._owners.get(device.chip_path(self._chip, index // self._per_path))
            whole = (found.memory_used_bytes, found.utilization_percent)  # it has one owner
            readings.append((found, [Use(pid, found.id, *whole)] if pid else []))
        return readings


open_probe = _Tpu
