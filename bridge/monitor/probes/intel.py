"""Intel GPUs, through oneAPI Level Zero's Sysman."""

from ctypes import byref, c_double, c_uint32
from typing import Any

import pyzes as zes

from bridge.monitor.model import Device, Reading, Use
from bridge.monitor.probes.base import Absent, BusyTime, Probe, attempt, each

_UNINITIALIZED = 0x78000001  # as the loader says that no driver has a device


class _Intel(Probe):
    def __init__(self, _interval_s: float) -> None:
        if (result := zes.zesInit(0)) == _UNINITIALIZED:
            raise Absent
        _check(result)
        self._devices = [
            device
            for driver in _list(zes.zesDriverGet, zes.zes_driver_handle_t)
            for device in _list(zes.zesDeviceGet, zes.zes_device_handle_t, driver)
        ]
        self._busy = BusyTime()
        self._energy: dict[int, tuple[int, int]] = {}  # microjoules, at microseconds

    def read(self) -> list[Reading]:
        return self._read_each(self._device, enumerate(self._devices))

    def _device(self, index: int, handle: Any) -> Reading:
        name = _get(zes.zesDeviceGetProperties, handle, "device_properties").core.name
        used, total = attempt(_memory, handle) or (None, None)
        device = Device(
            f"intel:{index}",
            name.decode(errors="replace") if isinstance(name, bytes) else name,
            attempt(self._utilization, index, handle),
            used,
            total,
            attempt(_temperature, handle),
            attempt(self._power, index, handle),
        )
        processes = attempt(_list, zes.zesDeviceProcessesGetState, zes.zes_process_state_t, handle)
        return device, [Use(p.processId, device.id, p.memSize) for p in processes or ()]

    def _utilization(self, index: int, handle: Any) -> float | None:
        """The busiest engine group's."""
        engines = _list(zes.zesDeviceEnumEngineGroups, zes.zes_engine_handle_t, handle)

        def percent(position: int, engine: Any) -> float | None:
            active_us = _get(zes.zesEngineGetActivity, engine, "engine_stats").activeTime
            return self._busy.update((index, position), {0: active_us * 1000})[0]

        return max(each(percent, enumerate(engines)), default=None)

    def _power(self, index: int, handle: Any) -> float | None:
        domains = _list(zes.zesDeviceEnumPowerDomains, zes.zes_pwr_handle_t, handle)
        whole = next(
            domain
            for domain in domains
            if not _get(zes.zesPowerGetProperties, domain, "power_properties").onSubdevice
        )
        counter = _get(zes.zesPowerGetEnergyCounter, whole, "power_energy_counter")
        energy, time_us = now = int(counter.energy), int(counter.timestamp)
        energy_before, then_us = self._energy.get(index, now)
        self._energy[index] = now
        if time_us <= then_us or energy < energy_before:
            return None
        return (energy - energy_before) / (time_us - then_us)


def _memory(handle: Any) -> tuple[int, int] | None:
    modules = _list(zes.zesDeviceEnumMemoryModules, zes.zes_mem_handle_t, handle)
    states = [_get(zes.zesMemoryGetState, module, "mem_state") for module in modules]
    total = sum(state.size for state in states)
    return (total - sum(state.free for state in states), total) if total else None


def _temperature(handle: Any) -> float | None:
    """The hottest sensor's."""

    def celsius(sensor: Any) -> float:
        _check(zes.zesTemperatureGetState(sensor, byref(value := c_double())))
        return value.value

    sensors = _list(zes.zesDeviceEnumTemperatureSensors, zes.zes_temp_handle_t, handle)
    return max(each(celsius, zip(sensors)), default=None)


def _check(result: int) -> None:
    if result:
        raise OSError(f"Level Zero failed with {result:#x}")


def _list(function: Any, item_type: Any, *owner: Any) -> list[Any]:
    """The first call counts, and the second fills."""
    _check(function(*owner, byref(count := c_uint32()), None))
    items = (item_type * count.value)()
    if count.value:
        _check(function(*owner, byref(count), items))
    return list(items[: count.value])


def _get(function: Any, handle: Any, kind: str) -> Any:
    result = getattr(zes, f"zes_{kind}_t")()
    if hasattr(result, "stype"):
        result.stype = getattr(zes, f"ZES_STRUCTURE_TYPE_{kind.upper()}")
    _check(function(handle, byref(result)))
    return result


open_probe = _Intel
